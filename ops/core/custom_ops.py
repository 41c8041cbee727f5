"""Forward and backward as a pair of custom ops, which is how torch.compile and torch.export see them.

A custom op takes flat arguments, takes a process group by its name, and cannot return None.
"""

from collections.abc import Sequence
from typing import Any, get_type_hints

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad

from ..checks import NO_FORWARD_MODE
from .autograd import for_each_input, needs_from, regroup, save
from .backward import backward
from .collectives import gather_hidden
from .forward import empty_outputs, forward
from .types import DIFFERENTIABLE, Gradients, Inputs, Needs, Options, Outputs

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


def _parameters(kind: Any, prefix: str = "") -> list[str]:
    if kind is Outputs:
        return [f"Tensor? {prefix}{name}" for name in Outputs._fields]
    return [f"{_SCHEMA_TYPES[hint]} {prefix}{name}" for name, hint in get_type_hints(kind).items()]


def _schema(parameters: list[str], result: Any) -> str:
    return f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(result._fields))})"


_CALL = _parameters(Inputs) + _parameters(Options)
_BACKWARD_CALL = _parameters(Outputs, "d_") + _parameters(Outputs, "saved_") + _parameters(Needs, "needs_") + _CALL


def traced_forward(inputs: Inputs, options: Options) -> Outputs:
    named = options._replace(group=None if options.group is None else options.group.group_name)
    return Outputs(*_decode_none(torch.ops.logitless.score(*inputs, *named)))


def _encode_none(values: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An empty bool tensor stands for None. No real output has that dtype."""
    return tuple(like.new_empty(0, dtype=torch.bool) if x is None else x for x in values)


def _decode_none(values: Sequence[Tensor]) -> list[Tensor | None]:
    return [None if x.dtype == torch.bool else x for x in values]


def _refuse_tangents() -> None:
    if forward_ad._current_level >= 0:  # a custom op is not shown its inputs' tangents, and would drop them
        raise RuntimeError(f"a compiled or exported call is inside a dual level or jvp, but {NO_FORWARD_MODE}")


def _with_group(options: Options) -> Options:
    if options.group is None:
        return options
    return options._replace(group=dist.distributed_c10d._resolve_process_group(options.group))


@torch.library.custom_op("logitless::score", mutates_args=(), schema=_schema(_CALL, Outputs))
def _forward_op(*call: Any) -> tuple[Tensor, ...]:
    _refuse_tangents()
    inputs, named = regroup(call, Inputs, Options)
    options = _with_group(named)
    outputs, _ = forward(gather_hidden(inputs, options), options)
    return _encode_none(outputs, inputs.labels)


@_forward_op.register_fake
def _forward_shapes(*call: Any) -> tuple[Tensor, ...]:
    _refuse_tangents()
    inputs, options = regroup(call, Inputs, Options)
    return _encode_none(empty_outputs(inputs, options), inputs.labels)


@torch.library.custom_op("logitless::score_backward", mutates_args=(), schema=_schema(_BACKWARD_CALL, Gradients))
def _backward_op(*call: Any) -> tuple[Tensor, ...]:
    _refuse_tangents()
    upstream, saved, needs, inputs, options = regroup(call, Outputs, Outputs, Needs, Inputs, Options)
    return _encode_none(backward(upstream, saved, needs, inputs, _with_group(options)), inputs.labels)


@_backward_op.register_fake
def _backward_shapes(*call: Any) -> tuple[Tensor, ...]:
    _, _, needs, inputs = regroup(call, Outputs, Outputs, Needs, Inputs)
    needed = {name: getattr(inputs, name) for name in Needs._fields if getattr(needs, name)}
    return _encode_none(Gradients(**{name: x.new_empty(x.shape) for name, x in needed.items()}), inputs.labels)


def _set_up_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, options = regroup(inputs, Inputs, Options)
    save(ctx, tensors, options, Outputs(*_decode_none(output)))


def _call_backward_op(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
    saved, inputs = regroup(ctx.saved_tensors, Outputs, Inputs)
    upstream, needs = Outputs(*grads).only(DIFFERENTIABLE), needs_from(ctx.needs_input_grad[: len(inputs)])
    gradients = torch.ops.logitless.score_backward(*upstream, *saved, *needs, *inputs, *ctx.options)
    return *for_each_input(Gradients(*_decode_none(gradients))), *[None] * len(ctx.options)


_forward_op.register_autograd(_call_backward_op, setup_context=_set_up_context)
