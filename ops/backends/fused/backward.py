"""The backward pass of the Triton backend: sizes the slabs, and fills them one at a time."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....kernels.backward.slab import pin, recompute_slab
from ....kernels.backward.teacher_slab import Formula, StoredLogits, recompute_pair, slab_from_logits, store_logits
from ....kernels.constants import SLOT_MULTIPLE, ceil_div, round_up, runs
from ....kernels.matmul.gather import padding_to_gather
from ....kernels.matmul.tiles import Tiles, target_of
from ....kernels.operands import aligned, empty_logits, empty_operand
from ...core.bands import band_rows_of
from ...core.types import Inputs, LogitGrad, Options, Slab, teacher_call
from .head import Head, head_of, on_device_of, slots_for
from .kept import values_from_kept
from .layouts import Banded, Dense, Placement, band_plan
from .logit_grad import coefficients_of, fit_fp16
from .values import PinnedValues, StoredValues

SLAB_BYTES = 300 * 2**20  # twice that if both heads' logits are stored
PLAN_BYTES = 14  # of the sparse backward's tables, for each band and token


class _Size(NamedTuple):
    width: int  # of a slab, in vocabulary rows
    banded: bool = False


@functools.lru_cache(maxsize=1024)
def _slab_width(most: int, step: int, vocab_rows: int, h: int, tiles: Tiles, processors: int, enough: float) -> int:
    """Up to `most` vocabulary rows, in multiples of `step`, such that the tiles of a slab's dW fill whole waves.

    Of the widths that fill them to the share `enough`, it takes the greatest.
    """
    if vocab_rows <= most:
        return vocab_rows

    def occupancy(width: int) -> float:
        count = ceil_div(width, tiles.m) * ceil_div(h, tiles.n)
        return min(count / round_up(count, processors), enough)

    widest = max(1, most // step)
    return max((n * step for n in range(widest, widest // 2, -1)), key=occupancy)


def _stores_logits(heads: list[Head]) -> bool:
    """In backward one matmul serves both heads for any divergence, unless their dtypes differ."""
    return heads[0].hidden.dtype != heads[-1].hidden.dtype


def _size(heads: list[Head], options: Options, may_skip: bool) -> _Size:
    hidden, tiles = heads[0].hidden, heads[0].tiles
    slot_count, h = round_up(hidden.shape[0], SLOT_MULTIPLE), hidden.shape[1]
    hidden_bytes, stores = slot_count * h * hidden.itemsize, _stores_logits(heads)
    # The final dH is made only after the slab is freed, so until then the slab can have that memory too.
    budget = SLAB_BYTES * (1 + stores) + (0 if options.sequence_parallel else hidden_bytes)
    row_bytes = slot_count * (hidden.itemsize + 8 * stores)
    waves = h, tiles, target_of(hidden.device).processors
    if may_skip:
        band_rows = band_rows_of(options)
        bands = ceil_div(options.real_rows, band_rows)
        # Its matmuls gather the hidden states, so the slab can also have the place of their packed copy.
        left = budget - PLAN_BYTES * bands * slot_count + (0 if padding_to_gather(h) else hidden_bytes)
        if left >= band_rows * row_bytes:  # or else no band fits, and backward is exact
            # Full waves matter only where little is skipped. Elsewhere few slabs do.
            return _Size(_slab_width(left // row_bytes, band_rows, bands * band_rows, *waves, enough=0.9), banded=True)
    return _Size(_slab_width(budget // row_bytes, tiles.n, options.real_rows, *waves, enough=1.0))


def _heads(inputs: Inputs, options: Options, with_teacher: bool) -> list[Head]:
    return [head_of(inputs, options), *([head_of(*teacher_call(inputs, options))] if with_teacher else [])]


def band_tokens(inputs: Inputs, options: Options, grad: LogitGrad) -> Tensor | None:
    heads = _heads(inputs, options, grad.divergence is not None)
    size = _size(heads, options, grad.band_share is not None)
    if not size.banded:
        return None
    with on_device_of(inputs.hidden):
        plan = band_plan(heads[0].weight, slots_for(inputs, options, grad.live), grad, options, size.width)
    return plan.row[:, : inputs.token_count] >= 0


def _only_pins(inputs: Inputs, options: Options, grad: LogitGrad) -> Slab:
    head, rows = head_of(inputs, options), grad.pin_ids - options.first_id
    inside = grad.live[:, None] & (rows >= 0) & (rows < options.real_rows)
    values = PinnedValues(torch.where(inside, rows, -1), grad.pin_values, head.hidden, head.weight)
    return Slab(values, slice(0, options.real_rows))


def slabs(inputs: Inputs, options: Options, grad: LogitGrad, kept: Any) -> Iterator[Slab]:
    if grad.a is None:
        yield _only_pins(inputs, options, grad)
    elif kept is None:
        yield from _recomputed_slabs(inputs, options, grad)
    else:
        with on_device_of(inputs.hidden):
            slots = slots_for(inputs, options, grad.live)
            values = values_from_kept(head_of(inputs, options), slots, inputs, options, grad, kept)
        yield Slab(values, slice(0, options.real_rows))


def _fill(
    heads: list[Head], placement: Placement, formula: Formula, beta: Any, stored: StoredLogits | None, slab: Tensor
) -> None:
    """`heads` have only the slab's vocabulary rows."""
    (_, weight, transform, tiles), hidden, extent = heads[0], placement.hidden, placement.logits
    if len(heads) == 1:
        recompute_slab(hidden[0], weight, extent, formula.coefficients, formula.listing, transform, tiles, slab)
    elif stored is None:
        weights, transforms = [x.weight for x in heads], [x.transform for x in heads]
        recompute_pair(hidden, weights, transforms, extent, formula, beta, tiles, slab)
    else:
        for head, states, out in zip(heads, hidden, (stored.student, stored.teacher), strict=True):
            store_logits(states, head.weight, extent, head.transform, head.tiles, out)
        slab_from_logits(stored, formula, beta, transform.softcap, slab)


def _recomputed_slabs(inputs: Inputs, options: Options, grad: LogitGrad) -> Iterator[Slab]:
    grad, unscale = fit_fp16(grad, options)
    coefficients, divergence = coefficients_of(grad, inputs, options)
    pins = aligned(grad.pin_ids), aligned(grad.pin_values)
    heads = _heads(inputs, options, with_teacher=divergence is not None)
    size, hidden = _size(heads, options, grad.band_share is not None), heads[0].hidden
    with on_device_of(hidden):
        slots = slots_for(inputs, options, grad.live)
        layout = Banded(heads, slots, grad, options, size.width) if size.banded else Dense(heads, slots)

    shape = slots.token.shape[0], size.width
    buffer = empty_operand(hidden, *shape)
    stored = StoredLogits(*(empty_logits(hidden, *shape) for _ in heads)) if _stores_logits(heads) else None

    # From the end, so that the last slab is a full one: its dW has to hide the reduction of dH.
    all_rows = runs(options.real_rows, size.width)
    for slab, vocab_rows in reversed(list(enumerate(all_rows))):
        parts, width = [head.rows(vocab_rows) for head in heads], vocab_rows.stop - vocab_rows.start
        values, placement = buffer if width == size.width else buffer[:, :width], layout.enter(slab)
        with on_device_of(hidden):
            _fill(parts, placement, Formula(coefficients, divergence, placement.listing), options.beta, stored, values)
            pin(*pins, placement.listing, options.first_id + vocab_rows.start, values)
        # The first of several slabs adds to zeros, like the others. Writing would be one more kernel to compile.
        is_only_term = len(all_rows) == 1 and not size.banded
        finished = StoredValues(values, unscale, placement, parts[0].weight, parts[0].tiles)
        yield Slab(finished, vocab_rows, opens_tokens=is_only_term, is_last=slab == 0)
