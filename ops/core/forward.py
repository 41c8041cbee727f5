"""The forward pass: summarize this rank's vocabulary rows, gather the summaries, merge them."""

from typing import Any

import torch

from ...kernels.constants import ABSENT
from ..backends.choice import get_backend
from .collectives import gather_summaries
from .shard_stats import merge_top, restore_infinity
from .types import Inputs, Options, Scores, Statistics


def empty_scores(inputs: Inputs, options: Options) -> Scores:
    n, new = inputs.labels.shape[0], inputs.inv_temperature.new_empty
    return Scores(
        statistics=new(len(Statistics._fields), n),
        picked=None if inputs.ids is None else new(inputs.ids.shape),
        top_logits=new(n, options.top_k) if options.top_k else None,
        top_ids=new(n, options.top_k, dtype=torch.int32) if options.top_k else None,
    )


def forward(inputs: Inputs, options: Options, keep: bool = False) -> tuple[Scores, Any]:
    """Scores the tokens, given all their hidden states. With `keep`, also returns the backend's kept logits."""
    n = inputs.labels.shape[0]
    if n == 0:  # on every rank alike, since labels are never sharded
        return empty_scores(inputs, options), None
    backend = get_backend(options)
    summary, kept = backend.summarize(inputs, options, keep)
    ranks = gather_summaries(summary, inputs.shard_rows, options.group)

    # One rank owns each id and the others hold 0, so this sum is exact.
    picked = None if ranks.picked is None else ranks.picked.sum(0)
    if ranks.partial is not None:
        statistics = backend.finish(ranks.partial, inputs, options)
    else:
        assert picked is not None
        statistics = picked.new_zeros(len(Statistics._fields), n)
        # Otherwise -inf is an overflow.
        may_be_banned = inputs.bias is not None or inputs.weight is None or options.logit_dtype == torch.float16
        Statistics(*statistics).label_logit.copy_(picked[:, 0].clamp(min=ABSENT) if may_be_banned else picked[:, 0])

    top_logits = top_ids = None
    if ranks.top_logits is not None and ranks.top_ids is not None:
        top_logits, top_ids = merge_top(ranks.top_logits.unbind(), ranks.top_ids.unbind(), options.top_k)
        unscored = (inputs.labels == options.ignore_index)[:, None]
        top_logits, top_ids = (
            restore_infinity(top_logits).masked_fill(unscored, 0),
            top_ids.masked_fill(unscored, 0),
        )
    return Scores(statistics, picked, top_logits, top_ids), kept
