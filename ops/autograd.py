"""Ties forward to backward in eager mode. `custom_ops` does the same under torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.statistics import Upstream
from . import run
from .grad_sink import WeightAndGradSink
from .plan import plan_for
from .torch_private import is_batched, is_zero_tensor, untraced
from .types import Group, Inputs, Needs, Options, Outputs, Saved


def eager_forward(inputs: Inputs, options: Options, needs: Needs, group: Group, sink: WeightAndGradSink) -> Outputs:
    """Runs the forward pass, recorded for autograd if anything needs a gradient."""
    if any(needs):
        return Outputs(*_TwoPasses.apply((inputs, options, needs, group, sink), *inputs[: len(needs)]))
    with torch.no_grad():
        return run.forward(plan_for(inputs, options, needs, "eager"), inputs, options, group)


def eager_backward(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a backward that has no derivative of its own, and that compiled autograd must not trace into."""

    @untraced
    def checked(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("logitless has no second derivative: call backward without create_graph=True")
        return function(ctx, *[None if x is None else _readable(x) for x in grads])

    return checked


def _readable(grad: Tensor) -> Tensor:
    if is_batched(grad):
        raise RuntimeError("logitless cannot take is_grads_batched=True or vectorize=True. Call backward once for each")
    return grad.clone() if grad.is_neg() or is_zero_tensor(grad) else grad


def save(ctx: Any, inputs: Inputs, outputs: Outputs) -> None:
    ctx.set_materialize_grads(False)  # an output that the loss does not use then costs nothing
    ctx.mark_non_differentiable(*[x for x in outputs[len(Upstream._fields) :] if x is not None])
    ctx.save_for_backward(*outputs.saved(), *inputs)


def saved_by(ctx: Any) -> tuple[Saved, Inputs]:
    tensors = ctx.saved_tensors
    return Saved(*tensors[: len(Saved._fields)]), Inputs(*tensors[len(Saved._fields) :])


class _TwoPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Inputs, Options, Needs, Group, WeightAndGradSink], *leaves: Tensor) -> tuple:
        """`leaves` are the differentiable inputs, which autograd has to see."""
        inputs, options, needs, group, sink = call
        plan = plan_for(inputs, options, needs, "eager")
        held = run.hold_for(plan, inputs.hidden.device)
        outputs = run.forward(plan, inputs, options, group, held)
        save(ctx, inputs, outputs)
        ctx.call = plan, options, needs, group, sink, held
        return tuple(outputs)

    @staticmethod
    @eager_backward
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (plan, options, needs, group, sink, held), (saved, inputs) = ctx.call, saved_by(ctx)
        dw_buffer = sink.buffer_for(inputs.weight) if needs.weight else None
        upstream = Upstream(*grads[: len(Upstream._fields)])
        found = run.backward(plan, inputs, options, group, saved, upstream, needs, held, dw_buffer)
        return None, *(found if dw_buffer is None else found._replace(weight=sink.placeholder()))
