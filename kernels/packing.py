"""Packs the live tokens, those that need work, into the first rows (slots) of a buffer.

Their count stays on the device, where the kernels read it, so skipping the other tokens needs no host sync.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .constants import SLOT_MULTIPLE, ceil_div, round_up
from .launcher import launch
from .matmul.turns import EXTENT_WORDS, clear_counters
from .numerics import LOG2_E, narrow
from .operands import aligned, empty_operand

_SLOT_MULTIPLE = tl.constexpr(SLOT_MULTIPLE)


class Slots(NamedTuple):
    """Which token lies in which slot, and what the kernels need to know of it."""

    live_count: Tensor  # int32: the number of live tokens, whether their labels are all valid, and a matmul's counters
    token: Tensor  # [slots] int32: the token in each slot, then -1
    slot: Tensor  # [slots] int32: each token's slot, or -1 if it is not live
    label: Tensor  # [slots] int32, counted from this rank's first vocabulary row
    rate: Tensor  # [slots] fp32: log₂(e) / T, which turns a logit into an exponent of 2


class PackedHidden(NamedTuple):
    """The hidden states of a run of slots."""

    packed: Tensor  # left unwritten if `unpacked` can serve
    unpacked: Tensor | None = None  # the same rows of the source, which serve when every token is live
    first_slot: int = 0
    token_count: int = 0  # of the whole source


@triton.jit
def of_token(vector: tl.tensor, token: tl.tensor) -> tl.tensor:
    """0 for the token -1, so that the slots which pad the last tile get no gradient."""
    return tl.load(vector + token, mask=token >= 0, other=0)


@triton.jit(do_not_specialize=["n", "ignore_index", "first_id", "vocab_size"])
def _assign(
    labels: tl.tensor,
    wanted: tl.tensor,
    inv_temperature: tl.tensor,
    slots: Slots,
    n: tl.int32,
    ignore_index: tl.int64,
    first_id: tl.int32,
    vocab_size: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    count = 0
    bad = tl.zeros([BLOCK], tl.int32)
    for start in range(0, n, BLOCK):
        token = start + tl.arange(0, BLOCK)
        label = tl.load(labels + token, mask=token < n, other=0)
        rate = tl.load(inv_temperature + token, mask=token < n) * LOG2_E
        live = (token < n) & (label != ignore_index)
        if wanted is not None:
            live &= tl.load(wanted + token, mask=token < n, other=0)
        slot = count + tl.cumsum(live.to(tl.int32), 0) - 1
        tl.store(slots.token + slot, token, mask=live)
        tl.store(slots.slot + token, tl.where(live, slot, -1), mask=token < n)
        tl.store(slots.label + slot, (label - first_id).to(tl.int32), mask=live)
        tl.store(slots.rate + slot, rate, mask=live)
        count += tl.sum(live.to(tl.int32), 0)
        bad |= (live & ((label < 0) | (label >= vocab_size))).to(tl.int32)
    slot_count = tl.cdiv(n, _SLOT_MULTIPLE) * _SLOT_MULTIPLE
    for start in range(count, slot_count, BLOCK):
        empty = start + tl.arange(0, BLOCK)
        tl.store(slots.token + empty, -1, mask=empty < slot_count)
        tl.store(slots.label + empty, -1, mask=empty < slot_count)
        tl.store(slots.rate + empty, 0.0, mask=empty < slot_count)
    clear_counters(slots.live_count)
    tl.store(slots.live_count, count)
    tl.store(slots.live_count + 1, 1 - tl.max(bad, 0))


def assign_slots(
    labels: Tensor,
    inv_temperature: Tensor,
    ignore_index: int,
    first_id: int,
    vocab_size: int,
    wanted: Tensor | None = None,
) -> Slots:
    """Gives a slot, in order, to each token whose label is not `ignore_index`, and that is `wanted`."""
    n = labels.shape[0]
    slot_count = round_up(n, SLOT_MULTIPLE)
    token, slot, label = labels.new_empty(3, slot_count, dtype=torch.int32).unbind()
    slots = Slots(token.new_empty(EXTENT_WORDS), token, slot, label, inv_temperature.new_empty(slot_count))
    labels, inv_temperature = aligned(labels), aligned(inv_temperature)
    wanted = None if wanted is None else aligned(wanted)
    launch(
        _assign,
        (1,),
        labels,
        wanted,
        inv_temperature,
        slots,
        n,
        ignore_index,
        first_id,
        vocab_size,
        BLOCK=2048,
        num_warps=16,
    )
    return slots


def labels_are_valid(slots: Slots) -> Tensor:
    return slots.live_count[1]


@triton.jit(do_not_specialize=["first_slot", "in_place_count"])
def _gather(
    source: tl.tensor,
    out: tl.tensor,
    slots: Slots,
    factor: tl.tensor,
    first_slot: tl.int32,
    in_place_count: tl.int32,
    width: int,
    source_stride: int,
    out_stride: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    count = tl.load(slots.live_count)
    start = tl.program_id(0) * BLOCK_ROWS
    if (count != in_place_count) & (first_slot + start < tl.cdiv(count, _SLOT_MULTIPLE) * _SLOT_MULTIPLE):
        row = start + tl.arange(0, BLOCK_ROWS)
        live = first_slot + row < count
        token = tl.load(slots.token + first_slot + row, mask=live, other=0).to(tl.int64)
        for column_start in range(0, width, BLOCK_COLUMNS):
            column = column_start + tl.arange(0, BLOCK_COLUMNS)[None, :]
            x = tl.load(
                source + token[:, None] * source_stride + column,
                mask=live[:, None] & (column < width),
                other=0,
            )
            if factor is not None:
                x = narrow(x.to(tl.float32) * tl.load(factor + token, mask=live, other=0)[:, None], x.dtype)
            tl.store(out + row.to(tl.int64)[:, None] * out_stride + column, x, mask=column < width)


def pack(
    hidden: Tensor,
    slots: Slots,
    may_skip: bool,
    first_slot: int = 0,
    buffer: Tensor | None = None,
    factor: Tensor | None = None,
) -> PackedHidden:
    """Copies the hidden states of the slots from `first_slot` on into `buffer`, then zeros to the end of a tile.

    With `may_skip` nothing is copied if every token is live, and the matmul reads `hidden` itself. Pass it only for
    operands that are tensor descriptors: otherwise Triton would compile again for each number of rows in `hidden`.
    `factor` multiplies each token's copy.
    """
    token_count, h = hidden.shape
    if buffer is None:
        buffer = empty_operand(hidden, round_up(token_count, SLOT_MULTIPLE), h)
    block_rows, block_columns = (4, 1024) if h > 256 else (32, 128)
    launch(
        _gather,
        (ceil_div(buffer.shape[0], block_rows),),
        hidden,
        buffer,
        slots,
        factor,
        first_slot,
        token_count if may_skip else -1,
        h,
        hidden.stride(0),
        buffer.stride(0),
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
    )
    unpacked = hidden[first_slot : first_slot + buffer.shape[0]] if may_skip else None
    return PackedHidden(buffer, unpacked, first_slot, token_count)
