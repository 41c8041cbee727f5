"""Ties forward to backward: an autograd Function in eager mode, a pair of custom ops under torch.compile."""

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad

from ..checks import NO_FORWARD_MODE
from .backward import Gradients, backward
from .collectives import gather_hidden
from .forward import empty_scores, forward
from .types import Differentiable, Inputs, Options, Scores, Statistics
from .wiring import WiredWeight


def score(inputs: Inputs, options: Options, wiring: WiredWeight) -> tuple[Differentiable, Scores]:
    """Runs the forward pass, recorded for autograd if anything needs a gradient."""
    if torch.compiler.is_compiling() and wiring.grad_buffer is None:
        group_name = None if options.group is None else options.group.group_name
        outputs = torch.ops.logitless.score(*inputs, *options[:-1], group_name)
        return _split(_without_absent(outputs, inputs, options))
    if torch.compiler.is_dynamo_compiling():  # a graph cannot hold the trainer's callbacks
        return torch.compiler.disable(score)(inputs, options, wiring)
    if needs_grad(inputs):
        return _split(_Score.apply(*inputs, options, wiring))
    scores, _ = forward(gather_hidden(inputs, options), options)
    return _split(outputs_of(scores))


def needs_grad(inputs: Inputs) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs[:3])


def eager_backward(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a backward that has no derivative of its own, and that compiled autograd must not trace into."""

    @torch._disable_dynamo  # torch.compiler.disable would import the compiler along with logitless
    def checked(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("logitless has no second derivative: call backward without create_graph=True")
        return function(ctx, *grads)

    return checked


def outputs_of(scores: Scores) -> tuple[Any, ...]:
    """The fields of Differentiable, then the rest of Scores. Copies, so that callers may change them in place."""
    stats = Statistics(*scores.statistics.unbind())
    copies = stats.log_probs.clone(), stats.entropy.clone(), stats.log_sum.clone()
    return *copies, scores.picked, scores.statistics, scores.top_logits, scores.top_ids


def _split(outputs: Sequence[Any]) -> tuple[Differentiable, Scores]:
    return Differentiable(*outputs[:4]), Scores(outputs[4], outputs[3], *outputs[5:])


def _save(ctx: Any, inputs: Inputs, options: Options, outputs: Sequence[Any]) -> None:
    ctx.set_materialize_grads(False)  # an output that the loss does not use then costs nothing
    ctx.mark_non_differentiable(*(x for x in outputs[4:] if x is not None))
    ctx.save_for_backward(outputs[4], None if inputs.ids is None else outputs[3], *inputs)
    ctx.options = options


def _run_backward(ctx: Any, grads: Sequence[Tensor | None], run: Callable[..., Gradients]) -> tuple[Any, ...]:
    statistics, picked, *inputs = ctx.saved_tensors
    needs = list(ctx.needs_input_grad[:3])
    result = run(Differentiable(*grads[:4]), statistics, picked, Inputs(*inputs), ctx.options, needs)
    return *result, *[None] * (len(ctx.needs_input_grad) - 3)


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Any, ...]:
        *tensors, options, ctx.wiring = args
        inputs = Inputs(*tensors)
        outputs = outputs_of(forward(gather_hidden(inputs, options), options)[0])
        _save(ctx, inputs, options, outputs)
        return outputs

    @staticmethod
    @eager_backward
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        return _run_backward(ctx, grads, lambda *args: backward(*args, wiring=ctx.wiring))  # type: ignore[misc]


# A custom op takes flat arguments, names its group, and returns an empty tensor in place of None.

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    bool: "bool",
    int: "SymInt",
    float: "float",
    float | None: "float?",
    Any: "str?",  # the group
}
_CALL_SCHEMA = ", ".join(
    f"{_SCHEMA_TYPES[kind]} {name}" for part in (Inputs, Options) for name, kind in get_type_hints(part).items()
)


def _parse(call: Sequence[Any], resolve_group: bool = True) -> tuple[Inputs, Options]:
    if forward_ad._current_level >= 0:  # a custom op is not shown its inputs' tangents, and would drop them
        raise RuntimeError(f"a compiled or exported call is inside a dual level or jvp, but {NO_FORWARD_MODE}")
    split = len(Inputs._fields)
    options = Options(*call[split:])
    if resolve_group and options.group is not None:
        options = options._replace(group=dist.distributed_c10d._resolve_process_group(options.group))
    return Inputs(*call[:split]), options


def _with_absent(outputs: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if x is None else x for x in outputs)


def _without_absent(outputs: Sequence[Tensor], inputs: Inputs, options: Options) -> list[Tensor | None]:
    present = [True, True, True, inputs.ids is not None, True, options.top_k > 0, options.top_k > 0]
    return [x if keep else None for x, keep in zip(outputs, present, strict=True)]


@torch.library.custom_op(
    "logitless::score", mutates_args=(), schema=f"({_CALL_SCHEMA}) -> ({', '.join(['Tensor'] * 7)})"
)
def _score_op(*call: Any) -> tuple[Tensor, ...]:
    inputs, options = _parse(call)
    scores, _ = forward(gather_hidden(inputs, options), options)
    return _with_absent(outputs_of(scores), inputs.inv_temperature)


@_score_op.register_fake
def _score_shapes(*call: Any) -> tuple[Tensor, ...]:
    inputs, options = _parse(call, resolve_group=False)
    return _with_absent(outputs_of(empty_scores(inputs, options)), inputs.inv_temperature)


@torch.library.custom_op(
    "logitless::score_backward",
    mutates_args=(),
    schema="(Tensor? d_log_probs, Tensor? d_entropy, Tensor? d_log_sum, Tensor? d_picked, Tensor statistics, "
    f"Tensor? picked, bool[] needs, {_CALL_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
def _backward_op(*args: Any) -> tuple[Tensor, ...]:
    statistics, picked, needs = args[4:7]
    grads = backward(Differentiable(*args[:4]), statistics, picked, *_parse(args[7:]), needs)
    return _with_absent(grads, statistics)


@_backward_op.register_fake
def _backward_shapes(*args: Any) -> tuple[Tensor, ...]:
    statistics, _, needs = args[4:7]
    grads = [x.new_empty(x.shape) if need else None for x, need in zip(args[7:10], needs, strict=True)]
    return _with_absent(grads, statistics)


def _call_backward_op(
    upstream: Differentiable,
    statistics: Tensor,
    picked: Tensor | None,
    inputs: Inputs,
    options: Options,
    needs: list[bool],
) -> Any:
    grads = torch.ops.logitless.score_backward(*upstream, statistics, picked, needs, *inputs, *options)
    return [x if need else None for x, need in zip(grads, needs, strict=True)]


_score_op.register_autograd(
    lambda ctx, *grads: _run_backward(ctx, grads, _call_backward_op),
    setup_context=lambda ctx, inputs, output: _save(ctx, *_parse(inputs, resolve_group=False), output),
)
