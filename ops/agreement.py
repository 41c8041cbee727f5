"""Checks that the ranks of a vocab-parallel group make the same call. Otherwise they would merge unrelated sums."""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import check_on_device
from .types import Inputs, Options

_MAY_DIFFER = ("fused", "fast_fp32", "skip_mass", "first_id", "real_rows")
_CHECKED_APART = ("vocab_size", "shard_rows")
_SAMPLED_TOKENS, _SAMPLED_COLUMNS = 64, 32
# Hidden states may differ by rounding. Unrelated ones differ by 1.4 times their norm, and so do most of their entries.
_HIDDEN_TOLERANCE = 0.25

_DISAGREE = (
    "group: the ranks disagree about this call. They may differ only in their rows of weight and bias. Is group the "
    "vocab-parallel group? Under FSDP the ranks hold different tokens: pass "
    "weight.full_tensor(grad_placements=[Partial('avg')])"
)
_UNEQUAL_SHARDS = "weight: the ranks hold different numbers of rows. Pad them to one size, and pass vocab_size"


class Signature(NamedTuple):
    """A digest of all that must be the same on every rank."""

    call: Tensor  # [1] int32: the options and shapes, but for the size of the vocabulary
    shard_rows: Tensor  # [1] int32
    tokens: Tensor  # [2] int32: a checksum of the per-token arguments, and of that size
    hidden: Tensor | None  # [heads, tokens, columns] fp32: a sample of the scored tokens' hidden states


def signature_of(inputs: Inputs, options: Options) -> Signature:
    """Computed on the device, from tensors of a few words per token."""
    labels, ids = inputs.labels, inputs.ids
    scored = labels != options.ignore_index
    # Logits that were given as `hidden` are this rank's own.
    states = [
        x for x in (None if inputs.weight is None else inputs.hidden, inputs.u, inputs.teacher_hidden) if x is not None
    ]
    shared = [value for name, value in options._asdict().items() if name not in _MAY_DIFFER + _CHECKED_APART]
    sizes = [[int(size) for size in x.shape] for x in (labels, ids, *states) if x is not None]
    call = zlib.crc32(repr((shared, sizes, inputs.bias is None, inputs.teacher_bias is None)).encode()) >> 1

    values = torch.where(scored, inputs.inv_temperature.view(torch.int32), 0).long().add_(labels, alpha=2**32 + 15)
    if ids is not None:
        values.add_(_weighted_sum(ids), alpha=2**40 + 27)
    tokens = _weighted_sum(values) + options.vocab_size

    return Signature(
        call=labels.new_full((1,), call, dtype=torch.int32),
        shard_rows=labels.new_full((1,), options.shard_rows, dtype=torch.int32),
        tokens=tokens[None].view(torch.int32),
        hidden=_sample(states, scored) if states else None,
    )


def _sample(states: list[Tensor], scored: Tensor) -> Tensor:
    """Evenly spread over the scored tokens, wherever they lie, and over the columns."""
    counts, places = scored.cumsum(0), torch.arange(_SAMPLED_TOKENS, device=scored.device)
    tokens = torch.searchsorted(counts, places * counts[-1] // _SAMPLED_TOKENS, right=True).clamp(max=len(scored) - 1)
    columns = [places[:_SAMPLED_COLUMNS] * x.shape[1] // _SAMPLED_COLUMNS for x in states]
    entries = [x.detach()[tokens[:, None], at].float() for x, at in zip(states, columns, strict=True)]
    return torch.where(scored[tokens, None], torch.stack(entries), 0)


def _weighted_sum(x: Tensor) -> Tensor:
    """Over the last dimension, with a different odd weight for each place. It may wrap around."""
    return (x * torch.arange(1, 2 * x.shape[-1], 2, device=x.device)).sum(-1)


def check_agreement(ranks: Signature) -> None:
    """Each field has a leading dimension of ranks. Every rank compares with rank 0, so all raise or none."""
    same_call = (ranks.call == ranks.call[0]).all()
    # If the calls differ, so may the sizes of what was gathered, and then the other fields mean nothing.
    check_on_device(~same_call | (ranks.shard_rows == ranks.shard_rows[0]).all(), _UNEQUAL_SHARDS)
    agree = same_call & (ranks.tokens == ranks.tokens[0]).all()
    if ranks.hidden is not None:
        gap, size = (ranks.hidden - ranks.hidden[0]).abs(), ranks.hidden.abs().maximum(ranks.hidden[0].abs())
        # An overflow is no disagreement. It shows in the outputs, for a loss scaler to deal with.
        differs = (gap > _HIDDEN_TOLERANCE * size) & gap.isfinite()
        # Counting entries, unlike a norm, is not blinded by a large channel that all tokens share.
        agree &= (2 * differs.sum(-1) <= (size != 0).sum(-1)).all()
    check_on_device(agree, _DISAGREE)
