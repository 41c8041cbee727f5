"""Ties forward to backward in eager mode. `custom_ops` does the same under torch.compile."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..grad_sink import WeightAndGradSink
from .backward import backward
from .collectives import gather_hidden
from .forward import forward
from .types import DIFFERENTIABLE, SAVED_FOR_BACKWARD, Gradients, Inputs, Needs, Options, Outputs


def eager_forward(inputs: Inputs, options: Options, wiring: WeightAndGradSink) -> Outputs:
    """Runs the forward pass, recorded for autograd if anything needs a gradient."""
    if any(needs_of(inputs)):
        return Outputs(*_TwoPasses.apply(options, wiring, *inputs))
    outputs, _ = forward(gather_hidden(inputs, options), options)
    return outputs


def needs_of(inputs: Inputs) -> Needs:
    tensors = [getattr(inputs, name) for name in Needs._fields]
    return Needs(*(torch.is_grad_enabled() and x is not None and x.requires_grad for x in tensors))


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like torch.compiler.disable, but it never imports the compiler, which takes seconds."""
    disabled = torch._disable_dynamo(function)

    def call(*args: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args)

    # The compiler must leave this frame alone too. Its guards would unpack the saved tensors, again and again.
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(call.__code__, skip)
    return call


def eager_backward(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a backward that has no derivative of its own, and that compiled autograd must not trace into."""

    @untraced
    def checked(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("logitless has no second derivative: call backward without create_graph=True")
        return function(ctx, *grads)

    return checked


def regroup(flat: Sequence[Any], *kinds: Any) -> list[Any]:
    """Deals a flat sequence out to named tuples of the given types. Autograd and custom ops take only flat ones."""
    values = iter(flat)
    return [kind(*(next(values) for _ in kind._fields)) for kind in kinds]


def save(ctx: Any, inputs: Inputs, options: Options, outputs: Outputs) -> None:
    ctx.set_materialize_grads(False)  # an output that the loss does not use then costs nothing
    constant = [x for name, x in outputs._asdict().items() if x is not None and name not in DIFFERENTIABLE]
    ctx.mark_non_differentiable(*constant)
    ctx.save_for_backward(*outputs.only(SAVED_FOR_BACKWARD), *inputs)
    ctx.options = options


def needs_from(flags: Sequence[bool]) -> Needs:
    """From autograd's flag for each field of Inputs."""
    by_name = dict(zip(Inputs._fields, flags, strict=True))
    return Needs(**{name: by_name[name] for name in Needs._fields})


def for_each_input(gradients: Gradients) -> list[Tensor | None]:
    return [getattr(gradients, name, None) for name in Inputs._fields]


class _TwoPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, wiring: WeightAndGradSink, *tensors: Any) -> tuple[Any, ...]:
        inputs = Inputs(*tensors)
        outputs, _ = forward(gather_hidden(inputs, options), options)
        save(ctx, inputs, options, outputs)
        ctx.wiring = wiring
        return tuple(outputs)

    @staticmethod
    @eager_backward
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Any, ...]:
        saved, inputs = regroup(ctx.saved_tensors, Outputs, Inputs)
        _options, _wiring, *flags = ctx.needs_input_grad
        gradients = backward(Outputs(*upstream), saved, needs_from(flags), inputs, ctx.options, ctx.wiring)
        return None, None, *for_each_input(gradients)
