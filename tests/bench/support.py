"""What the benchmarks' tests share."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from logitless.bench.__main__ import main
from logitless.bench._measure.place import Place
from logitless.bench._results import load
from logitless.bench._shapes import Shape

SAMPLE = Path(__file__).parent / "data" / "bench_v1.json"  # a real CPU run; never regenerate it
CPU = Place(torch.device("cpu"))
TINY = Shape("32x16x96", 32, 16, 96)
TINY_TEACHER = Shape("32x16x96x24", 32, 16, 96, teacher_hidden=24)
QUICK = ["--seconds", "1e-6", "--rounds", "1"]
ROOT = Path(__file__).parents[2]


def bench(tmp_path, *flags, data=("--shapes", TINY.name)):
    path = tmp_path / "run.json"
    status = main([*QUICK, *map(str, data), "--in-process", "--json", str(path), *flags])
    return status, load(path)


def python(*arguments, **variables):
    """A fresh process, without Triton's slow interpreter."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"} | variables
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}  # or each group looks the host's name up
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, encoding="utf-8", timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
