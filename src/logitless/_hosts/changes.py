"""Notices that a head's inputs have changed in place, after which its logits can no longer be computed."""

import functools
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

_watches: "WeakSet[ChangeWatch]" = WeakSet()


class ChangeWatch:
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self.versions = {name: x._version for name, x in tensors.items() if not x.is_inference()}
        self.stepped: set[str] = set()
        _follow_optimizers()
        _watches.add(self)

    def changed(self) -> str | None:
        """The name of a tensor that has changed, if any has."""
        edited = (name for name, version in self.versions.items() if self.tensors[name]._version != version)
        return next(edited, None) or next(iter(self.stepped), None)


@functools.cache
def _follow_optimizers() -> None:
    """A fused optimizer changes its parameters without raising their versions."""
    register_optimizer_step_post_hook(_note_step)


@torch.compiler.disable
def _note_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not _watches:
        return
    parameters = (x for group in optimizer.param_groups for x in group["params"])
    addresses = {x.data_ptr() for x in parameters if x.grad is not None and type(x.data) is Tensor}
    for watch in _watches:
        watch.stepped |= {name for name, x in watch.tensors.items() if x.numel() and x.data_ptr() in addresses}
