"""Merges the statistics of all ranks into the outputs of the forward pass."""

import torch
from torch import Tensor

from ...kernels.constants import ABSENT, ceil_div
from ...kernels.statistics import KLs, PartialSums, TokenStats
from ..backends.choice import get_backend
from .bands import band_rows_of
from .shard_stats import merge_top, restore_infinity
from .types import Inputs, Options, Outputs, ShardStats


def merge_ranks(own: ShardStats, ranks: ShardStats, inputs: Inputs, options: Options) -> Outputs:
    """`ranks` is every rank's `own`, with a leading dimension of ranks."""
    # One rank owns each id and the others hold 0, so this sum is exact.
    picked = None if ranks.picked is None else ranks.picked.sum(0)
    if options.dense:
        stats = get_backend(options).token_stats(ranks.sums, inputs, options)
    else:
        assert picked is not None
        stats = _label_logit_alone(picked[:, 0], inputs, options)
    outputs = _outputs(stats, inputs, options)._replace(picked=picked)

    if options.top_k:
        logits, ids = merge_top(ranks.top_logits.unbind(), ranks.top_ids.unbind(), options.top_k)
        unscored = (inputs.labels == options.ignore_index)[:, None]
        outputs = outputs._replace(
            top_logits=restore_infinity(logits).masked_fill(unscored, 0), top_ids=ids.masked_fill(unscored, 0)
        )
    if own.band_mass is not None:
        outputs = outputs._replace(band_share=_band_share(own, ranks, inputs, options))
    return outputs


def _band_share(own: ShardStats, ranks: ShardStats, inputs: Inputs, options: Options) -> Tensor:
    """The sums leave the label out, so this is accurate however close its probability is to 1."""
    everyone = PartialSums(*ranks.sums.unbind(1))
    top = everyone.m.amax(0)
    total = (((everyone.m - top) * inputs.inv_temperature).exp() * everyone.s).sum(0)
    weight = ((PartialSums(*own.sums.unbind()).m - top) * inputs.inv_temperature).exp() / total
    return torch.where(inputs.labels != options.ignore_index, own.band_mass * weight, 0)


def empty_outputs(inputs: Inputs, options: Options) -> Outputs:
    """Unwritten tensors of the shapes that the forward pass returns."""
    n, new = inputs.token_count, inputs.inv_temperature.new_empty
    bands = ceil_div(options.real_rows, band_rows_of(options)) if options.skip_mass else 0
    outputs = _outputs(new(len(TokenStats._fields), n), inputs, options)._replace(
        picked=None if inputs.ids is None else new(inputs.ids.shape),
        top_logits=new(n, options.top_k) if options.top_k else None,
        top_ids=new(n, options.top_k, dtype=torch.int32) if options.top_k else None,
        band_share=new(bands, n) if bands else None,
    )
    if options.beta is None:
        return outputs
    return outputs._replace(
        divergence=new(n),
        kls=new(len(KLs._fields), n),
        teacher_stats=new(len(TokenStats._fields), n),
        teacher_picked=None if inputs.ids is None else new(inputs.ids.shape),
    )


def _outputs(stats: Tensor, inputs: Inputs, options: Options) -> Outputs:
    named = TokenStats(*stats.unbind())
    return Outputs(
        stats=stats,
        log_probs=named.log_probs.clone(),
        entropy=named.entropy.clone() if options.entropy else None,
        log_sum=named.log_sum.clone() if options.logsumexp or inputs.ids is not None else None,
        mean_logit=named.mean_logit.clone() if options.mean_logit else None,
    )


def _label_logit_alone(label_logit: Tensor, inputs: Inputs, options: Options) -> Tensor:
    """The stacked TokenStats of a call that is not dense."""
    stats = label_logit.new_zeros(len(TokenStats._fields), inputs.token_count)
    # Where nothing can ban a token, a logit of -inf is an overflow, and has to stay visible.
    may_be_banned = inputs.bias is not None or inputs.weight is None or options.logit_dtype == torch.float16
    TokenStats(*stats).label_logit.copy_(label_logit.clamp(min=ABSENT) if may_be_banned else label_logit)
    return stats
