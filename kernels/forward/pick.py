"""The logits at a list of ids for each token, from those rows of the weight alone."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import ceil_div
from ..launcher import launch
from ..matmul.tiles import Tiles
from ..numerics import ABSENT, dot
from ..operands import aligned
from ..transform import Transform, to_logits


@triton.jit(do_not_specialize=["id_count", "first_id", "vocab_rows"])
def _pick(
    hidden: tl.tensor,
    weight: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    transform: Transform,
    id_count: tl.int32,
    first_id: tl.int32,
    vocab_rows: tl.int32,
    h: int,
    hidden_stride: int,
    weight_stride: int,
    BLOCK_IDS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    place = tl.program_id(1) * BLOCK_IDS + tl.arange(0, BLOCK_IDS)
    vocab_row = tl.load(ids + token * id_count + place, mask=place < id_count, other=-1) - first_id
    real = (vocab_row >= 0) & (vocab_row < vocab_rows)
    # A matmul against 16 copies of h sums in the order of the tile matmul. At a tiny temperature, a logit that
    # differed in its last bit from the one in the normalizer would give a meaningless probability.
    acc = tl.zeros([BLOCK_IDS, 16], tl.float32)
    for start in range(0, h * tl.max(real.to(tl.int32), 0), BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        w = tl.load(
            weight + vocab_row[:, None] * weight_stride + k[None, :],
            mask=real[:, None] & (k[None, :] < h),
            other=0,
        )
        copies = k[:, None] + tl.zeros([1, 16], tl.int32)
        acc = dot(w, tl.load(hidden + token * hidden_stride + copies, mask=copies < h, other=0), acc, PRECISION)
    x = to_logits(tl.sum(tl.where(tl.arange(0, 16)[None, :] == 0, acc, 0), 1), vocab_row, real, transform)
    x = tl.where(x == ABSENT, float("-inf"), x)
    tl.store(out + token * id_count + place, tl.where(real, x, 0), mask=place < id_count)


def pick(hidden: Tensor, weight: Tensor, ids: Tensor, first_id: int, transform: Transform, tiles: Tiles) -> Tensor:
    """[N, P] fp32 logits, and 0 for an id that is -1 or another rank's."""
    n, id_count = ids.shape
    out = ids.new_empty(n, id_count, dtype=torch.float32)
    launch(
        _pick,
        (n, ceil_div(id_count, 64)),
        hidden,
        weight,
        aligned(ids),
        out,
        transform,
        id_count,
        first_id,
        *weight.shape,
        hidden.stride(0),
        weight.stride(0),
        BLOCK_IDS=64,
        BLOCK_K=256 // hidden.itemsize,
        PRECISION=tiles.precision,
    )
    return out
