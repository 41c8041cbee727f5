"""The launcher's shortcuts must not change which kernel runs, or what it computes."""

import itertools
import os
import subprocess
import sys
from typing import Any, NamedTuple

import pytest
import torch

pytest.importorskip("triton")

import triton
from triton._C import libtriton
from triton.backends.nvidia.compiler import CUDABackend
from triton.tools.tensor_descriptor import TensorDescriptor

from logitless.kernels import launcher
from logitless.kernels.matmul.tiles import IS_TESTED_RELEASE


class Pair(NamedTuple):
    first: Any
    second: Any


def key_of(argument):
    key = []
    launcher.add_to_key(key, (argument,))
    return key


@pytest.mark.skipif(not IS_TESTED_RELEASE, reason="every launch goes through Triton on this release")
def test_equal_keys_mean_the_same_kernel():
    x = torch.zeros(64, 64)
    numbers = [None, 0, 1, 2, 16, 17, -1, -16, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63 - 1, 0.0, 1.0, 2.5]
    tensors = [x, x[0, 1:], x[0, 4:], x.half(), x.bfloat16(), x.int(), x.bool(), torch.nn.Parameter(x)]
    descriptors = [TensorDescriptor.from_tensor(y, block) for y in (x, x.half()) for block in ([16, 32], [32, 16])]
    numbers += [triton.language.constexpr(x) for x in (0, 1, 2)]
    pairs = [Pair(*pair) for pair in itertools.product([None, 1, 16, x, Pair(None, 1), Pair(x, 2.0)], repeat=2)]
    arguments = numbers + tensors + descriptors + pairs
    equal = [(a, b) for a, b in itertools.combinations(arguments, 2) if key_of(a) == key_of(b)]
    assert len(equal) > 10
    for pair in equal:
        a, b = (libtriton.native_specialize_impl(CUDABackend, argument, False, True, True) for argument in pair)
        assert a == b, pair


@pytest.mark.gpu
def test_a_profilers_hook_sees_every_launch(monkeypatch):
    from logitless.kernels.packing import assign_slots

    arguments = torch.zeros(4, dtype=torch.long, device="cuda"), torch.ones(4, device="cuda"), -100, 0, 8
    assign_slots(*arguments)
    seen = []
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", seen.append)
    assign_slots(*arguments)
    assert len(seen) == 1


FIRST_STEP = """
import torch, triton, logitless
from tests.support.cases import assert_same_bits, make, run

hits = []
triton.knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)
head = make((128,), 64, 512, torch.bfloat16)
stream = torch.cuda.Stream()
torch.cuda.synchronize()
with torch.cuda.stream(stream):
    assert_same_bits(*(run(logitless.linear_logprobs, *head) for _ in range(2)))
print(set(hits))
"""


@pytest.mark.gpu
def test_kernels_that_compiled_together_give_the_same_bits_and_serve_the_next_process(tmp_path):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", FIRST_STEP]
    assert [subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2)] == [
        "{False}",
        "{True}",
    ]
