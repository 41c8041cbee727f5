"""Fills a slab, [slots, a run of vocabulary rows], with the gradient of the logits."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..constants import SLOT_MULTIPLE, ceil_div
from ..forward.scan import KeptExponents
from ..launcher import launch
from ..matmul.launch import Epilogue, Extent, matmul
from ..matmul.schedule import LOGITS, Tile
from ..matmul.tiles import Tiles
from ..numerics import narrow
from ..packing import PackedHidden, Slots
from ..transform import Transform, softcap_slope, to_logits
from .coefficients import Coefficients, Listing, apply_coefficients, as_columns, load_coefficients, of_token, token_at

_SLOT_MULTIPLE = tl.constexpr(SLOT_MULTIPLE)


class _Arguments(NamedTuple):
    coefficients: Coefficients
    transform: Transform
    listing: Listing


@triton.jit
def _load_tokens(args: _Arguments, tile: Tile) -> Coefficients:
    return load_coefficients(args.coefficients, token_at(args.listing, tile.rows, tile.first_column))


@triton.jit
def _gradient(args: _Arguments, per_token: Coefficients, x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    dx = apply_coefficients(args.coefficients, per_token, exponent)
    if args.transform.softcap is not None:
        dx *= softcap_slope(x, args.transform.softcap)
    return dx


@triton.jit
def _from_product(args: _Arguments, per_token: Coefficients, x: tl.tensor, tile: Tile) -> tl.tensor:
    x = to_logits(x, tile.columns[None, :], tile.columns[None, :] < tile.n, args.transform)
    per_row = as_columns(per_token)
    return _gradient(args, per_row, x, (x - per_row.maximum) * per_row.rate)


def recompute_slab(
    hidden: PackedHidden,
    weight: Tensor,
    extent: Extent,
    coefficients: Coefficients,
    listing: Listing,
    transform: Transform,
    tiles: Tiles,
    slab: Tensor,
) -> None:
    """The forward pass's matmul again, so that every logit has the bits that it had there."""
    args = _Arguments(coefficients, transform, listing)
    matmul(LOGITS, hidden, weight, extent, Epilogue(_load_tokens, _from_product, args), tiles, slab)


@triton.jit
def _from_kept(
    args: _Arguments,
    kept: KeptExponents,
    live_count: tl.tensor,
    slab: tl.tensor,
    stride: int,
    m_stride: int,
    TILE_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    # This works in place, although tokens without gradient drop out and the others move to earlier slots. It is safe
    # because each block owns a strip of columns and walks down it, so it only overwrites what it has read.
    first = tl.program_id(0) * BLOCK_COLUMNS
    columns = first + tl.arange(0, BLOCK_COLUMNS)[None, :]
    count = tl.load(live_count)
    for start in range(0, tl.cdiv(count, _SLOT_MULTIPLE) * _SLOT_MULTIPLE, BLOCK_ROWS):
        slot = start + tl.arange(0, BLOCK_ROWS)[:, None]
        token = tl.load(args.listing.token + slot)
        source = of_token(kept.slots.slot, token)
        inside = (slot < count) & (columns < stride)
        exponent = tl.load(kept.exponents + source.to(tl.int64) * stride + columns, mask=inside, other=0)
        per_token = load_coefficients(args.coefficients, token)
        rate, maximum = per_token.rate, per_token.maximum
        m = tl.load(kept.m + first // TILE_WIDTH * m_stride + source, mask=slot < count, other=0)
        exponent = exponent.to(tl.float32) + (m - maximum) * rate
        dx = _gradient(args, per_token, tl.where(slot < count, maximum + exponent / rate, 0), exponent)
        dx = narrow(dx, slab.dtype.element_ty)
        tl.debug_barrier()
        tl.store(slab + slot.to(tl.int64) * stride + columns, dx, mask=columns < stride)


def convert_kept(
    kept: KeptExponents,
    slots: Slots,
    coefficients: Coefficients,
    listing: Listing,
    transform: Transform,
    tiles: Tiles,
    slab: Tensor,
) -> None:
    """`slab` is `kept.exponents` viewed in the operands' dtype."""
    launch(
        _from_kept,
        (ceil_div(slab.shape[1], 128),),
        _Arguments(coefficients, transform, listing),
        kept,
        slots.live_count,
        slab,
        slab.stride(0),
        kept.m.stride(0),
        TILE_WIDTH=tiles.n,
        BLOCK_ROWS=128,
        BLOCK_COLUMNS=128,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["first_id", "vocab_rows", "token_count", "pins_per_token"])
def _pin(
    ids: tl.tensor,
    values: tl.tensor,
    listing: Listing,
    slab: tl.tensor,
    first_id: tl.int32,
    vocab_rows: tl.int32,
    token_count: tl.int32,
    pins_per_token: tl.int32,
    stride: int,
    BLOCK: tl.constexpr,
) -> None:
    pin = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    token = pin // pins_per_token
    column = tl.load(ids + pin, mask=token < token_count, other=-1) - first_id
    inside = (column >= 0) & (column < vocab_rows)
    row = tl.load(listing.row + column.to(tl.int32) // listing.band_rows * listing.stride + token, inside, other=-1)
    value = narrow(tl.load(values + pin, mask=row >= 0), slab.dtype.element_ty)
    tl.store(slab + row.to(tl.int64) * stride + column, value, mask=row >= 0)


def pin(ids: Tensor, values: Tensor, listing: Listing, first_id: int, slab: Tensor) -> None:
    """Overwrites the slab's entries at the [N, P] `ids` that fall inside it. Its first column is `first_id`."""
    grid = (ceil_div(ids.numel(), 128),)
    launch(_pin, grid, ids, values, listing, slab, first_id, slab.shape[1], *ids.shape, slab.stride(0), BLOCK=128)
