"""The epilogue of a student and its teacher in one matmul, which compares their logits while they are in registers.

A KL obeys a chain rule. So each tile sums its terms relative to its own two maxima, and `tile_kls` corrects for those
once the normalizers are known.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..divergence import REVERSE_KL, kind_of, kl_term
from ..matmul.launch import Epilogue
from ..matmul.stores import store_tile
from ..matmul.tiling import Tile
from ..numerics import ABSENT, LN_2, LOG2_E, clamp
from ..packing import Slots
from .reduction import Arguments, KeptExponents, PerToken, TileSums, load_tokens, sum_tile

_GREATEST_GAP = tl.constexpr(60000.0)  # fits fp16, and the lesser probability is 0 long before


class KeptGaps(NamedTuple):
    """With `KeptExponents`, this gives both heads' logits. It holds the gap itself, since that may be tiny.

    A gap is r less its center: the student's mean of r over that piece of the tile. Near that mean the gradient
    cancels. The forward KL also needs the teacher precisely near its own maximum. So there, where the gap is below 0,
    the kept exponent is the teacher's plus the center.
    """

    gaps: Tensor  # [slots, V], with room for whole tiles, as the exponents have
    centers: Tensor  # [pieces of all tiles, slots]
    teacher_m: Tensor  # [tiles, slots]
    stride: int  # of the gaps and the exponents


class ComparedTiles(NamedTuple):
    student: TileSums
    teacher: TileSums
    terms: Tensor  # [tiles, slots]: the sum of `kl_term` over the two heads' u
    slots: Slots
    exponents: KeptExponents | None  # these two only if the logits are kept
    gaps: KeptGaps | None


class _Arguments(NamedTuple):
    student: Arguments
    teacher: Arguments
    terms: Tensor
    exponents: Tensor | None
    gaps: KeptGaps | None
    KIND: tl.constexpr
    MAY_BAN: tl.constexpr
    TILE_WIDTH: tl.constexpr


class _State(NamedTuple):
    inv_temperature: tl.tensor
    at: tl.tensor  # the tile's place in `terms`
    total: tl.tensor  # of the terms so far


@triton.jit
def _load_tokens(args: _Arguments, tile: Tile) -> PerToken:
    return load_tokens(args.student, tile)


@triton.jit
def _start_tile(args: _Arguments, first: Tile) -> _State:
    inv_temperature = tl.load(args.student.rate + first.rows) * LN_2
    at = first.first_column // args.TILE_WIDTH * args.student.stride + first.rows
    return _State(inv_temperature, at, total=inv_temperature * 0)  # new zeros would need a layout


@triton.jit
def _compare_heads(args: _Arguments, state: _State, x: tl.tensor, y: tl.tensor, piece: Tile) -> tl.tuple:
    """x and y are the student's and the teacher's logits, each less its tile's maximum."""
    inv_temperature = state.inv_temperature[:, None]
    # With the rate of `reduce_tile` itself, the compiler would keep that function's u, for which there is no room.
    rate = inv_temperature * LOG2_E
    exponent, p, q = x * rate, tl.exp2(x * rate), tl.exp2(y * rate)
    r = clamp((x - y) * inv_temperature, -ABSENT)
    if args.KIND == REVERSE_KL:
        terms, own, other = kl_term(p, q, r), x, y
    else:
        terms, own, other = kl_term(q, p, -r), y, x
    if args.MAY_BAN:
        terms += tl.where((other < ABSENT / 2) & (own > ABSENT / 2), float("inf"), 0)
    total = state.total + tl.sum(terms, 1)

    if args.gaps is not None:
        mass = tl.sum(p, 1)
        center = tl.where(mass > 0, tl.sum(p * r, 1) / mass, 0)
        if args.KIND == REVERSE_KL:
            gaps = r - center[:, None]
        else:
            center = tl.where(tl.abs(center) < 1, center, 0)  # a greater one would move the teacher's exponents from 0
            gaps = clamp(r - center[:, None], _GREATEST_GAP)
            exponent = tl.where(gaps < 0, y * rate + (center * LOG2_E)[:, None], exponent)
        tl.store(args.gaps.centers + piece.first_column // x.shape[1] * args.student.stride + piece.rows, center)
        # As the matmul's `out`, the exponents would wait in registers until the tile's end, and those are full.
        store_tile(args.exponents, args.gaps.stride, piece, exponent)
        store_tile(args.gaps.gaps, args.gaps.stride, piece, gaps)
    tl.store(args.terms + state.at, total)
    return exponent, _State(state.inv_temperature, state.at, total)


def pair_epilogue(student: Arguments, teacher: Arguments, out: ComparedTiles, beta: float, tile_width: int) -> Epilogue:
    """`beta` is that of a KL."""
    may_ban = any(x.transform.bias is not None or x.transform.round_like is not None for x in (student, teacher))
    exponents = None if out.exponents is None else out.exponents.exponents
    constants = kind_of(beta), tl.constexpr(may_ban), tl.constexpr(tile_width)
    args = _Arguments(student, teacher, out.terms, exponents, out.gaps, *constants)
    return Epilogue(_load_tokens, sum_tile, args, _start_tile, _compare_heads)
