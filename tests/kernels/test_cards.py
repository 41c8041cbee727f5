"""Compiles the kernels for cards that are not here, and checks them against each card's limits."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

# Shared memory per block in KiB, and the instructions that a 16-bit tile matmul must use.
CARDS = {
    "cuda:80": (163, {"mma.sync", "cp.async.cg"}),
    "cuda:89": (99, {"mma.sync", "cp.async.cg"}),
    "cuda:90 hopper": (227, {"wgmma", "cp.async.bulk.tensor"}),
    "cuda:90 portable": (227, {"wgmma", "cp.async.bulk.tensor"}),
    "cuda:100": (227, {"tcgen05.mma", "cp.async.bulk.tensor"}),
    "cuda:120": (99, {"mma.sync", "cp.async.cg"}),
    "hip:gfx942": (64, {"v_mfma"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
def test_kernels_compile_and_fit(card):
    limit, instructions = CARDS[card]
    if "hopper" in card and triton.__version__.startswith("3.5."):
        pytest.skip("the Hopper kernel needs Triton 3.6 or later")
    command = [sys.executable, Path(__file__).parents[1] / "support/compile_for.py", *card.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "Warning" not in result.stderr
    kernels = json.loads(result.stdout)
    assert [kernel for kernel in kernels if kernel["shared"] > limit * 1024] == []
    assert [kernel for kernel in kernels if kernel["tensor_memory"] > 512] == []  # Blackwell's columns
    assert [kernel for kernel in kernels if kernel["unjoined_atomics"]] == []  # such a kernel hangs
    if "hopper" in card and triton.__version__.startswith("3.6."):  # the release that the kernel is tuned on
        assert [kernel for kernel in kernels if kernel["may_diverge"]] == []  # such a kernel is slower
    assert all(instructions <= set(kernel["uses"]) for kernel in kernels if kernel["name"] == "tile_matmul")
