"""Packs the live tokens, those that need work, into the first rows (slots) of a buffer.

Their count stays on the device, where the kernels read it, so skipping the other tokens needs no host sync.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .constants import PART_MULTIPLE, SLOT_MULTIPLE, ceil_div, round_up
from .launcher import Launcher
from .matmul.tile_scheduler import EXTENT_WORDS, clear_counters
from .numerics import LOG2_E, narrow
from .operands import Operand, aligned, empty_matrix

_SLOT_MULTIPLE, _PART_MULTIPLE = tl.constexpr(SLOT_MULTIPLE), tl.constexpr(PART_MULTIPLE)


class Slots(NamedTuple):
    """Which token lies in which slot, and what the kernels need to know of it."""

    live_count: Tensor  # int32: the number of live tokens, whether their labels are all valid, and a matmul's counters
    token: Tensor  # [slots] int32: the token in each slot, then -1
    slot: Tensor  # [slots] int32: each token's slot, or -1 if it is not live
    label: Tensor  # [slots] int32, counted from this rank's first vocabulary row
    rate: Tensor  # [slots] fp32: log₂(e) / T, which turns a logit into an exponent of 2


@triton.jit
def of_token(vector: tl.tensor, token: tl.tensor) -> tl.tensor:
    """0 for the token -1, so that the slots which pad the last tile get no gradient."""
    return tl.load(vector + token, mask=token >= 0, other=0)


@triton.jit(do_not_specialize=["n", "ignore_index", "first_id", "vocab_size"])
def _assign_slots(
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
    launch: Launcher,
    labels: Tensor,
    inv_temperature: Tensor,
    wanted: Tensor | None,
    ignore_index: int,
    first_id: int,
    vocab_size: int,
) -> Slots:
    """Gives a slot, in order, to each token whose label is not `ignore_index`, and that is `wanted`."""
    n = labels.shape[0]
    count = round_up(n, SLOT_MULTIPLE)
    integers = labels.new_empty(EXTENT_WORDS + 3 * count, dtype=torch.int32)
    live_count, token, slot, label = integers.split_with_sizes((EXTENT_WORDS, count, count, count))
    slots = Slots(live_count, token, slot, label, inv_temperature.new_empty(count))
    per_token = aligned(labels), None if wanted is None else aligned(wanted), aligned(inv_temperature)
    launch(_assign_slots, (1,), *per_token, slots, n, ignore_index, first_id, vocab_size, BLOCK=4096, num_warps=16)
    return slots


def labels_are_valid(slots: Slots) -> Tensor:
    return slots.live_count[1]


@triton.jit
def source_rows(live_count: tl.tensor, token: tl.tensor, row: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    """The row of the source that goes to each `row` of a copy, or -1 for zeros. Without slots, each row stays."""
    if token is None:  # noqa: SIM108  (Triton would compile both arms of a conditional expression)
        source = tl.where(row < row_count, row, -1)
    else:
        source = tl.load(token + row, mask=row < tl.load(live_count), other=-1)
    return source


@triton.jit(do_not_specialize=["first_slot", "row_count", "in_place_count"])
def _pack(
    source: tl.tensor,
    out: tl.tensor,
    live_count: tl.tensor,
    token: tl.tensor,
    factor: tl.tensor,
    first_slot: tl.int32,
    row_count: tl.int32,
    in_place_count: tl.int32,
    width: int,
    source_stride: int,
    out_stride: int,
    PARTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    start, stop = tl.program_id(0) * BLOCK_ROWS, row_count
    if token is not None:
        count = tl.load(live_count)
        stop = tl.where(count == in_place_count, 0, tl.cdiv(count, _SLOT_MULTIPLE) * _SLOT_MULTIPLE - first_slot)
    if start < stop:
        row = start + tl.arange(0, BLOCK_ROWS)[:, None]
        origin = source_rows(live_count, token, first_slot + row, row_count).to(tl.int64)
        padded = tl.cdiv(width, _PART_MULTIPLE) * _PART_MULTIPLE
        for column_start in range(0, width, BLOCK_COLUMNS):
            column = column_start + tl.arange(0, BLOCK_COLUMNS)[None, :]
            x = tl.load(source + origin * source_stride + column, mask=(origin >= 0) & (column < width), other=0)
            x = x.to(tl.float32)
            if factor is not None:
                x *= of_token(factor, origin)
            for i in tl.static_range(PARTS):
                part = narrow(x, out.dtype.element_ty)
                at = out + row.to(tl.int64) * out_stride + i * padded + column
                tl.store(at, part, mask=(row < stop) & (column < padded))
                x -= part.to(tl.float32)


def pack(
    launch: Launcher,
    x: Tensor,
    parts: int,
    slots: Slots | None = None,
    chunk: slice | None = None,
    factor: Tensor | None = None,
    may_skip: bool = False,
) -> Operand:
    """Copies the rows of a `chunk` of the slots, then zeros to the end of a tile. Without `slots` it copies all rows.

    More than one of `parts` splits x into that many of bf16. `factor` multiplies each row.
    With `may_skip` nothing is copied if every token is live, and the matmul reads x itself. Pass it only where operands
    are tensor descriptors: otherwise Triton would compile again for each number of rows in x.
    """
    row_count, width = x.shape
    first, rows = 0, row_count if slots is None else slots.token.shape[0]
    if chunk is not None:
        first, rows = chunk.start, chunk.stop - chunk.start
    out = empty_matrix(x, rows, parts * round_up(width, PART_MULTIPLE), torch.bfloat16 if parts > 1 else x.dtype)
    block_rows, block_columns = (4, 1024) if width > 256 else (32, 128)
    launch(
        _pack,
        (ceil_div(rows, block_rows),),
        x,
        out,
        None if slots is None else slots.live_count,
        None if slots is None else slots.token,
        factor,
        first,
        row_count,
        row_count if may_skip else -1,
        width,
        x.stride(0),
        out.stride(0),
        PARTS=parts,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
    )
    unpacked = None if not may_skip else x if first == 0 and rows >= row_count else x[first : first + rows]
    return Operand(out, width, parts, first_slot=first, unpacked=unpacked, token_count=row_count)
