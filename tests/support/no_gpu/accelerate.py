"""Lets Accelerate, and so Transformers' Trainer, run FSDP and DeepSpeed on CPU ranks over gloo."""

import contextlib
import importlib.util
import os
from unittest import mock

import torch


@contextlib.contextmanager
def installed():
    """A block, not an `install()`, since the same ranks also run trainers that use Accelerate's own CPU mode."""
    from accelerate.state import DistributedType, PartialState

    with contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu", DS_ACCELERATOR="cpu"))
            as_on_gpus = ("gloo", DistributedType.MULTI_GPU)  # Accelerate shards only then
            stack.enter_context(mock.patch.object(PartialState, "_prepare_backend", return_value=as_on_gpus))
            if importlib.util.find_spec("deepspeed"):  # it would compile collectives for shared memory
                stack.enter_context(mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None))
        yield
