"""Fills a slab when the call has a teacher: from a matmul of both heads, or from their logits stored in fp32."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..constants import SLOT_MULTIPLE
from ..divergence import Mixture, compare, kind_of
from ..launcher import Launcher
from ..matmul.launch import Epilogue
from ..matmul.stores import store_tile
from ..matmul.tiling import Tile
from ..numerics import INTERPRETED, narrow
from ..packing import Slots, of_token
from ..statistics import Coefficients, DivergenceCoefficients
from ..transform import Transform, softcap_slope, to_logits
from .coefficients import Listing, apply_coefficients, divergence_part, load_coefficients, load_divergence, token_at

_SLOT_MULTIPLE = tl.constexpr(SLOT_MULTIPLE)


class Formula(NamedTuple):
    """What turns the two heads' logits into the slab, but for the slope of the student's softcap."""

    coefficients: Coefficients
    divergence: DivergenceCoefficients | None  # None if it has no gradient
    mixture: Mixture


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
        dx += divergence_part(divergence, pair, formula.mixture, KIND)
    if softcap is not None:
        dx *= softcap_slope(x, softcap)
    return dx


class _Arguments(NamedTuple):
    student: Transform
    teacher: Transform
    formula: Formula
    listing: Listing
    slab: Tensor | None
    stride: int | None
    KIND: tl.constexpr  # beside the formula, since Triton can forget a constant in a nested tuple


@triton.jit
def _nothing(args: tl.tuple, tile: Tile) -> tl.tensor:
    return tile.first_column  # unused, but a Triton function cannot return None


@triton.jit
def _logits(transform: Transform, _: tl.tensor, x: tl.tensor, tile: Tile) -> tl.tensor:
    return to_logits(x, tile.columns[None, :], tile.columns[None, :] < tile.n, transform)


@triton.jit
def _start_tile(args: _Arguments, first: Tile) -> tl.tuple:
    return _load_tokens(args.formula, token_at(args.listing, first.rows, first.first_column)[:, None])


@triton.jit
def _pair_grad(args: _Arguments, loaded: tl.tuple, x: tl.tensor, y: tl.tensor, piece: Tile) -> tl.tuple:
    dx = _gradient(args.formula, args.student.softcap, loaded, x, y, args.KIND)
    if args.slab is not None:
        store_tile(args.slab, args.stride, piece, dx)
    return dx, loaded


def pair_slab_epilogue(
    student: Transform, teacher: Transform, formula: Formula, listing: Listing, slab: Tensor | None
) -> Epilogue:
    """As `slab_epilogue`, for a matmul of both heads."""
    stride, kind = None if slab is None else slab.stride(0), kind_of(formula.mixture.teacher)
    return Epilogue(
        _nothing, _logits, _Arguments(student, teacher, formula, listing, slab, stride, kind), _start_tile, _pair_grad
    )


class KeptLogits(NamedTuple):
    """Both heads' logits in fp32, for a divergence whose terms cannot be summed tile by tile."""

    student: Tensor  # [slots, rows], with room for whole tiles
    teacher: Tensor
    slots: Slots


@triton.jit(do_not_specialize=["vocab_rows"])
def _slab_from_logits(
    kept: KeptLogits,
    slots: Slots,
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
    first_row = tl.program_id(0) * BLOCK_ROWS
    # The matmuls read whole tiles of rows, so the last live token's tile is filled up with zeros.
    if first_row // _SLOT_MULTIPLE * _SLOT_MULTIPLE < tl.load(slots.live_count):
        rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        token = tl.load(slots.token + rows)
        loaded, teacher_rows = _load_tokens(formula, token), of_token(kept.slots.slot, token)
        stop = tl.cdiv(vocab_rows, 16) * 16  # rounding up shows Triton that the masks do not cut a wide load in two
        for start in range(0, stop, BLOCK_COLUMNS):
            columns = start + tl.arange(0, BLOCK_COLUMNS)[None, :]
            live = (token >= 0) & (columns < stop)
            x = tl.load(kept.student + rows.to(tl.int64) * logits_stride + columns, mask=live, other=0)
            y = tl.load(kept.teacher + teacher_rows.to(tl.int64) * logits_stride + columns, mask=live, other=0)
            dx = narrow(_gradient(formula, softcap, loaded, x, y, KIND), slab.dtype.element_ty)
            tl.debug_barrier()
            tl.store(slab + rows.to(tl.int64) * slab_stride + columns, dx, mask=columns < stop)


def slab_from_logits(
    launch: Launcher, kept: KeptLogits, slots: Slots, formula: Formula, softcap: float | None, slab: Tensor
) -> None:
    """The student's rows must be in `slots` already. `slab` may lie over them: a CTA reads ahead along its rows."""
    block_rows = 128 if INTERPRETED else 1  # the interpreter pays for each CTA
    launch(
        _slab_from_logits,
        (slab.shape[0] // block_rows,),
        kept,
        slots,
        formula,
        softcap,
        slab,
        slab.shape[1],
        kept.student.stride(0),
        slab.stride(0),
        KIND=kind_of(formula.mixture.teacher),
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=256 if INTERPRETED else 2048,
        num_warps=8,
    )
