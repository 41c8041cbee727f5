"""slime adds `0 * logits.sum()` to a loss, so that backward also runs on a rank without response tokens."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from logitless.megatron import DeferredLogits

_PRODUCTS = ("mul", "__mul__", "__rmul__")


class DeferredSum(Tensor):
    """`logits.sum()`. Zero times it is a zero that depends on the scored log-probs; any other use computes it."""

    logits: DeferredLogits
    zero: Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in _PRODUCTS and isinstance(args[1], int | float) and args[1] == 0:
            return args[0].zero.clone()
        args, kwargs = tree_map_only(cls, lambda total: total.logits.materialize("sum").sum(), (args, kwargs or {}))
        return function(*args, **kwargs)


def defer_sum(logits: DeferredLogits, log_probs: Tensor) -> None:
    """From now on, `logits.sum()` is a `DeferredSum`."""
    reference = weakref.ref(logits)  # a cycle would keep the hidden states until the next garbage collection

    def answer(operation: str, operands: tuple, kwargs: dict) -> Any:
        if operation != "sum" or operands or kwargs:
            return None
        total: Any = torch.empty((), device=log_probs.device).as_subclass(DeferredSum)
        total.logits, total.zero = reference(), log_probs[:0].sum()
        return total

    logits.shortcut = answer
