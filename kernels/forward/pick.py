"""The logits at a list of ids for each token, from those rows of the weight alone."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import ceil_div
from ..launcher import Launcher
from ..matmul.segments import SegmentType, parts_of_term
from ..numerics import ABSENT, dot, narrow, round_to
from ..operands import aligned
from ..transform import Transform, to_logits


class _Factors(NamedTuple):
    """A segment's two matrices, whole: fp32 is split as it is loaded."""

    hidden: Tensor
    weight: Tensor
    hidden_stride: int
    weight_stride: int


@triton.jit
def _part(x: tl.tensor, index: tl.tensor, SEGMENT: SegmentType) -> tl.tensor:
    if SEGMENT.terms > 1:
        rest = x.to(tl.float32)
        for i in tl.static_range(2):
            rest = tl.where(index > i, rest - round_to(rest, tl.bfloat16), rest)
        x = narrow(rest, tl.bfloat16)
    return x


@triton.jit
def _add_segment(
    acc: tl.tensor,
    factors: _Factors,
    h: tl.tensor,
    token: tl.tensor,
    vocab_row: tl.tensor,
    real: tl.tensor,
    SEGMENT: SegmentType,
) -> tl.tensor:
    """A matmul against 16 copies of h sums in the order of the tile matmul.

    At a tiny temperature, a logit that differed in its last bit from the one in the normalizer would give a meaningless
    probability.
    """
    for term in range(tl.max(real.to(tl.int32), 0) * SEGMENT.terms):
        i, j = parts_of_term(term, SEGMENT)
        for start in range(0, h, SEGMENT.k):
            k = start + tl.arange(0, SEGMENT.k)
            rows = factors.weight + vocab_row[:, None] * factors.weight_stride
            w = tl.load(rows + k[None, :], mask=real[:, None] & (k[None, :] < h), other=0)
            copies = k[:, None] + tl.zeros([1, 16], tl.int32)
            x = tl.load(factors.hidden + token * factors.hidden_stride + copies, mask=copies < h, other=0)
            acc = dot(_part(w, j, SEGMENT), _part(x, i, SEGMENT), acc)
    return acc


@triton.jit(do_not_specialize=["id_count", "first_id", "vocab_rows"])
def _pick(
    first: _Factors,
    second: _Factors,
    ids: tl.tensor,
    out: tl.tensor,
    transform: Transform,
    id_count: tl.int32,
    first_id: tl.int32,
    vocab_rows: tl.int32,
    h: int,
    second_h: int,
    FIRST: SegmentType,
    SECOND: SegmentType,
    BLOCK_IDS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    place = tl.program_id(1) * BLOCK_IDS + tl.arange(0, BLOCK_IDS)
    vocab_row = tl.load(ids + token * id_count + place, mask=place < id_count, other=-1) - first_id
    real = (vocab_row >= 0) & (vocab_row < vocab_rows)
    acc = _add_segment(tl.zeros([BLOCK_IDS, 16], tl.float32), first, h, token, vocab_row, real, FIRST)
    if SECOND is not None:
        acc = _add_segment(acc, second, second_h, token, vocab_row, real, SECOND)
    x = to_logits(tl.sum(tl.where(tl.arange(0, 16)[None, :] == 0, acc, 0), 1), vocab_row, real, transform)
    x = tl.where(x == ABSENT, float("-inf"), x)
    tl.store(out + token * id_count + place, tl.where(real, x, 0), mask=place < id_count)


def pick(
    launch: Launcher,
    hiddens: Sequence[Tensor],
    weights: Sequence[Tensor],
    types: Sequence[SegmentType],
    transform: Transform,
    ids: Tensor,
    first_id: int,
) -> Tensor:
    """[N, P] fp32 logits, and 0 for an id that is -1 or another rank's. The sequences have one or two segments."""
    n, id_count = ids.shape
    out = ids.new_empty(n, id_count, dtype=torch.float32)
    factors = [_Factors(x, w, x.stride(0), w.stride(0)) for x, w in zip(hiddens, weights, strict=True)]
    launch(
        _pick,
        (n, ceil_div(id_count, 64)),
        *[*factors, None][:2],
        aligned(ids),
        out,
        transform,
        id_count,
        first_id,
        *weights[0].shape,
        weights[-1].shape[1],
        FIRST=types[0],
        SECOND=types[1] if len(types) > 1 else None,
        BLOCK_IDS=64,
    )
    return out
