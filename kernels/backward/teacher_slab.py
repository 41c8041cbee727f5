"""Fills a slab when the call has a teacher: from a matmul of both heads, or from their logits stored in fp32."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..constants import SLOT_MULTIPLE, ceil_div
from ..divergence import compare, kind_of
from ..launcher import launch
from ..matmul.launch import Epilogue, Extent, Hidden, matmul
from ..matmul.schedule import LOGITS, Tile
from ..matmul.stores import store_tile
from ..matmul.tiles import INTERPRETED, Tiles
from ..numerics import narrow
from ..transform import Transform, softcap_slope, to_logits
from .coefficients import (
    Coefficients,
    DivergenceCoefficients,
    Listing,
    apply_coefficients,
    divergence_part,
    load_coefficients,
    load_divergence,
    token_at,
)

_SLOT_MULTIPLE = tl.constexpr(SLOT_MULTIPLE)


class Formula(NamedTuple):
    """What turns the two heads' logits into the slab, but for the slope of the student's softcap."""

    coefficients: Coefficients
    divergence: DivergenceCoefficients | None  # None if it has no gradient
    listing: Listing


@triton.jit
def _load_tokens(formula: Formula, token: tl.tensor) -> tl.tuple:
    per_token = load_coefficients(formula.coefficients, token)
    # A Triton function cannot return None.
    return per_token, token if formula.divergence is None else load_divergence(formula.divergence, per_token, token)


@triton.jit
def _gradient(
    formula: Formula, softcap: tl.tensor, loaded: tl.tuple, x: tl.tensor, y: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    per_token, divergence = loaded
    dx = apply_coefficients(formula.coefficients, per_token, (x - per_token.maximum) * per_token.rate)
    if formula.divergence is not None:
        pair = compare(x, y, per_token.rate, divergence.normalizers)
        dx += divergence_part(formula.divergence, divergence, pair, KIND)
    if softcap is not None:
        dx *= softcap_slope(x, softcap)
    return dx


class _Arguments(NamedTuple):
    student: Transform
    teacher: Transform
    formula: Formula
    KIND: Any  # beside the formula, since Triton can forget a constant in a nested tuple


@triton.jit
def _nothing(args: tl.tuple, tile: Tile) -> tl.tensor:
    return tile.first_column  # unused, but a Triton function cannot return None


@triton.jit
def _logits(transform: Transform, _: tl.tensor, x: tl.tensor, tile: Tile) -> tl.tensor:
    return to_logits(x, tile.columns[None, :], tile.columns[None, :] < tile.n, transform)


@triton.jit
def _start_tile(args: _Arguments, first: Tile) -> tl.tuple:
    return _load_tokens(args.formula, token_at(args.formula.listing, first.rows, first.first_column)[:, None])


@triton.jit
def _from_products(args: _Arguments, loaded: tl.tuple, x: tl.tensor, y: tl.tensor, piece: Tile) -> tl.tuple:
    return _gradient(args.formula, args.student.softcap, loaded, x, y, args.KIND), loaded


def recompute_pair(
    hiddens: list[Hidden],
    weights: list[Tensor],
    transforms: list[Transform],
    extent: Extent,
    formula: Formula,
    beta: float,
    tiles: Tiles,
    slab: Tensor,
) -> None:
    """Each list is the student's, then the teacher's. The two heads have one dtype."""
    args = _Arguments(transforms[0], transforms[1], formula, kind_of(beta))
    epilogue = Epilogue(_nothing, _logits, args, _start_tile, _from_products)
    matmul(LOGITS, hiddens[0], weights[0], extent, epilogue, tiles, slab, teacher=(hiddens[1], weights[1]))


class _Store(NamedTuple):
    transform: Transform
    out: Any
    stride: Any


@triton.jit
def _store_logits(store: _Store, nothing: tl.tensor, x: tl.tensor, tile: Tile) -> tl.tensor:
    x = _logits(store.transform, nothing, x, tile)
    store_tile(store.out, store.stride, tile, x)
    return x


def store_logits(
    hidden: Hidden, weight: Tensor, extent: Extent, transform: Transform, tiles: Tiles, out: Tensor
) -> None:
    """Writes whole tiles, so the rows of `out` need room to the end of a tile, or of a band."""
    epilogue = Epilogue(_nothing, _store_logits, _Store(transform, out, out.stride(0)))
    matmul(LOGITS, hidden, weight, extent, epilogue, tiles)


class StoredLogits(NamedTuple):
    """Both heads' logits, as fp32 matrices with one stride, a multiple of the tiles' width."""

    student: Any  # its rows are those of the slab
    teacher: Any
    teacher_row: Any = None  # each token's; None if they are those of the slab too


@triton.jit(do_not_specialize=["vocab_rows"])
def _from_stored(
    logits: StoredLogits,
    formula: Formula,
    softcap: tl.tensor,
    slab: tl.tensor,
    vocab_rows: tl.int32,
    logits_stride: int,
    slab_stride: int,
    KIND: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    first_row, first_column = tl.program_id(0) * BLOCK_ROWS, tl.program_id(1) * formula.listing.band_rows
    # The matmuls read whole tiles of rows, so the last live token's tile is filled up with zeros.
    if token_at(formula.listing, first_row // _SLOT_MULTIPLE * _SLOT_MULTIPLE, first_column) >= 0:
        rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        token = token_at(formula.listing, rows, first_column)
        loaded = _load_tokens(formula, token)
        teacher_rows = rows if logits.teacher_row is None else tl.load(logits.teacher_row + token, token >= 0, other=0)
        # Rounding up shows Triton that the masks do not cut a wide load in two.
        stop = tl.cdiv(tl.minimum(first_column + formula.listing.band_rows, vocab_rows), 16) * 16
        for start in range(first_column, stop, BLOCK_COLUMNS):
            columns = start + tl.arange(0, BLOCK_COLUMNS)[None, :]
            live = (token >= 0) & (columns < stop)
            x = tl.load(logits.student + rows.to(tl.int64) * logits_stride + columns, mask=live, other=0)
            y = tl.load(logits.teacher + teacher_rows.to(tl.int64) * logits_stride + columns, mask=live, other=0)
            dx = narrow(_gradient(formula, softcap, loaded, x, y, KIND), slab.dtype.element_ty)
            tl.debug_barrier()
            tl.store(slab + rows.to(tl.int64) * slab_stride + columns, dx, mask=columns < stop)


def slab_from_logits(logits: StoredLogits, formula: Formula, beta: float, softcap: Any, slab: Tensor) -> None:
    """Without bands, `slab` may lie over the student's logits: a block walks along its rows, and reads ahead."""
    block_rows = 128 if INTERPRETED else 1  # the interpreter pays by the block
    launch(
        _from_stored,
        (slab.shape[0] // block_rows, ceil_div(slab.shape[1], formula.listing.band_rows)),
        logits,
        formula,
        softcap,
        slab,
        slab.shape[1],
        logits.student.stride(0),
        slab.stride(0),
        KIND=kind_of(beta),
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=256 if INTERPRETED else 2048,
        num_warps=8,
    )
