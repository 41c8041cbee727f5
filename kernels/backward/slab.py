"""Fills a slab, [slots, a run of vocabulary rows], with the gradient of the logits, by computing them again."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..constants import ceil_div
from ..launcher import Launcher
from ..matmul.launch import Epilogue
from ..matmul.stores import store_tile
from ..matmul.tiling import Tile
from ..numerics import narrow
from ..statistics import Coefficients
from ..transform import Transform, softcap_slope, to_logits
from .coefficients import Listing, Loaded, apply_coefficients, as_columns, in_base_two, load_unscaled, token_at


class _Arguments(NamedTuple):
    coefficients: Coefficients
    transform: Transform
    listing: Listing
    slab: Tensor | None
    stride: int | None


@triton.jit
def _load_tokens(args: _Arguments, tile: Tile) -> Loaded:
    return load_unscaled(args.coefficients, token_at(args.listing, tile.rows, tile.first_column))


@triton.jit
def _logit_grad(args: _Arguments, per_token: Loaded, x: tl.tensor, tile: Tile) -> tl.tensor:
    x = to_logits(x, tile.columns[None, :], tile.columns[None, :] < tile.n, args.transform)
    per_row = as_columns(in_base_two(per_token))
    dx = apply_coefficients(args.coefficients, per_row, (x - per_row.maximum) * per_row.rate)
    if args.transform.softcap is not None:
        dx *= softcap_slope(x, args.transform.softcap)
    if args.slab is not None:
        store_tile(args.slab, args.stride, tile, dx)
    return dx


def slab_epilogue(coefficients: Coefficients, transform: Transform, listing: Listing, slab: Tensor | None) -> Epilogue:
    """For the forward pass's matmul, so that every logit has the bits that it had there.

    It stores its tiles in `slab` if that is given, and otherwise leaves that to the matmul.
    """
    args = _Arguments(coefficients, transform, listing, slab, None if slab is None else slab.stride(0))
    return Epilogue(_load_tokens, _logit_grad, args)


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


def pin(launch: Launcher, ids: Tensor, values: Tensor, listing: Listing, first_id: int, slab: Tensor) -> None:
    """Overwrites the slab's entries at those of the tokens' `ids` that it has. Its first column is `first_id`."""
    n, count = ids.shape[0], ids.numel()
    sizes = first_id, slab.shape[1], n, count // n, slab.stride(0)
    launch(_pin, (ceil_div(count, 128),), ids, values, listing, slab, *sizes, BLOCK=128)
