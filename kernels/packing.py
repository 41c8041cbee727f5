"""Packs the tokens that need work into the first slots of a buffer. Their count stays on the device."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .constants import ROW_MULTIPLE, ceil_div, round_up
from .numerics import LOG2_E

_ROW_MULTIPLE = tl.constexpr(ROW_MULTIPLE)


class Rows(NamedTuple):
    live_count: Tensor  # [2] int32: that count, and whether all their labels are in the vocabulary
    token: Tensor  # [slots] int32: the token in each slot
    slot: Tensor  # [slots] int32: each live token's slot
    label: Tensor  # [slots] int32, counted from this rank's first row
    rate: Tensor  # [slots] fp32: log₂(e) / T


@triton.jit(do_not_specialize=["n", "ignore_index", "first_id", "vocab_size"])
def _select(
    labels: tl.tensor,
    inv_temperature: tl.tensor,
    rows: Rows,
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
        slot = count + tl.cumsum(live.to(tl.int32), 0) - 1
        tl.store(rows.token + slot, token, mask=live)
        tl.store(rows.slot + token, slot, mask=live)
        tl.store(rows.label + slot, (label - first_id).to(tl.int32), mask=live)
        tl.store(rows.rate + slot, rate, mask=live)
        count += tl.sum(live.to(tl.int32), 0)
        bad |= (live & ((label < 0) | (label >= vocab_size))).to(tl.int32)
    padding = count + tl.arange(0, _ROW_MULTIPLE)
    in_last_tile = padding < tl.cdiv(count, _ROW_MULTIPLE) * _ROW_MULTIPLE
    tl.store(rows.label + padding, -1, mask=in_last_tile)
    tl.store(rows.rate + padding, 0.0, mask=in_last_tile)
    tl.store(rows.live_count, count)
    tl.store(rows.live_count + 1, 1 - tl.max(bad, 0))


def select_rows(labels: Tensor, inv_temperature: Tensor, ignore_index: int, first_id: int, vocab_size: int) -> Rows:
    """The tokens whose label is not `ignore_index`, in order."""
    n = labels.shape[0]
    slots = round_up(n, ROW_MULTIPLE)
    token, slot, label = labels.new_empty(3, slots, dtype=torch.int32).unbind()
    rows = Rows(token.new_empty(2), token, slot, label, inv_temperature.new_empty(slots))
    labels, inv_temperature = aligned(labels), aligned(inv_temperature)
    _select[(1,)](labels, inv_temperature, rows, n, ignore_index, first_id, vocab_size, BLOCK=4096, num_warps=8)
    return rows


def aligned(x: Tensor) -> Tensor:
    """Contiguous from a 16-byte boundary; Triton would compile a kernel again for any other address."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


@triton.jit(do_not_specialize=["first", "in_place_count"])
def _gather(
    source: tl.tensor,
    out: tl.tensor,
    rows: Rows,
    first: tl.int32,
    in_place_count: tl.int32,
    width: int,
    source_stride: int,
    out_stride: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    count = tl.load(rows.live_count)
    start = tl.program_id(0) * BLOCK_ROWS
    if (count != in_place_count) & (first + start < tl.cdiv(count, _ROW_MULTIPLE) * _ROW_MULTIPLE):
        row = start + tl.arange(0, BLOCK_ROWS)
        live = first + row < count
        token = tl.load(rows.token + first + row, mask=live, other=0).to(tl.int64)
        for column_start in range(0, width, BLOCK_COLUMNS):
            column = column_start + tl.arange(0, BLOCK_COLUMNS)[None, :]
            x = tl.load(
                source + token[:, None] * source_stride + column,
                mask=live[:, None] & (column < width),
                other=0,
            )
            tl.store(out + row.to(tl.int64)[:, None] * out_stride + column, x, mask=column < width)


def gather_rows(source: Tensor, rows: Rows, out: Tensor, first: int = 0, unless_all: bool = False) -> Tensor:
    """Copies the rows of the slots from `first` on into `out`, with zeros after them to the end of a tile.

    With `unless_all` it does nothing if every token is live, for a reader that then takes `source` itself.
    """
    in_place_count = source.shape[0] if unless_all else -1
    block_rows, block_columns = (4, 1024) if source.shape[1] > 256 else (32, 128)
    _gather[(ceil_div(out.shape[0], block_rows),)](
        source,
        out,
        rows,
        first,
        in_place_count,
        source.shape[1],
        source.stride(0),
        out.stride(0),
        block_rows,
        block_columns,
    )
    return out
