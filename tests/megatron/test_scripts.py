"""The example runs, and shows what it claims."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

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
