"""The CUDA graph and the stream that holds processors."""

import pytest
import torch

from logitless.bench._measure import streams
from tests.bench.support import python

COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from logitless.bench._measure.spin import WARPS, spin

source = triton.compiler.ASTSource(spin, {"stop": "*i64", "polls_made": "*i64", "most_polls": "i64"})
print(triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": WARPS}).asm["ptx"])
"""


def test_the_spinning_kernel_ends_when_told_to_or_at_its_limit(device):
    from logitless.bench._measure.spin import spin

    for stop, expected in ((0, 7), (1, 0)):
        polls = torch.full((1,), -1, device=device)
        spin[(2,)](torch.full((1,), stop, device=device), polls, 7)
        assert polls.item() == expected


def test_the_spinning_kernel_compiles_for_hopper_with_its_read_inside_the_loop():
    ptx = python("-c", COMPILE)
    before_read, _, after_read = ptx.rpartition("ld.volatile")
    jumps = [line.split()[-1].rstrip(";") for line in after_read.splitlines() if "bra" in line.split()]
    assert any(f"{label}:" in before_read for label in jumps), ptx
    assert ".reqntid 512" in ptx


@pytest.mark.gpu
def test_processors_are_held_for_as_long_as_the_body_runs():
    x = torch.ones(8, device="cuda")
    assert (x + x).sum().item() == 16  # loads the kernels
    with streams.holding_sms(16, expected_seconds=0):
        assert (x + x).sum().item() == 16
        assert not streams._side_stream().query()
    assert streams._side_stream().query()


@pytest.mark.gpu
def test_a_graph_reads_its_inputs_anew_and_keeps_them_alive():
    x = torch.ones(8, device="cuda")
    replay = streams.Graphed(x.neg)
    x.fill_(2)
    del x
    torch.full((8,), 9.0, device="cuda")  # would take the memory of a freed x
    assert replay().tolist() == [-2] * 8
