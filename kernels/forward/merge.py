"""Merges the partial sums of parts of the vocabulary: first those of a rank's tiles, then those of the ranks.

The order of every sum depends on the vocabulary alone, which makes a token's result independent of its batch.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..constants import ceil_div
from ..launcher import Launcher
from ..numerics import ABSENT, LOG2_E, log1p
from ..operands import aligned
from ..packing import Slots
from ..statistics import PartialSums, TokenStats, rows_of
from .reduction import TileSums


@triton.jit
def _merge(
    parts: PartialSums,
    count: tl.tensor,
    stride: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    rate: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """m, s, t and q over `count` parts, which lie `stride` apart. A sum whose pointer is None comes out as 0."""
    top = tl.full([BLOCK, token.shape[0]], ABSENT, tl.float32)
    for start in range(0, count, BLOCK):
        part = start + tl.arange(0, BLOCK)[:, None]
        at, inside = part.to(tl.int64) * stride + token[None, :], (part < count) & live[None, :]
        top = tl.maximum(top, tl.load(parts.m + at, mask=inside, other=ABSENT))
    m = tl.max(top, 0)
    s, t, q = tl.zeros_like(top), tl.zeros_like(top), tl.zeros_like(top)
    for start in range(0, count, BLOCK):
        part = start + tl.arange(0, BLOCK)[:, None]
        at, inside = part.to(tl.int64) * stride + token[None, :], (part < count) & live[None, :]
        below = tl.load(parts.m + at, mask=inside, other=ABSENT) - m[None, :]
        w = tl.exp2(below * rate[None, :])
        share = w * tl.load(parts.s + at, mask=inside, other=0)
        s += share
        if parts.t is not None:
            t += w * tl.load(parts.t + at, mask=inside, other=0) + share * below
        if parts.q is not None:
            q += w * w * tl.load(parts.q + at, mask=inside, other=0)
    return m, tl.sum(s, 0), tl.sum(t, 0), tl.sum(q, 0)


@triton.jit
def _add_up(
    parts: tl.tensor, count: tl.tensor, stride: tl.tensor, token: tl.tensor, live: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The plain sum of one field over `count` parts."""
    total = tl.zeros([BLOCK, token.shape[0]], tl.float32)
    for start in range(0, count, BLOCK):
        part = start + tl.arange(0, BLOCK)[:, None]
        total += tl.load(parts + part.to(tl.int64) * stride + token[None, :], (part < count) & live[None, :], other=0)
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=["first_slot", "n", "vocab_rows", "tile_count"])
def _merge_tiles(
    tile_sums: TileSums,
    slots: Slots,
    shard_sums: tl.tensor,
    first_slot: tl.int32,
    n: tl.int64,
    vocab_rows: tl.int32,
    tile_count: tl.int32,
    stride: int,
    ROW_OF: PartialSums,
    BLOCK: tl.constexpr,
) -> None:
    count = tl.load(slots.live_count) - first_slot
    if tl.program_id(0) * BLOCK < count:
        slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        live = slot < count
        # The matmul wrote whole tiles of slots, so these loads need no mask and can be wide.
        m, s, t, q = _merge(
            tile_sums, tile_count, stride, slot, slot >= 0, tl.load(slots.rate + first_slot + slot), 256
        )
        label = tl.load(slots.label + first_slot + slot)
        out = shard_sums + tl.load(slots.token + first_slot + slot, mask=live, other=0)
        tl.store(out + ROW_OF.m * n, m, mask=live)
        tl.store(out + ROW_OF.s * n, s, mask=live)
        tl.store(out + ROW_OF.t * n, t, mask=live)
        tl.store(out + ROW_OF.q * n, q, mask=live)
        logit_sum = tl.zeros_like(m)
        if tile_sums.logit_sum is not None:
            logit_sum = _add_up(tile_sums.logit_sum, tile_count, stride, slot, slot >= 0, 256)
        tl.store(out + ROW_OF.logit_sum * n, logit_sum, mask=live)
        has_label = (label >= 0) & (label < vocab_rows)
        tl.store(
            out + ROW_OF.label_logit * n, tl.load(tile_sums.label_logit + slot, mask=has_label, other=0), mask=live
        )


def merge_tiles(
    launch: Launcher, tile_sums: TileSums, slots: Slots, chunk: slice, vocab_rows: int, shard_sums: Tensor
) -> None:
    """Fills the stacked `shard_sums` for the tokens in a `chunk` of the slots, which are those of `tile_sums`."""
    tile_count, stride = tile_sums.m.shape
    launch(
        _merge_tiles,
        (ceil_div(chunk.stop - chunk.start, 16),),
        tile_sums,
        slots,
        shard_sums,
        chunk.start,
        shard_sums.shape[1],
        vocab_rows,
        tile_count,
        stride,
        ROW_OF=rows_of(PartialSums),
        BLOCK=16,
        num_warps=8,
    )


@triton.jit(
    do_not_specialize=["n", "ranks", "stride", "ignore_index", "vocab_size"],
    do_not_specialize_on_alignment=["rank_sums"],
)
def _merge_ranks(
    rank_sums: tl.tensor,
    labels: tl.tensor,
    inv_temperature: tl.tensor,
    out: tl.tensor,
    log_probs: tl.tensor,
    entropy: tl.tensor,
    n: tl.int64,
    ranks: tl.int32,
    stride: tl.int64,
    ignore_index: tl.int64,
    vocab_size: tl.int32,
    ROW_OF: PartialSums,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    scored = (token < n) & (tl.load(labels + token, mask=token < n, other=0) != ignore_index)
    c = tl.load(inv_temperature + token, mask=scored, other=1)
    parts = PartialSums(
        m=rank_sums + ROW_OF.m * n,
        s=rank_sums + ROW_OF.s * n,
        t=rank_sums + ROW_OF.t * n,
        q=rank_sums + ROW_OF.q * n,
        label_logit=rank_sums + ROW_OF.label_logit * n,
        logit_sum=rank_sums + ROW_OF.logit_sum * n,
    )
    m, s, t, q = _merge(parts, ranks, stride, token, scored, c * LOG2_E, 1)
    label_logit = _add_up(parts.label_logit, ranks, stride, token, scored, 1)
    logit_sum = _add_up(parts.logit_sum, ranks, stride, token, scored, 1)

    # The label joins last, so that log1p can keep a log-prob near 0 accurate.
    maximum = tl.maximum(m, label_logit)
    w, label_shift = tl.exp((m - maximum) * c), (label_logit - maximum) * c
    others, own = w * s, tl.exp(label_shift)
    total = others + own
    log_sum = tl.where(label_logit >= m, log1p(others), tl.log(total))
    weighted = w * t + others * (m - maximum) + own * (label_logit - maximum)
    stats = TokenStats(
        log_probs=tl.where(label_logit == ABSENT, float("-inf"), label_shift - log_sum),
        entropy=log_sum - weighted * c / total,
        maximum=maximum,
        log_sum=log_sum,
        sum_p_squared=(w * w * q + own * own) / (total * total),
        label_logit=label_logit,
        mean_logit=tl.where(logit_sum <= ABSENT, float("-inf"), logit_sum / vocab_size * c),
    )
    for row in tl.static_range(len(stats)):
        tl.store(out + row * n + token, tl.where(scored, stats[row], 0), mask=token < n)
    tl.store(log_probs + token, tl.where(scored, stats.log_probs, 0), mask=token < n)
    tl.store(entropy + token, tl.where(scored, stats.entropy, 0), mask=token < n)


def merge_ranks(
    launch: Launcher, rank_sums: Tensor, labels: Tensor, inv_temperature: Tensor, ignore_index: int, vocab_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """From the ranks' stacked `PartialSums`, [ranks, fields, N], to the stacked `TokenStats`.

    Also returns the log-probs and the entropy as tensors of their own.
    """
    (ranks, _, n), new = rank_sums.shape, rank_sums.new_empty
    out = new((len(TokenStats._fields), n)), new(n), new(n)
    launch(
        _merge_ranks,
        (ceil_div(n, 128),),
        rank_sums,
        aligned(labels),
        aligned(inv_temperature),
        *out,
        n,
        ranks,
        rank_sums.stride(0),
        ignore_index,
        vocab_size,
        ROW_OF=rows_of(PartialSums),
        BLOCK=128,
    )
    return out
