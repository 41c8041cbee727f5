"""Turns what forward kept of the logits into the slab, in place.

Tokens without gradient drop out, and the others then move up to earlier slots. That is safe where a CTA owns a strip
of columns and walks down it, since it only overwrites what it has read.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..constants import SLOT_MULTIPLE, ceil_div
from ..divergence import FORWARD_KL, Pair, compare, kind_of
from ..forward.pair import KeptGaps
from ..forward.reduction import KeptExponents, below_maximum
from ..launcher import Launcher
from ..numerics import INTERPRETED, LOG2_E, narrow
from ..packing import Slots, of_token
from ..transform import softcap_slope
from .coefficients import apply_coefficients, divergence_part, load_coefficients, load_divergence
from .teacher_slab import Formula

_SLOT_MULTIPLE = tl.constexpr(SLOT_MULTIPLE)
# A CTA converts its columns this many at a time, so that a thread stays in one row and loads its token's terms once.
_RUN = tl.constexpr(64)


@triton.jit
def _compact_rows(
    matrix: tl.tensor, earlier: Slots, slots: Slots, stride: int, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> None:
    count = tl.load(slots.live_count)
    if count < tl.load(earlier.live_count):
        columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
        for start in range(0, tl.cdiv(count, _SLOT_MULTIPLE) * _SLOT_MULTIPLE, BLOCK_ROWS):
            slot = start + tl.arange(0, BLOCK_ROWS)[:, None]
            source = tl.load(earlier.slot + tl.load(slots.token + slot), mask=slot < count, other=0)
            inside = (slot < count) & (columns < stride)
            x = tl.load(matrix + source.to(tl.int64) * stride + columns, mask=inside, other=0)
            tl.debug_barrier()
            tl.store(matrix + slot.to(tl.int64) * stride + columns, x, mask=columns < stride)


def compact_rows(launch: Launcher, matrix: Tensor, earlier: Slots, slots: Slots) -> None:
    """If some tokens have dropped out, moves the others' rows from their `earlier` slots to their new ones."""
    grid = (ceil_div(matrix.shape[1], 128),)
    launch(
        _compact_rows, grid, matrix, earlier, slots, matrix.stride(0), BLOCK_ROWS=128, BLOCK_COLUMNS=128, num_warps=8
    )


@triton.jit
def _spread(
    by_piece: tl.tensor,
    slot: tl.tensor,
    live: tl.tensor,
    first_column: tl.tensor,
    stride: tl.tensor,
    PIECE_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """From [pieces, slots], the value of each column's piece."""
    piece = (first_column + tl.arange(0, COLUMNS)[None, :]) // PIECE_WIDTH
    x = tl.zeros([slot.shape[0], COLUMNS], tl.float32)
    for start in tl.static_range(0, COLUMNS, PIECE_WIDTH):
        here = (first_column + start) // PIECE_WIDTH
        x = tl.where(piece == here, tl.load(by_piece + here * stride + slot, mask=live, other=0), x)
    return x


@triton.jit
def _slab_from_exponents(
    kept: KeptExponents,
    gaps: KeptGaps,
    slots: Slots,
    formula: Formula,
    softcap: tl.tensor,
    slab: tl.tensor,
    stride: int,
    m_stride: int,
    KIND: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    PIECE_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    tl.static_assert(BLOCK_COLUMNS >= _RUN)
    first, count = tl.program_id(0) * BLOCK_COLUMNS, tl.load(slots.live_count)
    # If no token has dropped out, no row moves, and the CTAs of a strip share its rows. Otherwise the first has all.
    moves = count != tl.load(kept.slots.live_count)
    step = tl.where(moves, 1, tl.num_programs(1))
    stop = tl.where(tl.program_id(1) < step, tl.cdiv(count, _SLOT_MULTIPLE) * _SLOT_MULTIPLE, 0)
    for start in range(tl.program_id(1) * BLOCK_ROWS, stop, step * BLOCK_ROWS):
        slot = start + tl.arange(0, BLOCK_ROWS)[:, None]
        token, live = tl.load(slots.token + slot), slot < count
        source = slot.to(tl.int64)
        if moves:
            source = of_token(kept.slots.slot, token).to(tl.int64)
        at_tile = first // TILE_WIDTH * m_stride + source
        per_token, m = load_coefficients(formula.coefficients, token), tl.load(kept.m + at_tile, mask=live, other=0)
        rate, maximum = per_token.rate, per_token.maximum
        if formula.divergence is not None:
            teacher_m = tl.load(gaps.teacher_m + at_tile, mask=live, other=0)
            loaded = load_divergence(formula.divergence, per_token, token)
            maxima = compare(m, teacher_m, rate, loaded.normalizers)

        converted: tl.tuple = ()
        for offset in tl.static_range(0, BLOCK_COLUMNS, _RUN):
            columns = first + offset + tl.arange(0, _RUN)[None, :]
            at, inside = source * stride + columns, live & (columns < stride)
            below = tl.load(kept.exponents + at, mask=inside, other=0)
            if below.dtype != tl.int16:
                below = below.to(tl.float32)
                x = m + below / rate
            else:
                in_logits = below_maximum(below, rate, softcap)
                below, x = in_logits * rate, m + in_logits
            if gaps is not None:
                gap = tl.load(gaps.gaps + at, mask=inside, other=0).to(tl.float32)
                center = _spread(gaps.centers, source, live, first + offset, m_stride, PIECE_WIDTH, _RUN)
                if KIND == FORWARD_KL:
                    teacher_below = below - (tl.maximum(gap, 0) + center) * LOG2_E
                    below += tl.where(gap < 0, gap, 0) * LOG2_E  # a NaN of the teacher's must not get in here
            exponent = below + (m - maximum) * rate
            dx = apply_coefficients(formula.coefficients, per_token, exponent)
            if formula.divergence is not None:
                p, r = maxima.p * tl.exp2(below), gap + (center + maxima.r)
                if KIND == FORWARD_KL:
                    pair = Pair(p, maxima.q * tl.exp2(teacher_below), r)
                else:
                    pair = Pair(p, None, tl.where(p == 0, 0, r))
                dx += divergence_part(loaded, pair, formula.mixture, KIND)
            if softcap is not None:
                dx *= softcap_slope(tl.where(live, x, 0), softcap)
            converted += (narrow(dx, slab.dtype.element_ty),)
        tl.debug_barrier()
        for i in tl.static_range(len(converted)):
            columns = first + i * _RUN + tl.arange(0, _RUN)[None, :]
            tl.store(slab + slot.to(tl.int64) * stride + columns, converted[i], mask=columns < stride)


def slab_from_exponents(
    launch: Launcher,
    kept: KeptExponents,
    gaps: KeptGaps | None,
    slots: Slots,
    formula: Formula,
    softcap: float | None,
    slab: Tensor,
) -> None:
    """`slab` has the stride of `kept.exponents`, and may be that matrix viewed in the operands' dtype."""
    tiles = launch.tiles
    # Where rows move, one CTA walks a whole strip, so it takes many at a time, unless two heads fill the registers.
    block_rows, warps = (64, 8) if gaps is None else (16, 4)
    block_rows, block_columns = 128 if INTERPRETED else block_rows, tiles.n // 2  # the interpreter pays for each CTA
    launch(
        _slab_from_exponents,
        (ceil_div(slab.shape[1], block_columns), min(slab.shape[0] // block_rows, 32)),
        kept,
        gaps,
        slots,
        formula,
        softcap,
        slab,
        slab.stride(0),
        kept.m.stride(0),
        KIND=kind_of(formula.mixture.teacher),
        TILE_WIDTH=tiles.n,
        PIECE_WIDTH=tiles.n // tiles.pieces,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
        num_warps=warps,
    )
