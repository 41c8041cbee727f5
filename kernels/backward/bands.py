"""Plans the sparse backward on the device: each band's list of live tokens, and the work lists of its three matmuls.

A slab is a run of bands. Each band packs its own tokens into the first rows of its columns of the slab. Their hidden
states lie in one buffer, the *arena*. Its first `slots` rows hold all the live tokens, and serve every band that keeps
them all (a *whole* band). The rest is refilled for each slab, with the tokens of that slab's other bands.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import MAX_BANDS, SLOT_MULTIPLE, ceil_div, round_up
from ..matmul.work_list import STRIP_ROWS, Strip, empty_work_lists, write_header, write_strips
from ..numerics import narrow
from ..operands import aligned, on_grid

_MAX_BANDS = tl.constexpr(MAX_BANDS)


class BandPlan(NamedTuple):
    token: Any  # [bands, slots] int32: the token in each row of a band, then -1
    arena_token: Any  # [slabs, spare rows of the arena] int32
    arena_count: Any  # [slabs, 4] int32, so that each row is aligned; the first column says how many of those are used
    logits: Any  # a work list for each slab
    weight_grad: Any  # likewise
    hidden_grad: Any  # one for each band: two bands may add to one token, so they cannot share a launch


@triton.jit
def _list_tokens(
    keep: tl.tensor, tokens: tl.tensor, arena_tokens: tl.tensor, spare: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Lists a band's tokens, and again for its `spare` rows of the arena. A whole band has none of those."""
    count, last = 0, 0
    for start in range(0, n, BLOCK):
        token = start + tl.arange(0, BLOCK)
        kept = tl.load(keep + token, mask=token < n, other=0) != 0
        row = count + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(tokens + row, token, mask=kept)
        tl.store(arena_tokens + row, token, mask=kept & (row < spare))
        count += tl.sum(kept.to(tl.int32), 0)
        last = tl.maximum(last, tl.max(tl.where(kept, token, 0), 0))
    # The rest of the last tile has no gradient, but its hidden states must be finite, as a live token's are.
    padding = count + tl.arange(0, STRIP_ROWS)
    tl.store(arena_tokens + padding, last, mask=padding < spare)


@triton.jit(do_not_specialize=["n", "vocab_rows", "h", "slab_bands"])
def _plan(
    keep: tl.tensor,
    counts: tl.tensor,
    live_count: tl.tensor,
    plan: BandPlan,
    strides: BandPlan,
    n: tl.int32,
    vocab_rows: tl.int32,
    h: tl.int32,
    slab_bands: tl.int32,
    band_rows: int,
    BLOCK: tl.constexpr,
) -> None:
    band, slot_count = tl.program_id(0), strides.token
    slab, place = band // slab_bands, band % slab_bands
    first_column = place * band_rows
    slab_rows = tl.minimum(slab_bands * band_rows, vocab_rows - slab * slab_bands * band_rows)

    # Where this band's strips and hidden states go depends on the bands before it in its slab.
    places = tl.arange(0, _MAX_BANDS)
    exists = places * band_rows < slab_rows
    all_counts = tl.load(counts + slab * slab_bands + places, mask=exists, other=0)
    all_whole = exists & (all_counts == tl.load(live_count))
    all_strips = tl.cdiv(all_counts, STRIP_ROWS)
    all_spare = tl.where(all_whole, 0, all_strips * STRIP_ROWS)
    count = tl.load(counts + band)
    is_whole, strips = count == tl.load(live_count), tl.cdiv(count, STRIP_ROWS)
    first_strip = tl.sum(tl.where(places < place, all_strips, 0), 0)
    first_spare = tl.sum(tl.where(places < place, all_spare, 0), 0)
    arena_row = tl.where(is_whole | (count == 0), 0, slot_count + first_spare)

    # Whole bands that follow each other have the same tokens, so the first computes dH for all of them.
    follows_whole = tl.max((all_whole & (places == place - 1)).to(tl.int32), 0) > 0
    next_not_whole = tl.min(tl.where((places > place) & ~all_whole, places, _MAX_BANDS), 0)
    run_stop = tl.where(is_whole, next_not_whole, place + 1)
    run_rows = tl.minimum(run_stop * band_rows, slab_rows) - first_column

    logits, weight_grad = plan.logits + slab * strides.logits, plan.weight_grad + slab * strides.weight_grad
    hidden_grad = plan.hidden_grad + band * strides.hidden_grad
    write_header(hidden_grad, tl.where(is_whole & follows_whole, 0, strips), h)
    if place == 0:
        write_header(logits, tl.sum(all_strips, 0), band_rows)
        write_header(weight_grad, tl.cdiv(slab_rows, STRIP_ROWS), h)
        tl.store(plan.arena_count + slab * strides.arena_count, tl.sum(all_spare, 0))
    for start in range(0, strips, 128):
        index = start + tl.arange(0, 128)
        row = index * STRIP_ROWS
        # The logits' K is left to the launch: a student and its teacher share this list, and differ in H.
        strip = Strip(row=row, column=first_column, a_row=arena_row + row, a_k=0, b_k=0, k=2**30)
        write_strips(logits, first_strip + index, strip, index < strips)
        strip = Strip(row=row, column=0, a_row=row, a_k=first_column, b_k=first_column, k=run_rows)
        write_strips(hidden_grad, index, strip, index < strips)
    for start in range(first_column, first_column + band_rows, 128 * STRIP_ROWS):
        vocab_row = start + tl.arange(0, 128) * STRIP_ROWS
        strip = Strip(row=vocab_row, column=0, a_row=vocab_row, a_k=0, b_k=arena_row, k=count)
        write_strips(weight_grad, vocab_row // STRIP_ROWS, strip, vocab_row < first_column + band_rows)

    arena_tokens = plan.arena_token + slab * strides.arena_token + first_spare
    spare = tl.where(is_whole, 0, strips * STRIP_ROWS)
    _list_tokens(keep + band.to(tl.int64) * n, plan.token + band * slot_count, arena_tokens, spare, n, BLOCK)


def plan_bands(
    keep: Tensor, live_count: Tensor, weight: Tensor, band_rows: int, slab_bands: int, spare: int
) -> BandPlan:
    """`keep` is [bands, N], and true for live tokens only. A slab's bands that are not whole must fit `spare` rows."""
    bands, n = keep.shape
    slabs, slot_count = ceil_div(bands, slab_bands), round_up(n, SLOT_MULTIPLE)
    counts = keep.sum(1, dtype=torch.int32)
    plan = BandPlan(
        token=counts.new_full((bands, slot_count), -1),
        arena_token=counts.new_empty(slabs, spare),
        arena_count=counts.new_empty(slabs, 4),
        logits=empty_work_lists(counts, slabs, slab_bands * slot_count // SLOT_MULTIPLE),
        weight_grad=empty_work_lists(counts, slabs, slab_bands * band_rows // SLOT_MULTIPLE),
        hidden_grad=empty_work_lists(counts, bands, slot_count // SLOT_MULTIPLE),
    )
    strides = BandPlan(*(x.stride(0) for x in plan))
    vocab_rows, h = weight.shape
    on_grid(_plan, (bands,))(
        aligned(keep),
        counts,
        live_count,
        plan,
        strides,
        n,
        vocab_rows,
        h,
        slab_bands,
        band_rows,
        BLOCK=1024,
        num_warps=8,
    )
    return plan


@triton.jit(do_not_specialize=["first_id", "vocab_rows", "count"])
def _pin(
    ids: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    slab: tl.tensor,
    first_id: tl.int32,
    vocab_rows: tl.int32,
    count: tl.int64,
    stride: int,
    BLOCK: tl.constexpr,
) -> None:
    pin = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column = tl.load(ids + pin, mask=pin < count, other=-1) - first_id
    row = tl.load(rows + pin, mask=pin < count, other=-1)
    inside = (row >= 0) & (column >= 0) & (column < vocab_rows)
    value = narrow(tl.load(values + pin, mask=inside), slab.dtype.element_ty)
    tl.store(slab + row.to(tl.int64) * stride + column, value, mask=inside)


def pin_in_bands(ids: Tensor, values: Tensor, rows: Tensor, first_id: int, slab: Tensor) -> None:
    """As `slab.pin`, where `rows` gives each pin's row in its band, or -1 if its token is not live."""
    on_grid(_pin, (ceil_div(ids.numel(), 512),))(
        ids, values, rows, slab, first_id, slab.shape[1], ids.numel(), slab.stride(0), BLOCK=512
    )
