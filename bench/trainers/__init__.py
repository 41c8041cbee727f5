"""A whole training step in each trainer, with and without logitless. Each module is a script."""

import argparse

import torch


def require_gpu(parser: argparse.ArgumentParser, script: str) -> None:
    try:
        torch.cuda.current_device()  # what Megatron asks first, and what the tests' stand-in for a GPU answers
    except (AssertionError, RuntimeError):
        parser.error(
            "Megatron needs a GPU, and torch finds none. To try the script without one, run this in a checkout: "
            f"python -m tests.support.no_gpu megatron bench/trainers/{script}.py --tiny"
        )
