"""What the output layer returns inside a fused call: logits that are computed only if some code needs them.

Megatron scales and transposes logits on their way to the loss; that is recorded. Any other use runs the real
layer, so a subclass that changes the logits gets the right result, and hidden states never pass for logits.
"""

import copy
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ._head import HeadInputs

_OPERATORS = (
    *("add", "radd", "iadd", "sub", "rsub", "isub", "imul", "rtruediv", "itruediv", "neg", "abs", "pow"),
    *("matmul", "rmatmul", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem", "iter", "bool"),
)


def inside_function() -> bool:
    """Whether a custom autograd Function's forward is running. Only that and inference mode stop forward-mode AD."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class LazyLogits:
    """[s, b, V/tp], or [b, s, V/tp] once transposed."""

    def __init__(
        self, inputs: HeadInputs, gathered: bool, run_layer: Callable[[], Tensor], warn: Callable[[], None]
    ) -> None:
        self.inputs, self.gathered, self.warn = inputs, gathered, warn
        self.scale, self.batch_first = 1.0, False
        self.dtype, self.device = inputs.hidden.dtype, inputs.hidden.device
        self.predictions: Tensor | None = None  # [s, b], left by an MTP head's loss for its metric
        self._grad_enabled, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._run_layer = self._compute = cache(run_layer)
        self._derived: list[weakref.ref] = []  # every `_compute` that stems from this call of the layer

    @property
    def computed(self) -> bool:
        """Whether the real logits exist; they may have been changed in place since."""
        return self._run_layer.cache_info().currsize > 0

    @property
    def shape(self) -> torch.Size:
        s, b, width = self.inputs.shape
        width *= self.inputs.group.size() if self.gathered else 1
        return torch.Size((b, s, width) if self.batch_first else (s, b, width))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> Any:
        return self._then(Tensor.contiguous)

    def float(self) -> Any:
        return self._then(Tensor.float, dtype=torch.float32)

    def transpose(self, dim0: int, dim1: int) -> Any:
        if {dim0, dim1} != {0, 1}:
            return self._use().transpose(dim0, dim1)
        return self._then(lambda x: x.transpose(0, 1), batch_first=not self.batch_first)

    def __mul__(self, factor: Any) -> Any:
        if not isinstance(factor, int | float) or factor <= 0:
            return self._use() * factor
        return self._then(lambda x: x * factor, scale=self.scale * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor) if isinstance(divisor, int | float) else self._use() / divisor

    def max(self, *args: Any, **kwargs: Any) -> Any:
        if not self._asks_prediction(args, kwargs):
            return self._use().max(*args, **kwargs)
        # The MTP metric of 0.19 and 0.20 compares these values only to find the rank with the prediction.
        assert self.predictions is not None
        width = self.shape[-1]
        return (self.predictions // width == self.inputs.group.rank()).float(), self.predictions % width

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.argmax and args and args[0]._asks_prediction(args[1:], kwargs):
            return args[0].predictions
        args, kwargs = tree_map_only(cls, cls._use, (args, kwargs))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self._use(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("data", "grad", "requires_grad"):
            setattr(self._use(), name, value)
        else:
            super().__setattr__(name, value)

    def _asks_prediction(self, args: tuple, kwargs: dict) -> bool:
        return self.predictions is not None and (args, kwargs) == ((), {"dim": -1})

    def _then(self, step: Callable[[Tensor], Tensor], **changes: Any) -> Any:
        if self.computed or self._grad_enabled and not torch.is_grad_enabled():  # the result is a constant
            return step(self._use())
        result = copy.copy(self)
        vars(result).update(changes, predictions=None, _compute=cache(lambda: step(self._compute())))
        self._derived.append(weakref.ref(result._compute))
        return result

    def _use(self) -> Tensor:
        if self._grad_enabled and inside_function():  # autograd saw no tensor go in
            raise TypeError(
                "the model hands its logits straight to a torch.autograd.Function, where logitless cannot "
                "give them a gradient; pass logits.clone() there, or leave this model unpatched"
            )
        self.warn()
        with torch.inference_mode(self._inference), torch.set_grad_enabled(self._grad_enabled):
            for reference in self._derived:  # now, before the caller can change their source in place
                if compute := reference():
                    compute()
            return self._compute()


def _on_real_logits(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self._use(), name)(*args)


for _name in _OPERATORS:
    setattr(LazyLogits, f"__{_name}__", _on_real_logits(f"__{_name}__"))
