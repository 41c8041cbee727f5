"""Lays the sparse backward out on the device: each band's list of live tokens, and the work lists of its three matmuls.

A slab is a run of bands. Each band packs its own tokens into the first rows of its columns of the slab, and the matmuls
gather their hidden states by its list. A band that keeps every live token is *whole*. If all the bands of a slab are,
its matmuls follow the schedule of the exact backward.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import MAX_BANDS, SLOT_MULTIPLE, BandRule, ceil_div
from ..launcher import Launcher
from ..matmul.work_list import STRIP_ROWS, Strip, empty_work_lists, write_header, write_strips, write_whole
from ..packing import Slots

_MAX_BANDS = tl.constexpr(MAX_BANDS)
_RUN_ROWS = tl.constexpr(16384)  # a longer K would leave a small batch with too few tiles of dH


class BandLists(NamedTuple):
    token: Tensor  # [bands, slots] int32: the token in each row of a band, then -1
    row: Tensor  # [bands, slots] int32: each token's row in a band, or -1
    logits: Tensor  # a work list for each slab
    hidden_grad: Tensor  # likewise
    weight_grad: Tensor


@triton.jit
def _list_tokens(
    keep: tl.tensor,
    is_whole: tl.tensor,
    slot_of: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    count = 0
    for start in range(0, n, BLOCK):
        token = start + tl.arange(0, BLOCK)
        live = tl.load(slot_of + token, mask=token < n, other=-1) >= 0
        kept = live & (tl.load(keep + token, mask=token < n, other=0).to(tl.int32) + is_whole > 0)
        row = count + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(rows + token, tl.where(kept, row, -1), mask=token < n)
        tl.store(tokens + row, token, mask=kept)
        count += tl.sum(kept.to(tl.int32), 0)
    slot_count = tl.cdiv(n, STRIP_ROWS) * STRIP_ROWS
    for start in range(count, slot_count, BLOCK):
        tl.store(tokens + start + tl.arange(0, BLOCK), -1, mask=start + tl.arange(0, BLOCK) < slot_count)


@triton.jit
def _sum_where(x: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, x.to(tl.int32), 0), 0)


@triton.jit(do_not_specialize=["n", "vocab_rows", "h", "slab_bands"])
def _list_bands(
    keep: tl.tensor,
    kept_counts: tl.tensor,
    slots: Slots,
    rule: BandRule,
    out: BandLists,
    logits_stride: int,
    weight_grad_stride: int,
    slot_count: int,
    n: tl.int32,
    vocab_rows: tl.int32,
    h: tl.int32,
    slab_bands: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    band, band_rows = tl.program_id(0), rule.band_rows
    slab, place = band // slab_bands, band % slab_bands
    first_column = place * band_rows
    slab_rows = tl.minimum(slab_bands * band_rows, vocab_rows - slab * slab_bands * band_rows)

    # Where this band's strips go depends on the other bands of its slab.
    places, live_count = tl.arange(0, _MAX_BANDS), tl.load(slots.live_count)
    exists, before, here = places * band_rows < slab_rows, places < place, places == place
    counts = tl.load(kept_counts + slab * slab_bands + places, mask=exists, other=0)
    whole = exists & (counts >= live_count * rule.break_even)  # too few tokens skip it
    counts = tl.where(whole, live_count, counts)
    strips = tl.cdiv(counts, STRIP_ROWS)
    is_whole, count, strip_count = _sum_where(whole, here), _sum_where(counts, here), _sum_where(strips, here)
    first_listed = place * slot_count  # where this band's tokens start, in the lists of its slab

    # Whole bands that follow each other have the same tokens, so the first of such a run computes dH for all of it.
    after_whole = tl.max((whole[None, :] & (places[None, :] == places[:, None] - 1)).to(tl.int32), 1) > 0
    opens_run = ~(whole & after_whole) | (places % tl.cdiv(_RUN_ROWS, band_rows) == 0)
    run_stop = tl.min(tl.where((places > place) & opens_run, places, _MAX_BANDS), 0)
    run_rows = tl.minimum(run_stop * band_rows, slab_rows) - first_column
    first_of_run, run_strips = _sum_where(strips, before & opens_run), _sum_where(strips, here & opens_run)

    logits, weight_grad = out.logits + slab * logits_stride, out.weight_grad + slab * weight_grad_stride
    hidden_grad = out.hidden_grad + slab * logits_stride
    if (place == 0) & (_sum_where(whole, exists) == _sum_where(exists, exists)):
        write_whole(logits, live_count)
        write_whole(hidden_grad, live_count)
        write_whole(weight_grad, live_count)
    elif place == 0:
        write_header(logits, tl.sum(strips, 0), band_rows)
        write_header(hidden_grad, _sum_where(strips, opens_run), h)
        write_header(weight_grad, tl.cdiv(slab_rows, STRIP_ROWS), h)
    first_strip = _sum_where(strips, before)
    for start in range(0, strip_count, 128):
        index = start + tl.arange(0, 128)
        row = index * STRIP_ROWS
        # The logits' K is left to the launch: a student and its teacher share this list, and differ in H.
        strip = Strip(row=row, column=first_column, a_row=first_listed + row, a_k=0, b_k=0, k=2**30, after=0)
        write_strips(logits, first_strip + index, strip, index < strip_count)
        # A row of dH is a place in the slab's lists of tokens. Two runs may have the same token, so they add in order.
        listed, k = first_listed + row, first_column
        strip = Strip(row=listed, column=0, a_row=row, a_k=k, b_k=k, k=run_rows, after=first_of_run)
        write_strips(hidden_grad, first_of_run + index, strip, index < run_strips)
    for start in range(first_column, first_column + band_rows, 128 * STRIP_ROWS):
        vocab_row, b_k = start + tl.arange(0, 128) * STRIP_ROWS, tl.where(count == 0, 0, first_listed)
        strip = Strip(row=vocab_row, column=0, a_row=vocab_row, a_k=0, b_k=b_k, k=count, after=0)
        write_strips(weight_grad, vocab_row // STRIP_ROWS, strip, vocab_row < first_column + band_rows)

    tokens, rows = out.token + band * slot_count, out.row + band * slot_count
    _list_tokens(keep + band.to(tl.int64) * n, is_whole, slots.slot, tokens, rows, n, BLOCK)


def list_bands(
    launch: Launcher, keep: Tensor, slots: Slots, rule: BandRule, slab_bands: int, vocab_rows: int, h: int
) -> BandLists:
    """`keep` is [bands, N], and true for live tokens only."""
    bands, n = keep.shape
    slabs, slot_count = ceil_div(bands, slab_bands), slots.token.shape[0]
    counts = keep.sum(1, dtype=torch.int32)
    out = BandLists(
        token=counts.new_empty(bands, slot_count),
        row=counts.new_empty(bands, slot_count),
        logits=empty_work_lists(counts, slabs, slab_bands * slot_count // SLOT_MULTIPLE),
        hidden_grad=empty_work_lists(counts, slabs, slab_bands * slot_count // SLOT_MULTIPLE),
        weight_grad=empty_work_lists(counts, slabs, slab_bands * rule.band_rows // SLOT_MULTIPLE),
    )
    sizes = out.logits.stride(0), out.weight_grad.stride(0), slot_count, n, vocab_rows, h, slab_bands
    launch(_list_bands, (bands,), keep, counts, slots, rule, out, *sizes, BLOCK=2048, num_warps=16)
    return out
