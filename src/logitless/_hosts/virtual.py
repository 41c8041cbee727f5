"""A description of logits that do not exist: which values they have, and where in memory each would lie.

Views follow from a tensor on the meta device, which has the real logits' shape, strides and aliasing. Its memory is
a run of rows, one for each token, so the strides tell which dimension is the vocabulary and which tokens are left.
"""

import enum
import math
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .head import HeadInputs
from .transform import Transform

if TYPE_CHECKING:
    from .scoring import Passes


class Form(enum.Enum):
    """A function of the logits z, with p their softmax."""

    LOGITS = "z"
    LOG_PROBS = "log p"
    PROBS = "p"
    PROBS_TIMES_LOGITS = "p·z"
    PROBS_TIMES_LOG_PROBS = "p·log p"


class Layout(enum.Enum):
    """What a rank holds of the vocabulary, and in which kind of tensor."""

    WHOLE = enum.auto()
    SHARD = enum.auto()
    DTENSOR_WHOLE = enum.auto()
    DTENSOR_SHARD = enum.auto()


@dataclass(frozen=True, eq=False)
class Values:
    """sign · form(z), where z = scale · transform(the head's output)."""

    head: HeadInputs
    transform: Transform = Transform()
    scale: Tensor | None = None  # one factor for each of the head's tokens, flat
    form: Form = Form.LOGITS
    sign: int = 1

    def has_logits_of(self, other: "Values") -> bool:
        return self.head is other.head and self.transform == other.transform and self.scale is other.scale


@dataclass(frozen=True, eq=False)
class Tokens:
    """Some of the head's `total` tokens, each at most once, arranged in `shape`."""

    shape: tuple[int, ...]
    total: int
    index: Tensor | None = None  # their places among the head's, flat; None for all of them in order

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def are_most(self) -> bool:
        return 2 * self.count >= self.total

    def spread(self, x: Tensor, fill: float = 0) -> Tensor:
        """From [*shape, ...] to [total, ...]."""
        flat = x if len(self.shape) == 1 else x.reshape(self.count, *x.shape[len(self.shape) :])
        if self.index is None:
            return flat
        return flat.new_full((self.total, *flat.shape[1:]), fill).index_put_((self.index,), flat)

    def pick(self, x: Tensor) -> Tensor:
        """From [total, ...] to [*shape, ...]."""
        x = x if self.index is None else x.index_select(0, self.index)
        return x if len(self.shape) == 1 else x.reshape(self.shape + x.shape[1:])


@dataclass(eq=False)
class Memory:
    """What views of one tensor share, so that a change in place to one of them shows in all."""

    values: Values
    rows: Tokens  # the token in each row
    pitch: int  # the length of a row
    requires_grad: bool


@dataclass(frozen=True, eq=False)
class Virtual:
    passes: "Passes"
    memory: Memory
    meta: Tensor
    axis: int  # the vocabulary's dimension
    device: torch.device
    requires_grad: bool
    layout: Layout = Layout.WHOLE
    arrangement: tuple[Any, ...] = ()  # equal for logits that have the same token at each position
    # The choices that narrowed the head's tokens to these. Logits whose choices begin with another's are part of those.
    selection: tuple[Any, ...] = ()
    detached: bool = False  # whether the caller has called `detach`

    @staticmethod
    def of_head(passes: "Passes", head: HeadInputs, dtype: torch.dtype) -> "Virtual":
        *token_shape, width = head.logits_shape
        total = math.prod(token_shape)
        requires_grad = any(x.requires_grad for x in head.tensors.values())
        memory = Memory(Values(head), Tokens((total,), total), width, requires_grad)
        is_shard = head.group is not None and not head.gathered
        layout = Layout.DTENSOR_SHARD if head.mesh is not None else Layout.SHARD if is_shard else Layout.WHOLE
        meta = torch.empty(head.logits_shape, dtype=dtype, device="meta")
        return Virtual(
            passes, memory, meta, len(token_shape), head.hidden.device, requires_grad, layout, (memory.rows,)
        )

    @property
    def values(self) -> Values:
        return self.memory.values

    @property
    def width(self) -> int:
        return self.meta.shape[self.axis]

    @property
    def token_shape(self) -> tuple[int, ...]:
        return self._without_vocabulary(self.meta.shape)

    @property
    def cut_width(self) -> int | None:
        """The width, if a slice has cut the vocabulary."""
        is_whole = self.layout is Layout.SHARD or self.width == self.values.head.logits_shape[-1]
        return None if is_whole else self.width

    @property
    def is_differentiated(self) -> bool:
        """Whether an operation on these logits would now be recorded by autograd."""
        return self.requires_grad and torch.is_grad_enabled()

    def is_vocabulary(self, dim: Any) -> bool:
        return type(dim) is int and dim in (self.axis, self.axis - self.meta.ndim)

    def tokens(self) -> Tokens:
        rows, shape = self.memory.rows, self.token_shape
        if math.prod(shape) == rows.count and self._row_strides() == _dense_strides(shape):
            return Tokens(shape, rows.total, rows.index)
        return Tokens(shape, rows.total, self.token_index().reshape(-1))

    def token_index(self) -> Tensor:
        """The head's token at each position, with strides like those of the logits."""
        rows = self.memory.rows
        device = self.values.head.hidden.device
        flat = torch.arange(rows.total, device=device) if rows.index is None else rows.index.contiguous()
        return flat.as_strided(self.token_shape, self._row_strides(), flat.storage_offset() + self._first_row())

    def empty(self) -> Tensor:
        """A tensor without entries, on which an operation shows the dtype and device of its result for nothing."""
        return torch.empty(0, 1, dtype=self.meta.dtype, device=self.device)

    def view(self, meta: Tensor) -> "Virtual | None":
        """The view that `meta` is, or None unless it is whole rows, or the same first entries of each."""
        axis = _vocabulary_axis(meta, self.memory.pitch)
        if axis is None:
            return None
        view = replace(self, meta=meta, axis=axis, requires_grad=self.is_differentiated)
        if view.width != self.width and (self.values.form is not Form.LOGITS or self.layout is not Layout.WHOLE):
            return None
        arrangement = self.memory.rows, view.token_shape, view._row_strides(), view._first_row()
        is_narrower = math.prod(view.token_shape) < math.prod(self.token_shape)
        return replace(view, arrangement=arrangement, selection=self.selection + (arrangement,) * is_narrower)

    def copy(self, meta: Tensor | None = None, **changes: Any) -> "Virtual | None":
        """The same tokens in new memory, laid out like `meta`, with `changes` to their values."""
        meta = self.meta.to(self.meta.dtype, copy=True) if meta is None else meta
        if _vocabulary_axis(meta, self.width) != self.axis:
            return None
        rows, count = self.memory.rows, math.prod(self.token_shape)
        memory = Memory(replace(self.values, **changes), rows, self.width, self.is_differentiated)
        copy = replace(self, memory=memory, meta=meta, requires_grad=memory.requires_grad)
        if count != rows.count or copy._row_strides() != self._row_strides():
            old = self.token_index()
            index = old.new_empty(count)
            index.as_strided(old.shape, copy._row_strides()).copy_(old)
            memory.rows = replace(rows, shape=(count,), index=index)
        return copy

    def take(self, index: Tensor, may_repeat: bool) -> "Virtual":
        """New memory that holds the head's tokens `index`, with the vocabulary last."""
        values, count = self.values, index.numel()
        rows = Tokens((count,), self.memory.rows.total, index.reshape(-1))
        if may_repeat:  # each copy of a token becomes a token of its own, of a new head
            scale = None if values.scale is None else values.scale[rows.index]
            values = replace(values, head=values.head.with_tokens(itemgetter(rows.index)), scale=scale)
            rows = Tokens((count,), count)
        memory = Memory(values, rows, self.width, self.is_differentiated)
        meta = torch.empty((*index.shape, self.width), dtype=self.meta.dtype, device="meta")
        selection = () if may_repeat else (*self.selection, rows)
        changes: Any = {"requires_grad": memory.requires_grad, "selection": selection}
        return replace(self, memory=memory, meta=meta, axis=index.ndim, arrangement=(rows,), **changes)

    def _row_strides(self) -> tuple[int, ...]:
        strides = zip(self.meta.shape, self.meta.stride(), strict=True)
        return self._without_vocabulary([0 if size == 1 else stride // self.memory.pitch for size, stride in strides])

    def _first_row(self) -> int:
        return int(self.meta.storage_offset()) // self.memory.pitch

    def _without_vocabulary(self, sizes: Any) -> tuple[int, ...]:
        return (*sizes[: self.axis], *sizes[self.axis + 1 :])


def _vocabulary_axis(meta: Tensor, pitch: int) -> int | None:
    """The one dimension that moves within a row, if it does so from the row's start in steps of one."""
    strides = meta.stride()
    within = [dim for dim, size in enumerate(meta.shape) if size > 1 and strides[dim] % pitch]
    if len(within) != 1 or meta.storage_offset() % pitch:
        return None
    return within[0] if strides[within[0]] == 1 and meta.shape[within[0]] <= pitch else None


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(0 if size == 1 else math.prod(shape[dim + 1 :]) for dim, size in enumerate(shape))
