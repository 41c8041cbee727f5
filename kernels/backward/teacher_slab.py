"""Fills a slab when the call has a teacher.

Two tiles of logits do not fit in registers together. So each head's matmul stores its logits for the slab in fp32, and
an elementwise kernel combines them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..constants import SLOT_MULTIPLE, ceil_div
from ..divergence import Mixture, compare, gradient_term, kind_of
from ..launcher import launch
from ..matmul.launch import Epilogue, Extent, matmul
from ..matmul.schedule import LOGITS, Tile
from ..matmul.tiles import INTERPRETED, Tiles
from ..numerics import narrow
from ..packing import PackedHidden
from ..statistics import Normalizers
from ..transform import Transform, softcap_slope, to_logits
from .coefficients import Coefficients, Listing, apply_coefficients, load_coefficients, of_token, token_at

_SLOT_MULTIPLE = tl.constexpr(SLOT_MULTIPLE)


class DivergenceCoefficients(NamedTuple):
    """Vectors over the tokens. `Coefficients` has the student's maximum."""

    weight: Any  # the divergence's upstream gradient, times the slope from W·h to z
    student_kl: Any
    student_log_sum: Any
    teacher_maximum: Any
    teacher_log_sum: Any


class StoredLogits(NamedTuple):
    """Both heads' logits, as fp32 matrices with one stride, a multiple of the tiles' width."""

    student: Any
    teacher: Any  # None if the divergence has no gradient
    row_of_token: Any = None  # None if their rows are those of the slab


class _Store(NamedTuple):
    transform: Transform
    out: Any
    stride: Any


@triton.jit
def _row_offsets(store: _Store, tile: Tile) -> tl.tensor:
    return tile.rows.to(tl.int64) * store.stride


@triton.jit
def _store_tile(store: _Store, row_offsets: tl.tensor, x: tl.tensor, tile: Tile) -> tl.tensor:
    x = to_logits(x, tile.columns[None, :], tile.columns[None, :] < tile.n, store.transform)
    tl.store(store.out + row_offsets[:, None] + tile.columns[None, :], x)
    return x


def store_logits(
    hidden: PackedHidden, weight: Tensor, extent: Extent, transform: Transform, tiles: Tiles, out: Tensor
) -> None:
    """Writes whole tiles, so the rows of `out` need room to the end of a tile, or of a band."""
    matmul(
        LOGITS,
        hidden,
        weight,
        extent,
        Epilogue(_row_offsets, _store_tile, _Store(transform, out, out.stride(0))),
        tiles,
    )


@triton.jit
def _combine(
    logits: StoredLogits,
    listing: Listing,
    coefficients: Coefficients,
    divergence: DivergenceCoefficients,
    mixture: Mixture,
    softcap: tl.tensor,
    slab: tl.tensor,
    logits_stride: int,
    slab_stride: int,
    KIND: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    first_row, first_column = tl.program_id(0) * BLOCK_ROWS, tl.program_id(1) * BLOCK_COLUMNS
    # The matmuls read whole tiles of rows, so the last live token's tile is filled up with zeros.
    if token_at(listing, first_row // _SLOT_MULTIPLE * _SLOT_MULTIPLE, first_column) >= 0:
        rows = first_row + tl.arange(0, BLOCK_ROWS)
        columns = first_column + tl.arange(0, BLOCK_COLUMNS)[None, :]
        token = token_at(listing, rows, first_column)
        tokens, live = token[:, None], token >= 0
        source = rows if logits.row_of_token is None else tl.load(logits.row_of_token + token, mask=live, other=0)
        at = source.to(tl.int64)[:, None] * logits_stride + columns

        x = tl.load(logits.student + at, mask=live[:, None], other=0)
        per_token = load_coefficients(coefficients, tokens)
        rate, maximum = per_token.rate, per_token.maximum
        dx = apply_coefficients(coefficients, per_token, (x - maximum) * rate)
        if logits.teacher is not None:
            normalizers = Normalizers(
                student_maximum=maximum,
                student_log_sum=of_token(divergence.student_log_sum, tokens),
                teacher_maximum=of_token(divergence.teacher_maximum, tokens),
                teacher_log_sum=of_token(divergence.teacher_log_sum, tokens),
            )
            pair = compare(x, tl.load(logits.teacher + at, mask=live[:, None], other=0), rate, normalizers)
            term = gradient_term(pair, of_token(divergence.student_kl, tokens), mixture, KIND)
            weight = of_token(divergence.weight, tokens)
            dx += tl.where(weight == 0, 0, weight * term)  # an infinite divergence that the loss ignores adds nothing
        if softcap is not None:
            dx *= softcap_slope(x, softcap)
        out = slab + rows.to(tl.int64)[:, None] * slab_stride + columns
        tl.store(out, narrow(dx, slab.dtype.element_ty), mask=columns < slab_stride)


def slab_from_logits(
    logits: StoredLogits,
    listing: Listing,
    coefficients: Coefficients,
    divergence: DivergenceCoefficients | None,
    beta: float,
    softcap: float | None,
    slab: Tensor,
) -> None:
    block_rows = 128 if INTERPRETED else 16  # the interpreter pays by the block
    launch(
        _combine,
        (slab.shape[0] // block_rows, ceil_div(slab.shape[1], 256)),
        logits,
        listing,
        coefficients,
        divergence,
        Mixture(teacher=beta, student=1 - beta),
        softcap,
        slab,
        logits.student.stride(0),
        slab.stride(0),
        KIND=kind_of(beta),
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=256,
        num_warps=8,
    )
