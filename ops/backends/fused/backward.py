"""The backward pass of the Triton backend: sizes the slabs, and fills them one at a time."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....kernels.backward.coefficients import Coefficients
from ....kernels.backward.slab import convert_kept, recompute_slab
from ....kernels.backward.teacher_slab import DivergenceCoefficients, StoredLogits, slab_from_logits, store_logits
from ....kernels.constants import SLOT_MULTIPLE, ceil_div, round_up, runs
from ....kernels.forward.scan import KeptExponents
from ....kernels.matmul.tiles import Tiles, target_of
from ....kernels.operands import empty_logits, empty_operand
from ....kernels.packing import Slots
from ...core.bands import band_rows_of, choose_bands
from ...core.types import Inputs, KeptPair, LogitGrad, Options, Slab, teacher_call
from .head import Head, head_of, on_device_of, slots_for
from .layouts import Banded, Dense, fit_arena
from .values import PinnedValues

SLAB_BYTES = 300 * 2**20  # twice that with a teacher
ARENA_DENSITY = 0.35  # the arena is sized for slabs whose bands keep this share of the tokens
PLAN_BYTES = 12  # of the sparse backward's tables, for each band and token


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
            width = _slab_width(max(1, fitting) * band_rows, band_rows, bands * band_rows, *card)
            spare = min((left - width * row_bytes) // arena_row_bytes, width // band_rows * slot_count)
            return _Size(width, max(1, spare // SLOT_MULTIPLE) * SLOT_MULTIPLE)
    return _Size(_slab_width(budget // row_bytes, tiles.n, options.real_rows, *card))


def _heads(inputs: Inputs, options: Options, with_teacher: bool) -> list[Head]:
    return [head_of(inputs, options), *([head_of(*teacher_call(inputs, options))] if with_teacher else [])]


def _kept_bands(size: _Size, options: Options, grad: LogitGrad) -> Tensor:
    return fit_arena(choose_bands(grad, options), grad.live, size.width // band_rows_of(options), size.spare)


def band_tokens(inputs: Inputs, options: Options, grad: LogitGrad) -> Tensor | None:
    size = _size(_heads(inputs, options, grad.divergence is not None), options, grad.band_share is not None)
    return _kept_bands(size, options, grad) if size.spare else None


def _fit_fp16(grad: LogitGrad) -> tuple[LogitGrad, Tensor]:
    """Scales the gradient by a power of two to just under fp16's largest number, and returns the inverse."""
    assert grad.a is not None
    pins = torch.where(grad.pin_ids >= 0, grad.pin_values, 0).abs().amax(1)
    # Off the label, exp(d) ≤ (1 − p) / p and exp(d)·|d| ≤ ent·Z. The floors keep the scaled a and b finite.
    stats = grad.stats
    peak = (-stats.log_probs).expm1().clamp(2**-100, 1)
    dense = grad.a.abs() * peak
    if grad.b is not None:
        spread = torch.minimum(peak * (1 - peak.log()), stats.entropy * stats.log_sum.exp())
        dense = dense + grad.b.abs() * spread.clamp(min=2**-94)
    if grad.c is not None:
        dense = dense + grad.c.abs()
    divergence = grad.divergence
    if divergence is not None:
        # |p·r| is at most the KL's term plus |p − q|, which Pinsker's inequality bounds. The floor covers rounding.
        kls = divergence.kls
        term = 2 * kls.student + (kls.student + kls.teacher).sqrt().clamp(2**-12, 1)
        dense = dense + torch.where(divergence.weight == 0, 0, divergence.weight.abs() * term)
    bound = torch.maximum(pins, dense)
    largest = torch.where(grad.live, bound.nan_to_num(0, 0), 0).amax()
    unscale = torch.exp2(largest.log2().ceil().clamp(min=-100) - 15)
    if divergence is not None:
        grad = grad._replace(divergence=divergence._replace(weight=divergence.weight / unscale))
    linear = {name: getattr(grad, name) for name in ("a", "b", "c", "pin_values")}
    return grad._replace(**{name: x / unscale for name, x in linear.items() if x is not None}), unscale


def _arranged(layout: Dense | Banded, **by_token: Tensor | None) -> dict[str, Tensor]:
    given = {name: x for name, x in by_token.items() if x is not None}
    return dict(zip(given, layout.arrange(list(given.values())), strict=True))


def _coefficients(
    layout: Dense | Banded, slots: Slots, listed: bool, inputs: Inputs, grad: LogitGrad
) -> tuple[Coefficients, DivergenceCoefficients | None]:
    rate = inputs.inv_temperature * math.log2(math.e) if listed else None  # with the bits of `slots.rate`
    arranged = _arranged(layout, rate=rate, maximum=grad.stats.maximum, a=grad.a, b=grad.b, c=grad.c)
    coefficients = Coefficients(**{"rate": slots.rate} | arranged)
    if grad.divergence is None:
        return coefficients, None
    arranged = _arranged(
        layout,
        weight=grad.divergence.weight,
        student_kl=grad.divergence.kls.student,
        student_log_sum=grad.stats.log_sum,
        teacher_maximum=grad.divergence.teacher.maximum,
        teacher_log_sum=grad.divergence.teacher.log_sum,
    )
    return coefficients, DivergenceCoefficients(**arranged)


def _only_pins(inputs: Inputs, options: Options, grad: LogitGrad) -> Slab:
    head, rows = head_of(inputs, options), grad.pin_ids - options.first_id
    inside = grad.live[:, None] & (rows >= 0) & (rows < options.real_rows)
    values = PinnedValues(torch.where(inside, rows, -1), grad.pin_values, head.hidden, head.weight)
    return Slab(values, slice(0, options.real_rows))


def slabs(inputs: Inputs, options: Options, grad: LogitGrad, kept: Any) -> Iterator[Slab]:
    if grad.a is None:
        yield _only_pins(inputs, options, grad)
        return
    grad, unscale = _fit_fp16(grad) if options.dtype == torch.float16 else (grad, None)
    heads = _heads(inputs, options, with_teacher=grad.divergence is not None and kept is None)
    size = _size(heads, options, grad.band_share is not None) if kept is None else _Size(options.real_rows)
    from_logits = isinstance(kept, KeptPair) or len(heads) > 1
    hidden = heads[0].hidden
    with on_device_of(hidden):
        slots = slots_for(torch.where(grad.live, inputs.labels, options.ignore_index), inputs, options)
        layout: Dense | Banded
        if size.spare:
            layout = Banded(heads, slots, grad, options, _kept_bands(size, options, grad), size.width, size.spare)
        else:
            layout = Dense(heads, slots, grad, options.first_id, listed=from_logits)
        coefficients, divergence = _coefficients(layout, slots, from_logits or size.spare > 0, inputs, grad)

    shape = len(slots.token), size.width
    buffer = kept.exponents.view(options.dtype) if isinstance(kept, KeptExponents) else empty_operand(hidden, *shape)
    stored = None
    if isinstance(kept, KeptPair):
        teacher = None if divergence is None else kept.teacher.logits
        stored = StoredLogits(kept.student.logits, teacher, row_of_token=kept.student.slots.slot)
    elif from_logits:
        stored = StoredLogits(student=empty_logits(hidden, *shape), teacher=empty_logits(hidden, *shape))

    # From the end, so that the last slab is a full one: its dW has to hide the reduction of dH.
    order = runs(options.real_rows, size.width)[::-1]
    for vocab_rows in order:
        parts = [head.rows(vocab_rows) for head in heads]
        part, values = parts[0], buffer[:, : vocab_rows.stop - vocab_rows.start]
        with on_device_of(hidden):
            packed, extent, listing = layout.enter(vocab_rows)
            if isinstance(kept, KeptExponents):
                convert_kept(kept, slots, coefficients, part.transform, part.tiles, values)
            elif stored is None:
                recompute_slab(
                    packed[0], part.weight, extent, coefficients, listing, part.transform, part.tiles, values
                )
            else:
                assert listing is not None and options.beta is not None
                if kept is None:
                    for head, states, out in zip(parts, packed, (stored.student, stored.teacher), strict=True):
                        store_logits(states, head.weight, extent, head.transform, head.tiles, out)
                slab_from_logits(stored, listing, coefficients, divergence, options.beta, options.softcap, values)
            finished = layout.finish(values, unscale, vocab_rows, part)
        opens_tokens = vocab_rows is order[0] and not layout.always_adds
        yield Slab(finished, vocab_rows, opens_tokens=opens_tokens, is_last=vocab_rows is order[-1])
