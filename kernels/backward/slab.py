"""Fills a slab, [slots, a run of vocabulary rows], with the gradient of the logits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..constants import ROW_MULTIPLE, ceil_div
from ..forward.scan import Kept
from ..matmul.launch import Epilogue, Packed, matmul
from ..matmul.schedule import LOGITS, Tile
from ..matmul.tiles import Tiles
from ..numerics import LN_2, MIN_EXPONENT, narrow
from ..packing import Rows
from ..transform import Transform, softcap_slope, to_logits

_ROW_MULTIPLE = tl.constexpr(ROW_MULTIPLE)


class Coefficients(NamedTuple):
    """Each is [slots], and 0 from the last live slot to the end of its tile. The gradient is exp(d)·(a + b·d)."""

    rate: Any
    maximum: Any
    a: Any
    b: Any  # None if the entropy has no gradient


class _Arguments(NamedTuple):
    coefficients: Coefficients
    transform: Transform


@triton.jit
def _load_rows(args: _Arguments, rows: tl.tensor) -> tl.tuple:
    c = args.coefficients
    a = tl.load(c.a + rows)
    return tl.load(c.rate + rows), tl.load(c.maximum + rows), a, a if c.b is None else tl.load(c.b + rows) * LN_2


@triton.jit
def _load_tile_rows(args: _Arguments, tile: Tile) -> tl.tuple:
    return _load_rows(args, tile.rows)


@triton.jit
def _gradient(args: _Arguments, a: tl.tensor, b: tl.tensor, x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    if args.coefficients.b is None:
        dx = tl.exp2(exponent) * a
    else:
        exponent = tl.maximum(exponent, MIN_EXPONENT)
        dx = (a + b * exponent) * tl.exp2(exponent)
    if args.transform.softcap is not None:
        dx *= softcap_slope(x, args.transform.softcap)
    return dx


@triton.jit
def _from_product(args: _Arguments, per_row: tl.tuple, x: tl.tensor, tile: Tile) -> tl.tensor:
    rate, maximum, a, b = per_row
    x = to_logits(x, tile.columns[None, :], tile.columns[None, :] < tile.n, args.transform)
    return _gradient(args, a[:, None], b[:, None], x, (x - maximum[:, None]) * rate[:, None])


def recompute_slab(
    hidden: Packed,
    weight: Tensor,
    rows: Rows,
    coefficients: Coefficients,
    transform: Transform,
    tiles: Tiles,
    slab: Tensor,
) -> None:
    """The forward pass's matmul again, so that every logit has the bits that it had there."""
    args = _Arguments(coefficients, transform)
    matmul(LOGITS, hidden, weight, rows, Epilogue(_load_tile_rows, _from_product, args), tiles, slab)


@triton.jit
def _from_kept(
    args: _Arguments,
    kept: Kept,
    sources: tl.tensor,
    live_count: tl.tensor,
    slab: tl.tensor,
    stride: int,
    m_stride: int,
    TILE_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    # In place, and rows without gradient drop out. A row only ever moves up, and one block walks down its strip.
    first = tl.program_id(0) * BLOCK_COLUMNS
    columns = first + tl.arange(0, BLOCK_COLUMNS)[None, :]
    count = tl.load(live_count)
    for start in range(0, tl.cdiv(count, _ROW_MULTIPLE) * _ROW_MULTIPLE, BLOCK_ROWS):
        slot = start + tl.arange(0, BLOCK_ROWS)[:, None]
        source = tl.load(sources + slot)
        inside = (slot < count) & (columns < stride)
        exponent = tl.load(kept.exponents + source.to(tl.int64) * stride + columns, mask=inside, other=0)
        rate, maximum, a, b = _load_rows(args, slot)
        m = tl.load(kept.m + first // TILE_WIDTH * m_stride + source, mask=slot < count, other=0)
        exponent = exponent.to(tl.float32) + (m - maximum) * rate
        dx = _gradient(args, a, b, tl.where(slot < count, maximum + exponent / rate, 0), exponent)
        dx = narrow(dx, slab.dtype.element_ty)
        tl.debug_barrier()
        tl.store(slab + slot.to(tl.int64) * stride + columns, dx, mask=columns < stride)


def convert_kept(
    kept: Kept, rows: Rows, coefficients: Coefficients, transform: Transform, tiles: Tiles, slab: Tensor
) -> None:
    """`slab` is `kept.exponents` viewed in the operands' dtype."""
    sources = kept.rows.slot[rows.token.clamp(0, len(rows.token) - 1)]  # anything, past the live slots
    _from_kept[(ceil_div(slab.shape[1], 128),)](
        _Arguments(coefficients, transform),
        kept,
        sources,
        rows.live_count,
        slab,
        slab.stride(0),
        kept.m.stride(0),
        tiles.n,
        BLOCK_ROWS=128,
        BLOCK_COLUMNS=128,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["first_id", "columns", "width"])
def _pin(
    ids: tl.tensor,
    values: tl.tensor,
    rows: Rows,
    slab: tl.tensor,
    first_id: tl.int32,
    columns: tl.int32,
    width: tl.int32,
    stride: int,
    BLOCK: tl.constexpr,
) -> None:
    pin = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    slot = pin // width
    live = slot < tl.load(rows.live_count)
    at = tl.load(rows.token + slot, mask=live, other=0).to(tl.int64) * width + pin % width
    column = tl.load(ids + at, mask=live, other=-1) - first_id
    inside = (column >= 0) & (column < columns)
    tl.store(
        slab + slot * stride + column,
        narrow(tl.load(values + at, mask=inside), slab.dtype.element_ty),
        mask=inside,
    )


def pin(ids: Tensor, values: Tensor, rows: Rows, first_id: int, slab: Tensor) -> None:
    """Overwrites the slab's entries at the [N, P] `ids` that fall inside it. Its first column is `first_id`."""
    _pin[(ceil_div(ids.numel(), 512),)](
        ids, values, rows, slab, first_id, slab.shape[1], ids.shape[1], slab.stride(0), BLOCK=512
    )
