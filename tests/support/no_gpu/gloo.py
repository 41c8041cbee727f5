"""Holds gloo to NCCL's rules."""

import torch.distributed as dist
from torch.utils._pytree import tree_leaves

# The positional argument that NCCL checks, for each collective of a process group.
_COLLECTIVES = {"allreduce": 0, "broadcast": 0, "allgather": 1, "_allgather_base": 1, "_reduce_scatter_base": 1}


def _contiguous_only(collective, checked):
    def wrapper(group, *args, **kwargs):
        if not all(x.is_contiguous() for x in tree_leaves(args[checked])):
            raise ValueError("Tensors must be contiguous")
        return collective(group, *args, **kwargs)

    return wrapper


def make_strict():
    """gloo takes strided tensors that NCCL refuses, which would hide such a fault until it met a GPU."""
    for name, checked in _COLLECTIVES.items():
        setattr(dist.ProcessGroup, name, _contiguous_only(getattr(dist.ProcessGroup, name), checked))
