"""The launcher's shortcuts must not change what runs. tests/support/launches.py checks their rule at every launch."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

import triton

from logitless import linear_logprobs
from logitless.kernels import cards
from logitless.kernels.launcher import Launcher
from tests.support.cases import assert_same_bits, make, run
from tests.support.launches import launched


@pytest.mark.gpu
def test_a_profilers_hook_sees_every_launch(monkeypatch):
    head, seen = make(dtype=torch.bfloat16), []
    run(linear_logprobs, *head)
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", seen.append)
    with launched() as names:
        run(linear_logprobs, *head)
    assert len(seen) == len(names) > 0


@pytest.mark.parametrize("after", [0, 2, 6, 9])
def test_the_call_after_an_interrupt_works(monkeypatch, after):
    """Each case has a plan of its own, which is interrupted in its first run."""
    head, launch, count = make(v=40 + after, dtype=torch.bfloat16), Launcher.__call__, iter(range(after))

    def interrupted(self, kernel, grid, *args, **constants):
        if hasattr(self, "signatures") and next(count, None) is None:
            raise KeyboardInterrupt
        launch(self, kernel, grid, *args, **constants)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Launcher, "__call__", interrupted)
        run(linear_logprobs, *head, backend="fused")
    assert_same_bits(*(run(linear_logprobs, *head, backend="fused") for _ in range(2)))


@pytest.mark.parametrize(("module", "distribution"), [("3.6.0", "3.6.0+git1a2b3c4d"), ("3.8.0", "3.8.0")])
def test_an_untested_triton_gets_the_portable_kernel(monkeypatch, module, distribution):
    monkeypatch.setattr(triton, "__version__", module)
    monkeypatch.setattr("importlib.metadata.version", lambda name: distribution)
    assert not cards.card_for(90, 132).tiles.warp_specialized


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
