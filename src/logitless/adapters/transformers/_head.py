"""Scores a model's output layer in place of its matmul, and checks what the model then does to the logits.

The scoring happens inside the layer's own call, the one moment at which FSDP or an offloading hook has the
whole weight ready. The layer returns a stand-in, which records each later operation. The scores count only
if that record is the very transform that they were computed with.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from logitless import LogProbs
from logitless._hosts.replaced import replaced

_CASTS = {"float", "to", "contiguous", "clone"}
_PRODUCTS = {"mul", "__mul__", "__rmul__"}
_QUOTIENTS = {"div", "__truediv__"}
_SHAPES = {"shape", "size", "ndim", "dim", "numel"}
_PROPERTIES = {"dtype", "device", "is_cuda", "is_floating_point", "requires_grad", "grad_fn"}


class Transform(NamedTuple):
    """x·inner, or outer·tanh(x·inner) once there has been a tanh."""

    inner: float = 1.0
    outer: float | None = None

    def options(self) -> dict[str, Any]:
        return {"logit_scale": self.inner * (self.outer or 1), "softcap": self.outer}

    def then(self, name: str, operands: tuple) -> "Transform | None":
        """This transform followed by a tensor operation, or None if the op has no options for that."""
        if name in _CASTS:
            return self
        if name == "tanh":
            return Transform(self.inner, 1.0) if self.outer is None else None
        number = operands[0] if len(operands) == 1 else None
        if name not in _PRODUCTS | _QUOTIENTS or not isinstance(number, int | float):
            return None
        if not 0 < number < math.inf:
            return None
        factor = number if name in _PRODUCTS else 1 / number
        if self.outer is None:
            return Transform(self.inner * factor)
        return Transform(self.inner, self.outer * factor)


class HeadCall(TorchFunctionMode):
    """One forward of the model. `score(hidden, weight, bias)` returns None to let a matmul run after all."""

    def __init__(self, score: Callable[[Tensor, Tensor, Tensor | None], LogProbs | None]) -> None:
        super().__init__()
        self.score, self.grad_enabled = score, torch.is_grad_enabled()
        self.result: LogProbs | None = None
        self.obstacle: str | None = None  # the first use of the logits that the op cannot reproduce
        self.finished = False

    def watching(self, head: nn.Module) -> AbstractContextManager[None]:
        forward = head.forward

        @torch.compiler.disable
        def watched(*args: Any, **kwargs: Any) -> Any:
            with self:
                return forward(*args, **kwargs)

        return replaced(head, "forward", watched)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A quantized layer calls linear inside its own autograd Function, where gradients are off.
        ours = self.result is None and torch.is_grad_enabled() == self.grad_enabled
        if ours and function is nn.functional.linear and not kwargs:
            hidden, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            if all(type(x) in (Tensor, nn.Parameter) for x in args if x is not None):
                self.result = self.score(hidden, weight, bias)
            if self.result is not None:
                zero = self.result.log_probs[..., :0].sum()
                return StandIn.of(zero, self, (*hidden.shape[:-1], len(weight)), Transform())
        return function(*args, **(kwargs or {}))

    def finish(self, logits: Any) -> tuple[Transform, Tensor] | None:
        """What the model did to its logits and the zero that came out of it; None if there is an obstacle."""
        zero = logits.zero() if isinstance(logits, StandIn) else None
        if zero is None:
            self.object_to("a step that replaces them")
        self.finished = True
        return None if self.obstacle or zero is None else (logits.transform, zero)

    def object_to(self, use: str) -> None:
        if self.finished:  # too late to fall back
            raise RuntimeError(
                f"logits that were kept from a call of causal_lm_logprobs go through {use}, but were never "
                "computed. Keep `logits[...]` instead, which makes the call compute them"
            )
        self.obstacle = self.obstacle or f"its logits go through {use}"


class StandIn(Tensor):
    """Logits to the model's code. Underneath it is one zero that depends on the scores, so that DDP and FSDP
    find in it a path to the parameters, and a place for the hooks that prepare their backward."""

    call: HeadCall
    logits_shape: tuple[int, ...]
    transform: Transform

    @staticmethod
    def of(zero: Tensor, call: HeadCall, shape: tuple[int, ...], transform: Transform) -> "StandIn":
        result = zero.as_subclass(StandIn)
        result.call, result.logits_shape, result.transform = call, shape, transform
        return result

    def zero(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            node = self.grad_fn
            if isinstance(node, BackwardCFunction) and not _is_from_wrapper(node._forward_cls):  # type: ignore[attr-defined]
                self.call.object_to("a custom autograd Function")
            return self.as_subclass(Tensor)

    def _blank(self) -> Tensor:
        return self.zero().detach().expand(self.logits_shape)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        if args and isinstance(self := args[0], StandIn):
            operands = args[1:]
            if name in _SHAPES:
                return function(self._blank(), *operands, **kwargs)
            if name == "_base":  # FSDP asks whether an output is a view that might be changed in place
                return None
            if name in _PROPERTIES or name == "register_hook" and _is_from_wrapper(*operands):
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            transform = self.transform.then(name, operands)
            if transform is not None and (name in _CASTS or not kwargs):
                zero = function(self.zero(), *operands, **kwargs)
                if zero.is_floating_point():
                    return cls.of(zero, self.call, self.logits_shape, transform)

        # Raising would leave FSDP halfway through a forward. Let this one end on zeros; it is thrown away.
        def give_up(logits: StandIn) -> Tensor:
            logits.call.object_to(f"`{name}`")
            return logits.zero().expand(logits.logits_shape).clone()

        args, kwargs = tree_map_only(cls, give_up, (args, kwargs))
        return function(*args, **kwargs)


# In a compiled model, the few operations after the head then run eagerly, where they can be recorded.
torch._dynamo.config.nontraceable_tensor_subclasses.add(StandIn)


def _is_from_wrapper(code: Any) -> bool:
    """Whether a hook or Function is DDP's or FSDP's. Anyone else's may change the logits' gradient."""
    module = getattr(getattr(code, "func", code), "__module__", None) or ""
    return module.startswith(("torch.distributed.", "torch.nn.parallel."))
