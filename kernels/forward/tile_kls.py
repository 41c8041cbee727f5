"""Sums a KL over a rank's vocabulary rows, from what the epilogue of `pair` left for each tile."""

import triton
import triton.language as tl

from ..divergence import REVERSE_KL, compare, kind_of, kl_terms, normalizers_of
from ..launcher import Launcher
from ..numerics import ABSENT
from ..operands import aligned
from ..packing import Slots
from ..statistics import KLs, Normalizers
from .pair import ComparedTiles
from .reduction import TileSums

_BLOCK_SLOTS = 16


@triton.jit
def _kl_of_tile(
    x: tl.tensor,
    y: tl.tensor,
    student_s: tl.tensor,
    teacher_s: tl.tensor,
    terms: tl.tensor,
    rate: tl.tensor,
    normalizers: Normalizers,
    KIND: tl.constexpr,
) -> tl.tensor:
    """x and y are the tile's two maxima. Near the teacher all three summands are of second order, so little cancels."""
    pair = compare(x, y, rate, normalizers)
    of_maxima = kl_terms(x, y, pair, None, KIND)
    if KIND == REVERSE_KL:
        own, weight, between = x, pair.p, of_maxima.student * teacher_s
    else:
        own, weight, between = y, pair.q, of_maxima.teacher * student_s
    # An infinite KL comes from a ban, and stays infinite however little weight its tile has.
    within = tl.where(own == ABSENT, 0, tl.where(terms == float("inf"), terms, weight * terms))
    return within + between + tl.where(between == float("inf"), 0, weight * pair.r * (student_s - teacher_s))


@triton.jit(do_not_specialize=["vocab_rows", "tile_count"])
def _tile_kls(
    student: TileSums,
    teacher: TileSums,
    terms: tl.tensor,
    slots: Slots,
    by_token: Normalizers,
    out: tl.tensor,
    vocab_rows: tl.int32,
    tile_count: tl.int32,
    stride: int,
    KIND: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
) -> None:
    count = tl.load(slots.live_count)
    if tl.program_id(0) * BLOCK_SLOTS < count:
        slot = tl.program_id(0) * BLOCK_SLOTS + tl.arange(0, BLOCK_SLOTS)[None, :]
        token, rate = tl.load(slots.token + slot), tl.load(slots.rate + slot)
        normalizers = normalizers_of(by_token, token)
        total = tl.zeros([BLOCK_TILES, BLOCK_SLOTS], tl.float32)
        for start in range(0, tile_count, BLOCK_TILES):
            tile = start + tl.arange(0, BLOCK_TILES)[:, None]
            at, real = tile.to(tl.int64) * stride + slot, tile < tile_count
            total += _kl_of_tile(
                tl.load(student.m + at, mask=real, other=ABSENT),
                tl.load(teacher.m + at, mask=real, other=ABSENT),
                tl.load(student.s + at, mask=real, other=0),
                tl.load(teacher.s + at, mask=real, other=0),
                tl.load(terms + at, mask=real, other=0),
                rate,
                normalizers,
                KIND,
            )
        # The tiles leave the label out. It joins as a tile of one row.
        label = tl.load(slots.label + slot)
        has_label = (label >= 0) & (label < vocab_rows)
        x = tl.load(student.label_logit + slot, mask=has_label, other=ABSENT)
        y = tl.load(teacher.label_logit + slot, mask=has_label, other=ABSENT)
        of_label = _kl_of_tile(x, y, 1.0, 1.0, tl.zeros_like(x), rate, normalizers, KIND)
        tl.store(out + token, tl.sum(total, 0, keep_dims=True) + of_label, mask=slot < count)


def tile_kls(launch: Launcher, tiles: ComparedTiles, normalizers: Normalizers, vocab_rows: int, beta: float) -> KLs:
    """`normalizers` and the result are by token."""
    out = KLs(*(tiles.terms.new_zeros(normalizers.student_maximum.shape) for _ in KLs._fields))
    (tile_count, stride), kind = tiles.student.m.shape, kind_of(beta)
    launch(
        _tile_kls,
        (stride // _BLOCK_SLOTS,),
        tiles.student,
        tiles.teacher,
        tiles.terms,
        tiles.slots,
        Normalizers(*map(aligned, normalizers)),
        out.student if kind == REVERSE_KL else out.teacher,
        vocab_rows,
        tile_count,
        stride,
        KIND=kind,
        BLOCK_TILES=128,
        BLOCK_SLOTS=_BLOCK_SLOTS,
        num_warps=8,
    )
    return out
