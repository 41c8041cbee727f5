"""The stand-in's place in the autograd graph.

DDP, FSDP and DeepSpeed ("the wrappers") look in a module's output for a path to the parameters, and put hooks or
autograd Functions on it that prepare their backward. So each stand-in is the output of a `Placeholder`, whose inputs
are the head's, and `attach` gives whatever is computed in its place those hooks, and a path through those Functions.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

Hook = Callable[[Tensor], Tensor | None]
_Kind = tuple[torch.Size, torch.dtype, torch.device]

# The modules whose hooks and autograd Functions leave a gradient as it is. Anyone else's may change it.
WRAPPERS = (
    "torch.distributed.fsdp.",
    "torch.distributed._composable.",
    "torch.nn.parallel.distributed",
    "deepspeed.runtime.zero.",
)
# DeepSpeed's engine hooks its outputs from here, to divide their gradients by the number of accumulated steps.
SCALES_GRADIENTS = "deepspeed.runtime.utils"
_PASSED_THROUGH = (
    *("logitless._hosts.", "torch._dynamo.", "torch._tensor", "torch.overrides", "torch.autograd.function"),
    "torch.utils._device",  # under torch.set_default_device
)


def inside_function() -> bool:
    """Whether a custom autograd Function's forward is running. Only that and inference mode stop forward-mode AD."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def saving_hooks() -> tuple[Callable, Callable] | None:
    """The hooks through which autograd now saves tensors for backward, such as a non-reentrant checkpoint's."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


@contextmanager
def saving_as_under(outer: tuple[Callable, Callable] | None) -> Iterator[None]:
    """Sets aside the saving hooks that were entered after `outer`."""
    with ExitStack() as stack:
        while (hooks := saving_hooks()) not in (None, outer):
            block = torch.autograd.graph.saved_tensors_hooks(*hooks)  # type: ignore[misc]
            block.__exit__()
            stack.callback(block.__enter__)
        yield


def calling_frame() -> FrameType:
    """The code that began the running tensor operation."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_PASSED_THROUGH):
        frame = frame.f_back
    return frame


def calling_module() -> str:
    return calling_frame().f_globals.get("__name__", "")


class Placeholder(torch.autograd.Function):
    """`apply(make, count, *parents, *inputs)` returns `make()`, as if computed from `count` stand-ins and the inputs.

    A real gradient arrives only if the logits were first read by a custom autograd Function, which took the stand-in
    itself as its input. That sets `differentiate`, which turns the gradient into those of the head's inputs.
    """

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], count: int, *tensors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.parents = list(map(_kind_of, tensors[:count]))
        ctx.input_count, ctx.differentiate = len(tensors) - count, None
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        grads = [None] * ctx.input_count
        if grad is not None and not grad._is_zerotensor():
            if ctx.differentiate is None:
                raise RuntimeError("logits that logitless never computed got a gradient; use logits[...] there")
            grads = ctx.differentiate(grad)[: ctx.input_count]
        return None, None, *map(_zeros, ctx.parents), *grads


class Forwarded(torch.autograd.Function):
    """`apply(stand_in, real)` makes the stand-in's gradient go to the real logits, as they are now, from here on."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, real: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(stand_in)
        ctx.kind = _kind_of(stand_in)
        return stand_in

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return _zeros(ctx.kind), None if grad is None or grad._is_zerotensor() else grad


def attach(results: Sequence[Tensor], hooks: Sequence[Hook], stand_ins: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`results`, such that their gradients first go through `hooks`, and a zero goes through `stand_ins`."""
    return _Attach.apply(hooks, len(results), *results, *stand_ins)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hooks: Sequence[Hook], count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.hooks, ctx.stand_ins = hooks, list(map(_kind_of, tensors[count:]))
        return tuple(x.detach() for x in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        for hook in ctx.hooks:
            grads = tuple(grad if grad is None or (new := hook(grad)) is None else new for grad in grads)
        return None, None, *grads, *map(_zeros, ctx.stand_ins)


class Alias(torch.autograd.Function):
    """The same memory and gradient. Unlike a view it does not hold on to its base once its `.data` is replaced."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return grad


def _kind_of(x: Tensor) -> _Kind:
    with torch._C.DisableTorchFunctionSubclass():
        return x.shape, x.dtype, x.device


def _zeros(kind: _Kind) -> Tensor:
    """They take no memory. Given None in their place, DeepSpeed's Functions would fill a tensor of that size."""
    shape, dtype, device = kind
    return torch._efficientzerotensor((), dtype=dtype, device=device).expand(shape)
