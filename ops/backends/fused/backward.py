"""The backward pass of the Triton backend: sizes the slabs, and fills them one at a time."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....kernels.backward.exponentials import close_gaps, factors_of
from ....kernels.backward.slab import convert_kept, pin, recompute_slab
from ....kernels.backward.teacher_slab import StoredLogits, slab_from_logits, store_logits
from ....kernels.constants import SLOT_MULTIPLE, ceil_div, round_up, runs
from ....kernels.forward.scan import KeptExponentials, KeptExponents
from ....kernels.matmul.tiles import Tiles, target_of
from ....kernels.operands import aligned, empty_logits, empty_operand
from ....kernels.packing import Slots, pack
from ...core.bands import band_rows_of
from ...core.types import Inputs, KeptPair, LogitGrad, Options, Slab, teacher_call
from .head import Head, head_of, on_device_of, slots_for
from .layouts import Banded, Dense, band_plan
from .logit_grad import coefficients_of, fit_fp16
from .values import PinnedValues, StoredValues

SLAB_BYTES = 300 * 2**20  # twice that with a teacher
ARENA_DENSITY = 0.35  # the arena is sized for slabs whose bands keep this share of the tokens
PLAN_BYTES = 14  # of the sparse backward's tables, for each band and token


class _Size(NamedTuple):
    width: int  # of a slab, in vocabulary rows
    spare: int = 0  # rows of the arena; 0 for the exact backward


@functools.lru_cache(maxsize=1024)
def _slab_width(most: int, step: int, vocab_rows: int, h: int, tiles: Tiles, processors: int) -> int:
    """Up to `most` vocabulary rows, in multiples of `step`, such that the tiles of a slab's dW fill whole waves."""
    if vocab_rows <= most:
        return vocab_rows

    def occupancy(width: int) -> float:
        count = ceil_div(width, tiles.m) * ceil_div(h, tiles.n)
        return count / round_up(count, processors)

    widest = max(1, most // step)
    return max((n * step for n in range(widest, widest // 2, -1)), key=occupancy)


def _size(heads: list[Head], options: Options, may_skip: bool) -> _Size:
    hidden, tiles = heads[0].hidden, heads[0].tiles
    slot_count, h = round_up(len(hidden), SLOT_MULTIPLE), hidden.shape[1]
    # The final dH is made only after the slab is freed, so until then the slab can have that memory too.
    budget = SLAB_BYTES * len(heads) + (0 if options.sequence_parallel else slot_count * h * hidden.itemsize)
    row_bytes = slot_count * (hidden.itemsize + (4 * len(heads) if len(heads) > 1 else 0))  # fp32 logits of both heads
    card = h, tiles, target_of(hidden.device).processors
    if may_skip:
        band_rows = band_rows_of(options)
        bands = ceil_div(options.real_rows, band_rows)
        left = budget - PLAN_BYTES * bands * slot_count
        if left > band_rows * row_bytes:  # or else there are so many tokens that no band fits, and backward is exact
            arena_row_bytes = sum(head.hidden.shape[1] * head.hidden.itemsize for head in heads)
            fitting = left // (band_rows * row_bytes + int(ARENA_DENSITY * slot_count) * arena_row_bytes)
            width = min(max(1, fitting), bands) * band_rows
            spare = min((left - width * row_bytes) // arena_row_bytes, width // band_rows * slot_count)
            return _Size(width, max(1, spare // SLOT_MULTIPLE) * SLOT_MULTIPLE)
    return _Size(_slab_width(budget // row_bytes, tiles.n, options.real_rows, *card))


def _heads(inputs: Inputs, options: Options, with_teacher: bool) -> list[Head]:
    return [head_of(inputs, options), *([head_of(*teacher_call(inputs, options))] if with_teacher else [])]


def _live_slots(inputs: Inputs, options: Options, grad: LogitGrad) -> Slots:
    return slots_for(torch.where(grad.live, inputs.labels, options.ignore_index), inputs, options)


def band_tokens(inputs: Inputs, options: Options, grad: LogitGrad) -> Tensor | None:
    heads = _heads(inputs, options, grad.divergence is not None)
    size = _size(heads, options, grad.band_share is not None)
    if not size.spare:
        return None
    with on_device_of(inputs.hidden):
        plan = band_plan(heads[0].weight, _live_slots(inputs, options, grad), grad, options, *size)
    return plan.row[:, : inputs.token_count] >= 0


def _only_pins(inputs: Inputs, options: Options, grad: LogitGrad) -> Slab:
    head, rows = head_of(inputs, options), grad.pin_ids - options.first_id
    inside = grad.live[:, None] & (rows >= 0) & (rows < options.real_rows)
    values = PinnedValues(torch.where(inside, rows, -1), grad.pin_values, head.hidden, head.weight)
    return Slab(values, slice(0, options.real_rows))


def _from_exponentials(inputs: Inputs, options: Options, grad: LogitGrad, kept: KeptExponentials) -> Slab:
    head, (coefficients, _) = head_of(inputs, options), coefficients_of(grad, inputs)
    with on_device_of(head.hidden):
        slots = _live_slots(inputs, options, grad)
        placement = Dense([head], slots).enter(0)
        factors = factors_of(coefficients, aligned(grad.pin_values), aligned(grad.stats.log_probs), slots)
        close_gaps(kept, slots)
        packed, listing, extent = placement.hidden[0], placement.listing, slots._replace(live_count=factors.recomputed)
        recompute_slab(
            packed, head.weight, extent, coefficients, listing, head.transform, head.tiles, kept.exponentials
        )
        pin(aligned(grad.pin_ids), factors.pin, listing, options.first_id, kept.exponentials)
        scaled = pack(head.hidden, slots, may_skip=False, buffer=packed.packed, factor=factors.factor)
    values = StoredValues(
        kept.exponentials, None, placement._replace(hidden=[scaled]), head.weight, head.tiles, factors.factor
    )
    return Slab(values, slice(0, options.real_rows))


def slabs(inputs: Inputs, options: Options, grad: LogitGrad, kept: Any) -> Iterator[Slab]:
    if grad.a is None:
        yield _only_pins(inputs, options, grad)
    elif isinstance(kept, KeptExponentials):
        yield _from_exponentials(inputs, options, grad, kept)
    else:
        yield from _filled_slabs(inputs, options, grad, kept)


def _filled_slabs(inputs: Inputs, options: Options, grad: LogitGrad, kept: Any) -> Iterator[Slab]:
    grad, unscale = fit_fp16(grad) if options.dtype == torch.float16 else (grad, None)
    coefficients, divergence = coefficients_of(grad, inputs)
    pins = aligned(grad.pin_ids), aligned(grad.pin_values)
    heads = _heads(inputs, options, with_teacher=divergence is not None and kept is None)
    size = _size(heads, options, grad.band_share is not None) if kept is None else _Size(options.real_rows)
    hidden = heads[0].hidden
    with on_device_of(hidden):
        slots = _live_slots(inputs, options, grad)
        layout = Banded(heads, slots, grad, options, *size) if size.spare else Dense(heads, slots)

    shape = len(slots.token), size.width
    buffer = kept.exponents.view(options.dtype) if isinstance(kept, KeptExponents) else empty_operand(hidden, *shape)
    stored = None
    if isinstance(kept, KeptPair):
        teacher = None if divergence is None else kept.teacher.logits
        stored = StoredLogits(kept.student.logits, teacher, row_of_token=kept.student.slots.slot)
    elif len(heads) > 1:
        stored = StoredLogits(student=empty_logits(hidden, *shape), teacher=empty_logits(hidden, *shape))

    # From the end, so that the last slab is a full one: its dW has to hide the reduction of dH.
    all_rows = runs(options.real_rows, size.width)
    for slab, vocab_rows in reversed(list(enumerate(all_rows))):
        parts, width = [head.rows(vocab_rows) for head in heads], vocab_rows.stop - vocab_rows.start
        part, values = parts[0], buffer if width == size.width else buffer[:, :width]
        with on_device_of(hidden):
            placement = layout.enter(slab)
            packed, listing, extent = placement.hidden, placement.listing, placement.logits
            if isinstance(kept, KeptExponents):
                convert_kept(kept, slots, coefficients, listing, part.transform, part.tiles, values)
            elif stored is None:
                recompute_slab(
                    packed[0], part.weight, extent, coefficients, listing, part.transform, part.tiles, values
                )
            else:
                assert options.beta is not None
                if kept is None:
                    for head, states, out in zip(parts, packed, (stored.student, stored.teacher), strict=True):
                        store_logits(states, head.weight, extent, head.transform, head.tiles, out)
                slab_from_logits(stored, listing, coefficients, divergence, options.beta, options.softcap, values)
            pin(*pins, listing, options.first_id + vocab_rows.start, values)
        # The first of several slabs adds to zeros, like the others. Writing would be one more kernel to compile.
        is_only_term = len(all_rows) == 1 and not size.spare
        finished = StoredValues(values, unscale, placement._replace(hidden=packed[:1]), part.weight, part.tiles)
        yield Slab(finished, vocab_rows, opens_tokens=is_only_term, is_last=slab == 0)
