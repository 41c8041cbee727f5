"""Merges the statistics of parts of the vocabulary: first a rank's tiles, then the ranks.

A part holds m, s, t and q of its logits, the label's left out (docs/how-it-works.md). The order of every sum
depends on the vocabulary alone, which is what makes a token's result independent of its batch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..constants import ceil_div
from ..numerics import ABSENT, LOG2_E, log1p
from ..packing import Rows, aligned


class Parts(NamedTuple):
    """Each is [parts, tokens], or None if it is not needed."""

    m: Any
    s: Any
    t: Any
    q: Any


@triton.jit
def _merge(
    parts: Parts,
    count: tl.tensor,
    stride: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    rate: tl.tensor,
    BLOCK: tl.constexpr,
) -> Parts:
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
    return Parts(m, tl.sum(s, 0), tl.sum(t, 0), tl.sum(q, 0))


@triton.jit(do_not_specialize=["first", "n", "columns", "tile_count"])
def _merge_tiles(
    parts: Parts,
    label_logit: tl.tensor,
    rows: Rows,
    partial: tl.tensor,
    first: tl.int32,
    n: tl.int64,
    columns: tl.int32,
    tile_count: tl.int32,
    stride: int,
    BLOCK: tl.constexpr,
) -> None:
    count = tl.load(rows.live_count) - first
    if tl.program_id(0) * BLOCK < count:
        row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        live = row < count
        # Whole tiles of rows were written, so these loads need no mask and can be wide.
        merged = _merge(parts, tile_count, stride, row, row >= 0, tl.load(rows.rate + first + row), 256)
        label = tl.load(rows.label + first + row)
        out = partial + tl.load(rows.token + first + row, mask=live, other=0)
        for i in tl.static_range(4):
            tl.store(out + i * n, merged[i], mask=live)
        tl.store(out + 4 * n, tl.load(label_logit + row, mask=(label >= 0) & (label < columns), other=0), mask=live)


def merge_tiles(
    parts: Parts, label_logit: Tensor, rows: Rows, first: int, slots: int, columns: int, partial: Tensor
) -> None:
    """Writes the tokens of `slots` slots from `first` on into `partial`, [5, N]."""
    tile_count, stride = parts.m.shape
    _merge_tiles[(ceil_div(slots, 16),)](
        parts,
        label_logit,
        rows,
        partial,
        first,
        partial.shape[1],
        columns,
        tile_count,
        stride,
        BLOCK=16,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["n", "ranks", "stride", "ignore_index"])
def _finish(
    partials: tl.tensor,
    labels: tl.tensor,
    inv_temperature: tl.tensor,
    out: tl.tensor,
    n: tl.int64,
    ranks: tl.int32,
    stride: tl.int64,
    ignore_index: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    scored = (token < n) & (tl.load(labels + token, mask=token < n, other=0) != ignore_index)
    c = tl.load(inv_temperature + token, mask=scored, other=1)
    parts = Parts(partials, partials + n, partials + 2 * n, partials + 3 * n)
    m, s, t, q = _merge(parts, ranks, stride, token, scored, c * LOG2_E, 1)
    label_logit = tl.zeros_like(m)
    for rank in range(ranks):
        label_logit += tl.load(partials + rank * stride + 4 * n + token, mask=scored, other=0)

    maximum = tl.maximum(m, label_logit)
    w, label_shift = tl.exp((m - maximum) * c), (label_logit - maximum) * c
    others, own = w * s, tl.exp(label_shift)
    total = others + own
    log_sum = tl.where(label_logit >= m, log1p(others), tl.log(total))
    weighted = w * t + others * (m - maximum) + own * (label_logit - maximum)
    log_prob = tl.where(label_logit == ABSENT, float("-inf"), label_shift - log_sum)
    entropy = log_sum - weighted * c / total
    sum_p_squared = (w * w * q + own * own) / (total * total)
    results = (log_prob, entropy, maximum, log_sum, sum_p_squared, label_logit)
    for i in tl.static_range(6):
        tl.store(out + i * n + token, tl.where(scored, results[i], 0), mask=token < n)


def finish(partials: Tensor, labels: Tensor, inv_temperature: Tensor, ignore_index: int) -> Tensor:
    """[ranks, 5, N] to [6, N]: log-prob, entropy, M, log Z, Σp² and the label's logit."""
    ranks, _, n = partials.shape
    out = partials.new_empty(6, n)
    _finish[(ceil_div(n, 128),)](
        partials,
        aligned(labels),
        aligned(inv_temperature),
        out,
        n,
        ranks,
        partials.stride(0),
        ignore_index,
        BLOCK=128,
    )
    return out
