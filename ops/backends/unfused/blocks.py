"""Cuts a call into blocks, and makes the logits of one."""

import contextlib

import torch
from torch import Tensor

from ....kernels.constants import ABSENT, runs
from ...core.chunks import forward_chunks
from ...core.types import Inputs, Options

BLOCK_TOKENS = 1024
BLOCK_ROWS = 2048  # of the vocabulary
BLOCK_HIDDEN = 2048  # bounds the fp32 copies of the operands


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """With fp32 sums and an fp32 result, whatever autocast says."""
    has_autocast = torch.amp.is_autocast_available(a.device.type)
    with torch.autocast(a.device.type, enabled=False) if has_autocast else contextlib.nullcontext():
        return a.float() @ b.float()


def token_blocks(inputs: Inputs, options: Options, kept: bool = False) -> list[Tensor]:
    """The scored tokens. Both passes must use these blocks: a matmul of another shape gives logits with other last
    bits, and a low temperature or `logit_dtype` magnifies those into a wrong probability."""
    is_scored = inputs.labels != options.ignore_index
    chunks = (is_scored[chunk].nonzero()[:, 0] + chunk.start for chunk in forward_chunks(inputs, options, kept))
    return [block for scored in chunks for block in scored.split(BLOCK_TOKENS) if len(block)]


def transform(raw: Tensor, vocab_rows: slice | Tensor, inputs: Inputs, options: Options) -> Tensor:
    x = raw
    if inputs.weight is not None:
        x = x + x * 0  # turns inf into NaN, so that softcap or a -inf bias cannot hide an overflow
    if inputs.bias is not None:
        x = x + inputs.bias[vocab_rows].float()
    if options.logit_dtype is not None:
        x = x.to(options.logit_dtype).float()
    x = x * options.logit_scale
    if options.softcap is not None:
        x = options.softcap * torch.tanh(x / options.softcap)
    return x.clamp(min=ABSENT)


def logits(tokens: Tensor, vocab_rows: slice, inputs: Inputs, options: Options) -> Tensor:
    if inputs.weight is None:
        return transform(inputs.hidden[tokens, vocab_rows].float(), vocab_rows, inputs, options)
    raw = inputs.inv_temperature.new_zeros(len(tokens), vocab_rows.stop - vocab_rows.start)
    for k in runs(inputs.hidden.shape[1], BLOCK_HIDDEN):
        raw += matmul(inputs.hidden[tokens, k].to(options.dtype), inputs.weight[vocab_rows, k].to(options.dtype).T)
    return transform(raw, vocab_rows, inputs, options)


def locate(ids: Tensor, vocab_rows: slice, options: Options) -> tuple[Tensor, Tensor]:
    """Each id's place among `vocab_rows` (0 if it has none), and whether it has one."""
    place = ids - (options.first_id + vocab_rows.start)
    inside = (ids >= 0) & (place >= 0) & (place < vocab_rows.stop - vocab_rows.start)
    return torch.where(inside, place, 0), inside
