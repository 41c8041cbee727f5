"""The backward pass of the plain-PyTorch backend. Each block of the forward pass becomes a slab."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ....kernels.constants import MIN_EXPONENT, runs
from ...core.bands import band_rows_of, choose_bands
from ...core.logit_grad import divergence_part, softcap_slope
from ...core.types import Inputs, KeptPair, LogitGrad, Options, Slab, teacher_call
from . import blocks
from .values import DenseValues, PinnedValues


def band_tokens(inputs: Inputs, options: Options, grad: LogitGrad) -> Tensor | None:
    return None if grad.band_share is None else choose_bands(grad, options)


def _dense_part(
    x: Tensor, y: Tensor | None, tokens: Tensor, inputs: Inputs, options: Options, grad: LogitGrad
) -> Tensor:
    """The logit gradient of a block, away from the pins. x is the student's logits, and y the teacher's."""
    assert grad.a is not None
    d = ((x - grad.stats.maximum[tokens, None]) * inputs.inv_temperature[tokens, None]).clamp(MIN_EXPONENT, 0)
    dx = d.exp() * (grad.a[tokens, None] if grad.b is None else grad.a[tokens, None] + grad.b[tokens, None] * d)
    if grad.c is not None:
        dx += grad.c[tokens, None]
    if grad.divergence is not None and y is not None:
        dx += divergence_part(x, y, tokens, grad.stats, grad.divergence, inputs, options)
    return dx if options.softcap is None else dx * softcap_slope(x, options.softcap)


def _pinned(dx: Tensor, tokens: Tensor, vocab_rows: slice, options: Options, grad: LogitGrad) -> Tensor:
    """`dx` with the pins written over it. A spare column takes those that lie elsewhere."""
    place, inside = blocks.locate(grad.pin_ids[tokens], vocab_rows, options)
    padded = torch.nn.functional.pad(dx, (0, 1))
    return padded.scatter_(1, torch.where(inside, place, dx.shape[1]), grad.pin_values[tokens])[:, :-1]


def _from_kept(inputs: Inputs, options: Options, grad: LogitGrad, kept: Tensor | KeptPair) -> Slab:
    """Overwrites the student's kept logits. A live token's new row is never after its old one."""
    student, teacher = kept if isinstance(kept, KeptPair) else (kept, None)
    live, all_rows = grad.live.nonzero()[:, 0], slice(0, options.real_rows)
    for block in runs(len(live), blocks.BLOCK_TOKENS):
        tokens = live[block]
        for rows in runs(options.real_rows, blocks.BLOCK_ROWS):
            x, y = student[tokens, rows], None if teacher is None else teacher[tokens, rows]
            dx = torch.zeros_like(x) if grad.a is None else _dense_part(x, y, tokens, inputs, options, grad)
            student[block, rows] = _pinned(dx, tokens, rows, options, grad)
    values = DenseValues(student[: len(live)], live, all_rows, inputs.hidden, inputs.weight, options.dtype)
    return Slab(values, all_rows)


def _block_values(
    block: Tensor, vocab_rows: slice, inputs: Inputs, options: Options, grad: LogitGrad, bands: Tensor | None
) -> DenseValues | PinnedValues:
    is_live, is_kept = grad.live[block], None
    if bands is not None:
        band_of_row = torch.arange(vocab_rows.start, vocab_rows.stop, device=block.device) // band_rows_of(options)
        is_kept = bands.T[block][:, band_of_row]
        is_live = is_kept.any(1)
    tokens = block[is_live]
    if grad.a is None and inputs.weight is not None:
        place, inside = blocks.locate(grad.pin_ids[tokens], vocab_rows, options)
        pins = grad.pin_values[tokens][inside], tokens[:, None].expand(inside.shape)[inside], place[inside]
        return PinnedValues(*pins, inputs.hidden, inputs.weight[vocab_rows], options.dtype)

    if grad.a is None or not len(tokens):
        dx = grad.pin_values.new_zeros(len(tokens), vocab_rows.stop - vocab_rows.start)
    else:
        x = blocks.logits(block, vocab_rows, inputs, options)[is_live]
        y = (
            None
            if grad.divergence is None
            else blocks.logits(block, vocab_rows, *teacher_call(inputs, options))[is_live]
        )
        dx = _dense_part(x, y, tokens, inputs, options, grad)
    if is_kept is not None:
        dx.masked_fill_(~is_kept[is_live], 0)
    values = _pinned(dx, tokens, vocab_rows, options, grad)
    return DenseValues(values, tokens, vocab_rows, inputs.hidden, inputs.weight, options.dtype)


def slabs(inputs: Inputs, options: Options, grad: LogitGrad, kept: Any) -> Iterator[Slab]:
    if kept is not None:
        yield _from_kept(inputs, options, grad, kept)
        return
    bands = band_tokens(inputs, options, grad)
    # Without a live token one empty block remains, whose slabs write zeros to dW.
    token_blocks = [x for x in blocks.token_blocks(inputs, options) if grad.live[x].any()] or [inputs.labels[:0]]
    row_runs = runs(options.real_rows, blocks.BLOCK_ROWS)
    for vocab_rows in row_runs:
        for block in token_blocks:
            yield Slab(
                _block_values(block, vocab_rows, inputs, options, grad, bands),
                vocab_rows,
                opens_tokens=vocab_rows is row_runs[0],
                closes_rows=block is token_blocks[-1],
                is_last=vocab_rows is row_runs[-1] and block is token_blocks[-1],
            )


def joined_slab(inputs: Inputs, options: Options) -> None:
    """This backend multiplies out each chunk's slab on its own."""
