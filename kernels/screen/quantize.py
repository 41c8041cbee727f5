"""Rounds hidden states and vocabulary rows to int8, each row with a scale of its own.

Both are first rotated by the same Hadamard matrix, 64 columns at a time. That leaves their products as they are, and
spreads the outliers that would otherwise set a row's scale. The weight also loses a mean row, whose logit the matmul
adds back exactly.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import COLUMN_MULTIPLE, ceil_div, round_up
from ..launcher import Launcher
from ..numerics import INTERPRETED, ROUNDER, dot, narrow
from ..operands import Operand
from ..packing import Slots, source_rows

_WIDTH = tl.constexpr(64)
_SIGNS = tl.constexpr(0x5A3C96E1)  # arbitrary. Without random signs, a constant block would become one outlier.


class Quantized(NamedTuple):
    operand: Operand
    norm: Tensor  # each row's squared length


@triton.jit
def _hadamard(DTYPE: tl.constexpr) -> tl.tensor:
    i, j = tl.arange(0, _WIDTH)[:, None], tl.arange(0, _WIDTH)[None, :]
    bits = i & j
    bits ^= bits >> 3
    parity = bits ^ (bits >> 1) ^ (bits >> 2) ^ ((i * 0 + _SIGNS) >> (i * 11 % 31))
    return narrow(tl.where((parity & 1) == 0, 0.125, -0.125), DTYPE)


@triton.jit
def _by_row(x: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """From one value for each block of a row, to [rows, blocks]."""
    return tl.reshape(x, [ROWS, x.shape[0] // ROWS])


@triton.jit
def _row_sum(x: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.sum(_by_row(tl.sum(x, 1), ROWS), 1)


@triton.jit(do_not_specialize=["first_slot", "row_count", "out_rows"])
def _quantize(
    source: tl.tensor,
    mean: tl.tensor,
    live_count: tl.tensor,
    token: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    norm: tl.tensor,
    shift: tl.tensor,
    first_slot: tl.int32,
    row_count: tl.int32,
    out_rows: tl.int32,
    h: int,
    source_stride: int,
    out_stride: int,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`shift` is None for the weight. Each step takes ROWS rows, as a matrix of ROWS × BLOCKS blocks."""
    block = tl.arange(0, ROWS * BLOCKS)[:, None]
    column = block % BLOCKS * _WIDTH + tl.arange(0, _WIDTH)[None, :]
    rotation, zeros = _hadamard(source.dtype.element_ty), tl.zeros([ROWS * BLOCKS, _WIDTH], tl.float32)
    center = dot(tl.load(mean + column, mask=column < h, other=0), rotation, zeros)
    for first in tl.range(tl.program_id(0) * ROWS, out_rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        row, rows = first + block // BLOCKS, first + tl.arange(0, ROWS)
        origin = source_rows(live_count, token, first_slot + row, row_count).to(tl.int64)
        x = dot(tl.load(source + origin * source_stride + column, (origin >= 0) & (column < h), 0), rotation, zeros)
        if shift is None:
            x -= center
        # The sum carries a NaN or an inf into the scale. The maximum would drop a NaN.
        length = _row_sum(x * x, ROWS)
        step = tl.max(_by_row(tl.max(tl.abs(x), 1), ROWS), 1) * (1 / 127) + length * 0
        inverse = tl.where(step > 1e-30, 1 / step, 0)
        rounded = x * tl.reshape(tl.broadcast_to(inverse[:, None], [ROWS, BLOCKS]), [ROWS * BLOCKS])[:, None] + ROUNDER
        integers = rounded.to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(out + row.to(tl.int64) * out_stride + column, integers, mask=column < out_stride)
        if shift is not None:
            # This scale leaves no error along h itself. The probable rows lie that way, and would all share it.
            overlap = _row_sum(x * (rounded - ROUNDER), ROWS)
            step = tl.where(overlap > 0, length / overlap, step)
            tl.store(shift + rows, _row_sum(x * center, ROWS))
        tl.store(scale + rows, step)
        tl.store(norm + rows, length)


def mean_row(weight: Tensor) -> Tensor:
    """Of a sample. Any vector would give the right logits; one near the mean leaves the least to round."""
    return weight[:: ceil_div(weight.shape[0], 256)].mean(0)


def quantize(
    launch: Launcher, x: Tensor, mean: Tensor, is_weight: bool, slots: Slots | None = None, chunk: slice | None = None
) -> Quantized:
    """The rows of a `chunk` of the slots, as `pack` takes them. Without `slots`, all rows."""
    row_count, h = x.shape
    first, rows = (
        (0, round_up(row_count, COLUMN_MULTIPLE)) if chunk is None else (chunk.start, chunk.stop - chunk.start)
    )
    columns = round_up(h, 64)
    out = x.new_empty((rows, columns), dtype=torch.int8)
    scale, norm, shift = x.new_empty((3, rows), dtype=torch.float32).unbind()
    blocks = triton.next_power_of_2(columns // 64)
    step_rows = 128 if INTERPRETED else max(1, 64 // blocks)  # the interpreter pays for each step
    warps = min(16, max(4, blocks // 16))
    launch(
        _quantize,
        (min(rows // step_rows, launch.sms * max(1, 16 // warps)),),
        x,
        mean,
        None if slots is None else slots.live_count,
        None if slots is None else slots.token,
        out,
        scale,
        norm,
        None if is_weight else shift,
        first,
        row_count,
        rows,
        h,
        x.stride(0),
        columns,
        ROWS=step_rows,
        BLOCKS=blocks,
        STAGES=3,
        num_warps=warps,
    )
    matrix = out[:row_count] if is_weight else out
    return Quantized(Operand(matrix, columns, 1, scale, None if is_weight else shift, first_slot=first), norm)
