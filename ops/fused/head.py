"""An output layer in the form that the kernels take, and the operands of its matmuls."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.backward.coefficients import Listing
from ...kernels.launcher import Launcher
from ...kernels.matmul.launch import Epilogue, matmul
from ...kernels.matmul.segments import Segment
from ...kernels.matmul.tiling import LOGITS
from ...kernels.operands import Operand, aligned, with_aligned_rows
from ...kernels.packing import Slots, assign_slots, pack
from ...kernels.screen.redo import list_redone
from ...kernels.transform import Transform
from ..plan import Plan, compensation_of, precision_of
from ..types import Inputs, Options

_BF16_PARTS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}  # that hold all the bits of each dtype


class Head(NamedTuple):
    """The logits are the transform of Σ hiddens[i] @ weights[i].T. A second term is that of `low_rank`."""

    hiddens: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    transform: Transform
    precision: int

    def rows(self, rows: slice) -> "Head":
        """For a run of the vocabulary."""
        if rows.stop - rows.start == self.weights[0].shape[0]:
            return self
        bias = self.transform.bias
        transform = self.transform if bias is None else self.transform._replace(bias=bias[rows])
        return Head(self.hiddens, tuple([x[rows] for x in self.weights]), transform, self.precision)


def as_factor(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Aligned, and cast if the head multiplies in 16 bits. In fp32 each factor is split from its own dtype."""
    return with_aligned_rows(x, x.dtype if dtype == torch.float32 else dtype)


def head_of(plan: Plan, inputs: Inputs, options: Options) -> Head:
    dtype, rows, precision = options.dtype, options.real_rows, precision_of(options.dtype, options)
    hiddens = tuple([as_factor(x, dtype) for x in (inputs.hidden, inputs.u) if x is not None])
    real = [x if x.shape[0] == rows else x[:rows] for x in (inputs.weight, inputs.b) if x is not None]
    transform = Transform(
        compensation_of(plan.card, hiddens[0].shape[1], precision),
        None if inputs.bias is None else aligned(inputs.bias.float()),
        None if options.logit_dtype is None else hiddens[0].new_empty(1, dtype=options.logit_dtype),
        None if options.logit_scale == 1 else options.logit_scale,
        options.softcap,
    )
    return Head(hiddens, tuple([as_factor(x, dtype) for x in real]), transform, precision)


def slots_for(launch: Launcher, inputs: Inputs, options: Options, live: Tensor | None = None) -> Slots:
    """For the scored tokens, or those of them that are `live`."""
    sizes = options.ignore_index, options.first_id, options.vocab_size
    return assign_slots(launch, inputs.labels, inputs.inv_temperature, live, *sizes)


def listing_of(slots: Slots) -> Listing:
    """One band, as wide as any vocabulary."""
    return Listing(slots.token, slots.slot, band_rows=2**30, stride=0)


def parts_of(x: Tensor, precision: int) -> int:
    return min(_BF16_PARTS[x.dtype], precision)


def split(launch: Launcher, x: Tensor, precision: int) -> Operand:
    """The matrix itself, or its bf16 parts."""
    parts = parts_of(x, precision)
    return Operand(x, x.shape[1]) if parts == 1 else pack(launch, x, parts)


def token_rows(
    launch: Launcher,
    x: Tensor,
    precision: int,
    slots: Slots | None,
    chunk: slice | None = None,
    factor: Tensor | None = None,
    may_skip: bool = False,
) -> Operand:
    """A matrix with a row for each token: packed into its `slots`, or without them, ready to be gathered."""
    parts = parts_of(x, precision)
    as_it_is = parts == 1 and factor is None
    if slots is None and as_it_is and x.shape[1] % 16 == 0:
        return Operand(x, x.shape[1])
    return pack(
        launch, x, parts, slots, chunk, factor, may_skip and as_it_is and slots is not None and launch.tiles.tma
    )


def hidden_operands(
    launch: Launcher, head: Head, slots: Slots | None, chunk: slice | None = None, may_skip: bool = True
) -> list[Operand]:
    """The matmul can read only its first segment in place."""
    return [
        token_rows(launch, x, head.precision, slots, chunk, may_skip=may_skip and i == 0)
        for i, x in enumerate(head.hiddens)
    ]


def weight_operands(launch: Launcher, head: Head) -> list[Operand]:
    return [split(launch, x, head.precision) for x in head.weights]


def segments(
    hiddens: Sequence[Operand], weights: Sequence[Operand], precision: int, token: Tensor | None = None
) -> list[Segment]:
    """With `token`, the matmul gathers the hidden states by those lists."""
    return [
        Segment(x if token is None else x._replace(token=token), w, precision)
        for x, w in zip(hiddens, weights, strict=True)
    ]


def redo_exactly(
    launch: Launcher,
    hiddens: Sequence[Operand],
    part: Head,
    rows: slice,
    redone: Tensor,
    listing: Listing,
    slot_count: int,
    epilogue: Epilogue,
) -> None:
    """After a matmul in int8: runs `epilogue` again on the exact logits of the tiles that are `redone`.

    `part` has the vocabulary `rows`, and `hiddens` are ready to be gathered. The epilogue sees the rows of `listing`.
    """
    lists = list_redone(launch, redone, listing, slot_count, rows)
    exact = segments(hiddens, weight_operands(launch, part), part.precision, lists.token)
    matmul(launch, LOGITS, exact, lists.work_list, epilogue, row_map=lists.row)


def with_cast_weights(inputs: Inputs, options: Options) -> Inputs:
    """For a call of several chunks, each of which would otherwise cast or align the weights again."""
    dtypes = {"weight": options.dtype, "b": options.dtype, "teacher_weight": options.teacher_dtype}
    weights = {name: x for name in dtypes if (x := getattr(inputs, name)) is not None}
    return inputs._replace(**{name: as_factor(x, dtypes[name]) for name, x in weights.items()})
