"""Forward and backward as a pair of custom ops, which is how torch.compile and torch.export see them.

A custom op takes flat arguments, takes a process group by its name, and cannot return None.
"""

from collections.abc import Sequence
from typing import Any, get_type_hints

import torch
import torch.distributed as dist
from torch import Tensor

from ..kernels.statistics import Upstream
from . import run
from .autograd import save, saved_by
from .checks import NO_FORWARD_MODE
from .merge import empty_outputs
from .plan import plan_for
from .torch_private import inside_dual_level
from .types import Gradients, Group, Inputs, Needs, Options, Outputs, Saved

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    bool: "bool",
    int: "SymInt",
    float: "float",
    float | None: "float?",
    int | None: "SymInt?",
}


def _parameters(kind: type, prefix: str = "") -> list[str]:
    return [f"{_SCHEMA_TYPES[hint]} {prefix}{name}" for name, hint in get_type_hints(kind).items()]


def _schema(parameters: list[str], results: int) -> str:
    return f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * results)})"


_CALL = ["str? group", *_parameters(Inputs), *_parameters(Options)]
_BACKWARD_CALL = _CALL + _parameters(Upstream, "d_") + _parameters(Saved, "saved_") + _parameters(Needs, "needs_")


def traced_forward(inputs: Inputs, options: Options, group: Group) -> Outputs:
    name = None if group is None else group.group_name
    return Outputs._make(_decode_none(torch.ops.logitless.score(name, *inputs, *options)))


def _regroup(flat: Sequence[Any], *kinds: Any) -> list[Any]:
    """Deals a flat sequence out to named tuples of the given types."""
    values = iter(flat)
    return [kind(*(next(values) for _ in kind._fields)) for kind in kinds]


def _encode_none(values: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An empty bool tensor stands for None. No real output has that dtype."""
    return tuple(like.new_empty(0, dtype=torch.bool) if x is None else x for x in values)


def _decode_none(values: Sequence[Tensor]) -> list[Tensor | None]:
    return [None if x.dtype == torch.bool else x for x in values]


def _refuse_tangents() -> None:
    if inside_dual_level():  # a custom op is not shown its inputs' tangents, and would drop them
        raise RuntimeError(f"a compiled or exported call is inside a dual level or jvp, but {NO_FORWARD_MODE}")


def _group_named(name: Any) -> Group:
    return None if name is None else dist.distributed_c10d._resolve_process_group(name)


@torch.library.custom_op("logitless::score", mutates_args=(), schema=_schema(_CALL, len(Outputs._fields)))
def _forward_op(group: str | None, *call: Any) -> tuple[Tensor, ...]:
    _refuse_tangents()
    inputs, options = _regroup(call, Inputs, Options)
    outputs = run.forward(plan_for(inputs, options, Needs(), "graph"), inputs, options, _group_named(group))
    return _encode_none(outputs, inputs.labels)


@_forward_op.register_fake
def _forward_shapes(group: str | None, *call: Any) -> tuple[Tensor, ...]:
    _refuse_tangents()
    inputs, options = _regroup(call, Inputs, Options)
    return _encode_none(empty_outputs(inputs, options), inputs.labels)


@torch.library.custom_op(
    "logitless::score_backward", mutates_args=(), schema=_schema(_BACKWARD_CALL, len(Gradients._fields))
)
def _backward_op(group: str | None, *call: Any) -> tuple[Tensor, ...]:
    _refuse_tangents()
    inputs, options, upstream, saved, needs = _regroup(call, Inputs, Options, Upstream, Saved, Needs)
    plan = plan_for(inputs, options, needs, "graph")
    return _encode_none(run.backward(plan, inputs, options, _group_named(group), saved, upstream, needs), inputs.labels)


@_backward_op.register_fake
def _backward_shapes(group: str | None, *call: Any) -> tuple[Tensor, ...]:
    inputs, *_, needs = _regroup(call, Inputs, Options, Upstream, Saved, Needs)
    return _encode_none(
        [x.new_empty(x.shape) if need else None for x, need in zip(inputs, needs, strict=False)], inputs.labels
    )


def _set_up_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.group, (tensors, ctx.options) = inputs[0], _regroup(inputs[1:], Inputs, Options)
    save(ctx, tensors, Outputs._make(_decode_none(output)))


def _call_backward_op(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    (saved, inputs), upstream = saved_by(ctx), grads[: len(Upstream._fields)]
    needs = ctx.needs_input_grad[1 : 1 + len(Needs._fields)]
    found = _decode_none(
        torch.ops.logitless.score_backward(ctx.group, *inputs, *ctx.options, *upstream, *saved, *needs)
    )
    return None, *found, *[None] * (len(inputs) - len(found) + len(ctx.options))


_forward_op.register_autograd(_call_backward_op, setup_context=_set_up_context)
