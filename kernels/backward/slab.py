"""Fills a slab, [slots, a run of vocabulary rows], with the gradient of the logits, by computing them again."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..constants import ceil_div
from ..launcher import launch
from ..matmul.launch import Epilogue, Extent, Hidden, matmul
from ..matmul.schedule import LOGITS, Tile
from ..matmul.tiles import Tiles
from ..numerics import narrow
from ..transform import Transform, softcap_slope, to_logits
from .coefficients import Coefficients, Listing, apply_coefficients, as_columns, load_coefficients, token_at


class _Arguments(NamedTuple):
    coefficients: Coefficients
    transform: Transform
    listing: Listing


@triton.jit
def _load_tokens(args: _Arguments, tile: Tile) -> Coefficients:
    return load_coefficients(args.coefficients, token_at(args.listing, tile.rows, tile.first_column))


@triton.jit
def _from_product(args: _Arguments, per_token: Coefficients, x: tl.tensor, tile: Tile) -> tl.tensor:
    x = to_logits(x, tile.columns[None, :], tile.columns[None, :] < tile.n, args.transform)
    per_row = as_columns(per_token)
    dx = apply_coefficients(args.coefficients, per_row, (x - per_row.maximum) * per_row.rate)
    if args.transform.softcap is not None:
        dx *= softcap_slope(x, args.transform.softcap)
    return dx


def recompute_slab(
    hidden: Hidden,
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
