"""Notices that tensors have changed in place, after which what was to be computed from them no longer can be."""

import functools
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from logitless.ops.checks import check_on_device
from logitless.ops.dtensors import is_dtensor

_BITS = {2: torch.int16, 4: torch.int32}
_watches: "WeakSet[ChangeWatch]" = WeakSet()


class ChangeWatch:
    """`message` is the error for a change, with {} for the tensor's name.

    Versions show most changes, and a hook on every optimizer shows a fused one's. A change through `.data` shows only
    in the values, so the first entry of each row of a weight or bias is kept, and compared on the device.
    """

    def __init__(self, tensors: dict[str, Tensor], message: str) -> None:
        self.message = message
        self.versions = [(name, x, x._version) for name, x in tensors.items() if not x.is_inference()]
        self.parameters = {name: x for name, x in tensors.items() if not name.endswith("hidden")}
        self.samples = {name: _sample(x).clone() for name, x in self.parameters.items()}
        self.stepped: set[str] = set()
        _follow_optimizers()
        _watches.add(self)

    def changed(self) -> str | None:
        """The name of a tensor that the host knows to have changed, or to have lost its memory."""
        edited = [name for name, x, version in self.versions if x._version != version]
        freed = [name for name, x in self.parameters.items() if is_freed(x)]
        return next(iter([*edited, *self.stepped, *freed]), None)

    def check(self) -> None:
        if name := self.changed():
            raise RuntimeError(self.message.format(name))
        for name, sample in self.samples.items():
            check_on_device((_sample(self.parameters[name]) == sample).all(), self.message.format(name))


def _local(x: Any) -> Tensor:
    return x.detach().to_local() if is_dtensor(x) else x.detach()


def is_freed(x: Tensor) -> bool:
    local = _local(x) if is_dtensor(x) else x
    return local.numel() > 0 and local.untyped_storage().nbytes() == 0


def _sample(x: Tensor) -> Tensor:
    """As integers, so that NaN equals itself."""
    return (_local(x)[:, 0] if x.ndim == 2 else _local(x)).view(_BITS[x.element_size()])


@functools.cache
def _follow_optimizers() -> None:
    register_optimizer_step_post_hook(_note_step)


@torch.compiler.disable
def _note_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not _watches:
        return
    parameters = (x for group in optimizer.param_groups for x in group["params"])
    addresses = {x.data_ptr() for x in parameters if x.grad is not None and type(x.data) is Tensor}
    for watch in _watches:
        watch.stepped |= {name for name, x in watch.parameters.items() if _local(x).data_ptr() in addresses}
