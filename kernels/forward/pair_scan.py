"""The forward pass of a student and its teacher in one matmul, which compares their logits while they are in registers.

A KL obeys a chain rule. So each tile sums its terms relative to its own two maxima, and `tile_kls` corrects for those
once the normalizers are known.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..divergence import REVERSE_KL, kind_of, kl_term
from ..matmul.launch import Epilogue, matmul
from ..matmul.schedule import LOGITS, Tile
from ..matmul.stores import store_tile
from ..matmul.tiles import Tiles
from ..numerics import ABSENT, LN_2, LOG2_E, clamp
from ..operands import empty_logits
from ..packing import Slots, pack
from ..statistics import PartialSums
from ..transform import Transform
from .reduction import Arguments, PerToken, Reduced, Reduction, Wanted, load_tokens, reduce_tile
from .scan import KeptExponents, exponent_dtype

_GREATEST_GAP = tl.constexpr(60000.0)  # fits fp16, and the lesser probability is 0 long before


class KeptGaps(NamedTuple):
    """With `KeptExponents`, this gives both heads' logits. It holds the gap itself, since that may be tiny.

    A gap is r less its center: the student's mean of r over that piece of the tile. Near that mean the gradient
    cancels. The forward KL also needs the teacher precisely near its own maximum. So there, where the gap is below 0,
    the kept exponent is the teacher's plus the center.
    """

    gaps: Any  # [slots, V], with room for whole tiles, as the exponents have
    centers: Any  # [pieces of all tiles, slots]
    teacher_m: Any  # [tiles, slots]
    stride: Any  # of the gaps and the exponents


class ComparedTiles(NamedTuple):
    student: PartialSums  # [tiles, slots], as `Reduction` has them
    teacher: PartialSums
    terms: Tensor  # [tiles, slots]: the sum of `kl_term` over the two heads' u
    slots: Slots
    exponents: KeptExponents | None  # these two only if the logits are kept
    gaps: KeptGaps | None


class _Arguments(NamedTuple):
    student: Arguments
    teacher: Arguments
    terms: Any
    exponents: Any
    gaps: KeptGaps | None
    KIND: Any
    MAY_BAN: Any
    TILE_WIDTH: Any


class _State(NamedTuple):
    inv_temperature: Any
    at: Any  # the tile's place in `terms`
    total: Any  # of the terms so far


@triton.jit
def _load_tokens(args: _Arguments, tile: Tile) -> PerToken:
    return load_tokens(args.student, tile)


@triton.jit
def _below_maximum(args: Arguments, per_token: PerToken, x: tl.tensor, tile: Tile) -> tl.tensor:
    _, below, _ = reduce_tile(args, per_token, x, tile)
    return below


@triton.jit
def _start_tile(args: _Arguments, first: Tile) -> _State:
    inv_temperature = tl.load(args.student.rate + first.rows) * LN_2
    at = first.first_column // args.TILE_WIDTH * args.student.stride + first.rows
    return _State(inv_temperature, at, total=inv_temperature * 0)  # new zeros would need a layout


@triton.jit
def _compare(args: _Arguments, state: _State, x: tl.tensor, y: tl.tensor, piece: Tile) -> tl.tuple:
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


def scan_pair(
    hiddens: tuple[Tensor, Tensor],
    weights: tuple[Tensor, Tensor],
    transforms: tuple[Transform, Transform],
    tiles: Tiles,
    slots: Slots,
    wanted: Wanted,
    beta: float,
    keep: bool,
) -> tuple[Reduced, Reduced, ComparedTiles]:
    """Each pair is the student's, then the teacher's. `beta` is that of a KL, and `wanted.top_k` at most 1."""
    hidden, slot_count, vocab_rows = hiddens[0], slots.token.shape[0], weights[0].shape[0]
    student, teacher = (
        Reduction(hidden.shape[0], vocab_rows, slots, transform, tiles, fields, slot_count)
        for transform, fields in zip(transforms, (wanted, Wanted(band_rows=wanted.band_rows)), strict=True)
    )
    m, kind = student.tile_sums.m, kind_of(beta)
    terms, exponents, gaps = m.new_empty(m.shape), None, None
    if keep:
        dtype = exponent_dtype(hidden.dtype)
        exponents = KeptExponents(empty_logits(hidden, slot_count, vocab_rows, dtype), m, slots)
        stride = exponents.exponents.stride(0)
        gaps = KeptGaps(
            # The reverse KL's gradient grows with the gap, which so needs more range than fp16 has.
            gaps=hidden.new_empty(slot_count, stride, dtype=hidden.dtype if kind == REVERSE_KL else dtype),
            centers=m.new_empty(tiles.pieces * m.shape[0], slot_count),
            teacher_m=teacher.tile_sums.m,
            stride=stride,
        )

    chunk = slice(0, slot_count)
    may_ban = tl.constexpr(any(x.bias is not None or x.round_like is not None for x in transforms))
    heads = student.arguments(chunk), teacher.arguments(chunk)
    args = _Arguments(*heads, terms, exponents and exponents.exponents, gaps, kind, may_ban, tl.constexpr(tiles.n))
    packed, teacher_packed = (pack(x, slots, may_skip=False) for x in hiddens)
    epilogue = Epilogue(_load_tokens, _below_maximum, args, _start_tile, _compare)
    matmul(LOGITS, packed, weights[0], slots, epilogue, tiles, teacher=(teacher_packed, weights[1]))
    student.finish(chunk)
    teacher.finish(chunk)
    compared = ComparedTiles(student.tile_sums, teacher.tile_sums, terms, slots, exponents, gaps)
    return student.result, teacher.result, compared
