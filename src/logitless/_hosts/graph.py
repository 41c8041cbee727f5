"""The stand-in's place in the autograd graph.

DDP, FSDP and DeepSpeed ("the wrappers") look in a module's output for a path to the parameters, and hang the
hooks that prepare their backward on it. So each stand-in is the output of a `Placeholder` node, whose inputs are
the head's, and `tie` sends a zero gradient through it, which fires those hooks.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from .head import HeadInputs

# The modules whose hooks and autograd Functions leave a gradient as it is. Anyone else's may change it.
WRAPPERS = (
    "torch.distributed.fsdp.",
    "torch.distributed._composable.",
    "torch.nn.parallel.distributed",
    "deepspeed.runtime.zero.",
)
# DeepSpeed's engine hooks its outputs from here, to divide their gradients by the number of accumulated steps.
SCALES_GRADIENTS = "deepspeed.runtime.utils"
_PASSED_THROUGH = ("logitless._hosts.", "torch._dynamo.", "torch._tensor", "torch.overrides", "torch.autograd.function")


def inside_function() -> bool:
    """Whether a custom autograd Function's forward is running. Only that and inference mode stop forward-mode AD."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def calling_module() -> str:
    """The name of the module whose code began the running tensor operation."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_PASSED_THROUGH):
        frame = frame.f_back
    return "" if frame is None else frame.f_globals.get("__name__", "")


class Placeholder(torch.autograd.Function):
    """`apply(make, parent, *tensors)` returns `make()`, as if computed from the stand-in `parent` and `tensors`.

    `tensors` begin with the head's inputs. A real gradient arrives only if a custom autograd Function took the
    stand-in as its input. Reading it there sets `replay`, which makes the logits again to differentiate them.
    """

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], parent: Tensor | None, *tensors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.parent_zero, ctx.count, ctx.replay = None if parent is None else _zero_like(parent), len(tensors), None
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        grads = []
        if grad is not None and not grad._is_zerotensor():
            if ctx.replay is None:
                raise RuntimeError("logits that logitless never computed got a gradient; use logits[...] there")
            grads = ctx.replay(grad)
        return None, ctx.parent_zero, *grads, *[None] * (ctx.count - len(grads))


def replayed_gradients(inputs: HeadInputs, run: Callable[[HeadInputs], Tensor], grad: Tensor) -> list[Tensor | None]:
    """The gradients of `inputs.tensors`, given that of `run(inputs)`."""
    with torch.enable_grad():
        inputs = replace(inputs, hidden=inputs.hidden.view_as(inputs.hidden))  # so that its hooks fire only once
        tensors = inputs.tensors.values()
        found = iter(torch.autograd.grad(run(inputs), [x for x in tensors if x.requires_grad], grad, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in tensors]


def tie(tree: Any, stand_ins: Sequence[Tensor]) -> Any:
    """The tensors in `tree`, such that a backward pass through any of them also passes through `stand_ins`."""
    leaves, structure = tree_flatten(tree)
    places = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]
    for place, tied in zip(places, _Tie.apply(len(places), *[leaves[i] for i in places], *stand_ins), strict=True):
        leaves[place] = tied
    return tree_unflatten(leaves, structure)


class _Tie(torch.autograd.Function):
    """`apply(count, *tensors, *stand_ins)` returns the `count` tensors."""

    @staticmethod
    def forward(ctx: Any, count: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.zeros = [_zero_like(logits) for logits in inputs[count:]]
        return tuple(x.detach() for x in inputs[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *grads, *ctx.zeros


class Forwarded(torch.autograd.Function):
    """`apply(stand_in, real)` makes the stand-in's gradient go to the real logits, as they are now, from here on."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, real: Tensor) -> Tensor:
        ctx.mark_dirty(stand_in)
        ctx.zero, ctx.replay = _zero_like(stand_in), None
        return stand_in

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.zero, grad


def _zero_like(x: Tensor) -> Tensor:
    """It takes no memory. Given None in its place, DeepSpeed's Functions would fill a tensor of that size."""
    with torch._C.DisableTorchFunctionSubclass():
        return torch._efficientzerotensor((), dtype=x.dtype, device=x.device).expand(x.shape)
