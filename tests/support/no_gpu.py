"""The one stand-in for a missing GPU: it points Megatron's CUDA calls at the CPU, and holds gloo to NCCL's rules.

`install()` lasts for the life of the process, so call it in a rank of `run_ranks`, not in pytest's own.
It does nothing where there is a GPU. `python tests/support/no_gpu.py script.py ...` (or `-m module`) runs under it.
"""

import contextlib
import functools
import runpy
import sys

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
_FACTORIES = ("tensor", "as_tensor", "empty", "zeros", "ones", "full", "arange", "rand", "randn", "randint")

# The positional argument that NCCL checks, for each collective of a process group.
_COLLECTIVES = {"allreduce": 0, "broadcast": 0, "allgather": 1, "_allgather_base": 1, "_reduce_scatter_base": 1}


class _Stream:
    """Streams and events: on the CPU everything has already happened."""

    def __init__(self, *args, **kwargs):
        pass

    wait_stream = wait_event = record = wait = synchronize = __init__

    def record_event(self):
        return self


class _TorchWithoutCuda:
    """`torch`, for a module that writes torch.device("cuda", torch.cuda.current_device())."""

    def __getattr__(self, name):
        return (lambda *args: CPU) if name == "device" else getattr(torch, name)


def _is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def _on_cpu(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = CPU
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    return wrapper


def _contiguous_only(collective, checked):
    def wrapper(group, *args, **kwargs):
        if not all(x.is_contiguous() for x in tree_leaves(args[checked])):
            raise ValueError("Tensors must be contiguous")
        return collective(group, *args, **kwargs)

    return wrapper


def make_gloo_strict():
    """gloo takes strided tensors that NCCL refuses, which would hide such a fault until it met a GPU."""
    for name, checked in _COLLECTIVES.items():
        setattr(dist.ProcessGroup, name, _contiguous_only(getattr(dist.ProcessGroup, name), checked))


@functools.cache
def install():
    if torch.cuda.is_available():
        return
    # Imported first: Megatron probes the real torch.cuda.
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random

    rotary_pos_embedding.torch = _TorchWithoutCuda()
    torch.cuda.current_device = lambda: CPU
    torch.cuda.set_device = torch.cuda.synchronize = lambda *args, **kwargs: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = torch.cuda.default_stream = _Stream
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    torch.cuda.get_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda *args, **kwargs: None
    random.CudaRNGStatesTracker.fork = lambda *args, **kwargs: contextlib.nullcontext()

    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *args, **kwargs: self
    real_to, real_type = torch.Tensor.to, torch.Tensor.type

    def to(self, *args, **kwargs):
        return _on_cpu(real_to)(self, *(CPU if _is_cuda(arg) else arg for arg in args), **kwargs)

    def type_(self, *args, **kwargs):  # the optimizer sorts parameters by names like torch.cuda.FloatTensor
        result = real_type(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    torch.Tensor.to, torch.Tensor.type = to, type_


if __name__ == "__main__":
    install()
    del sys.argv[0]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
