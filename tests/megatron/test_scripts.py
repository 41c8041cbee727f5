"""The example and the step benchmark run, and show what they claim."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from logitless.bench.trainers import megatron_step, verl_step

pytest.importorskip("megatron.core")

ROOT = Path(__file__).parents[2]
SHIM = [] if torch.cuda.is_available() else ["-m", "tests.support.no_gpu", "megatron"]


def run(*args):
    # Neither Megatron's compiled helpers nor Triton's interpreter is the subject here, and both are slow.
    env = os.environ | {"TORCHDYNAMO_DISABLE": "1", "TRITON_INTERPRET": "0"}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}  # or each group looks the host's name up
    done = subprocess.run([sys.executable, *args], cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_example_learns_under_torchrun():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1"]
    output = run(*torchrun, *SHIM, ROOT / "examples/train_megatron.py")
    rewards = [float(value) for value in re.findall(r"reward (\S+)", output)]
    assert rewards[-1] > rewards[0] + 0.2, output


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("script", [megatron_step, verl_step])
def test_a_step_benchmark_says_that_it_needs_a_gpu(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bench", "--tiny"])
    with pytest.raises(SystemExit, match="2"):
        script.main()
    assert "needs a GPU" in capsys.readouterr().err


def test_every_row_of_the_step_benchmark_computes_the_same():
    output = run(*SHIM, "-m", "logitless.bench.megatron_step", "--tiny", "--repeats=1")
    stock, *others = [tuple(map(float, row)) for row in re.findall(r"([\d.]+) \| ([\d.]+) \|$", output, re.M)]
    assert len(others) == 4 and all(row == pytest.approx(stock, rel=1e-2) for row in others), output
