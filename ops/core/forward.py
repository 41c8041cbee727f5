"""The forward pass: reduce this rank's vocabulary rows to per-token sums, gather those of all ranks, merge them."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.constants import ABSENT
from ...kernels.statistics import TokenStats
from ..backends.choice import get_backend
from .collectives import gather_shard_stats
from .shard_stats import merge_top, restore_infinity
from .types import Inputs, Options, Outputs


def forward(inputs: Inputs, options: Options, keep: bool = False) -> tuple[Outputs, Any]:
    """Scores the tokens, given all their hidden states. With `keep`, also returns the backend's kept logits."""
    if inputs.token_count == 0:  # on every rank alike, since labels are never sharded
        return empty_outputs(inputs, options), None
    backend = get_backend(options)
    own, kept = backend.shard_stats(inputs, options, keep)
    ranks = gather_shard_stats(own, inputs, options)

    # One rank owns each id and the others hold 0, so this sum is exact.
    picked = None if ranks.picked is None else ranks.picked.sum(0)
    if ranks.sums is not None:
        stats = backend.token_stats(ranks.sums, inputs, options)
    else:
        assert picked is not None
        stats = _label_logit_alone(picked[:, 0], inputs, options)
    outputs = _outputs(stats, inputs, options)._replace(picked=picked)

    if ranks.top_logits is not None and ranks.top_ids is not None:
        logits, ids = merge_top(ranks.top_logits.unbind(), ranks.top_ids.unbind(), options.top_k)
        unscored = (inputs.labels == options.ignore_index)[:, None]
        outputs = outputs._replace(
            top_logits=restore_infinity(logits).masked_fill(unscored, 0), top_ids=ids.masked_fill(unscored, 0)
        )
    return outputs, kept


def empty_outputs(inputs: Inputs, options: Options) -> Outputs:
    """Unwritten tensors of the shapes that `forward` returns."""
    n, new = inputs.token_count, inputs.inv_temperature.new_empty
    return _outputs(new(len(TokenStats._fields), n), inputs, options)._replace(
        picked=None if inputs.ids is None else new(inputs.ids.shape),
        top_logits=new(n, options.top_k) if options.top_k else None,
        top_ids=new(n, options.top_k, dtype=torch.int32) if options.top_k else None,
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
