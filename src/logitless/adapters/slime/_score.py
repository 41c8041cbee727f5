"""slime's `get_log_probs_and_entropy` for deferred logits. slime's own helpers still shift, slice and gather."""

import functools
import logging
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch
from slime.backends.megatron_utils import loss as slime_loss
from torch import Tensor

from logitless.megatron import DeferredLogits

from ._sum import defer_sum
from ._top_p import Nuclei, replay_top_p

_logger = logging.getLogger(__package__)  # slime's root logger shows INFO


def score(
    logits: DeferredLogits,
    options: dict[str, Any],
    *,
    args: Namespace,
    unconcat_tokens: list[Tensor],
    total_lengths: list[int],
    response_lengths: list[int],
    with_entropy: bool = False,
    non_loss_data: bool = True,
    top_p_token_ids: Sequence[Any] | None = None,
    top_p_token_offsets: Sequence[Any] | None = None,
) -> dict[str, list[Tensor]]:
    """The log-probs, and maybe the entropy, of each sample's response on this rank. `logits` is [1, T, V/tp]."""
    _announce()
    local_tokens = logits.shape[1]
    lengths = {"total_lengths": total_lengths, "response_lengths": response_lengths}

    def next_token_values(values: Sequence[Tensor]) -> Tensor:
        """One tensor for each sample, as [T]: the value of the token that each position on this rank predicts."""
        return slime_loss._build_shifted_tokens(
            T=local_tokens, device=values[0].device, unconcat_tokens=values, allgather_cp=args.allgather_cp, **lengths
        )

    labels = next_token_values(unconcat_tokens).to(logits.device)[None]
    response_index = next_token_values(_number_response_tokens(total_lengths, response_lengths)) - 1  # -1: a prompt
    call = functools.partial(
        logits.logprobs,
        labels,
        mask=(response_index >= 0).to(logits.device, non_blocking=True)[None],
        temperature=args.rollout_temperature,
        entropy=with_entropy,
        **options,
    )
    if top_p_token_ids is None or top_p_token_offsets is None:
        out = call()
    else:
        nuclei = Nuclei.of_samples(top_p_token_ids, top_p_token_offsets, response_lengths)
        out = replay_top_p(call, labels, nuclei, response_index)
    defer_sum(logits, out.log_probs)

    entropy = None if out.entropy is None else out.entropy[0]
    if entropy is not None and not getattr(args, "entropy_coef", 0.0):  # as in slime, it is then only a metric
        entropy = entropy.detach()
    log_probs, entropies = slime_loss._extract_per_sample(
        log_prob_full=out.log_probs[0], entropy_full=entropy, allgather_cp=args.allgather_cp, **lengths
    )
    results = {"log_probs": log_probs} | ({"entropy": entropies} if with_entropy else {})
    if args.allgather_cp:
        slime_loss._allgather_cp_redistribute(res=results, logits_local_len=local_tokens, **lengths)
    return results


def _number_response_tokens(total_lengths: list[int], response_lengths: list[int]) -> list[Tensor]:
    """For each sample, 0 on its prompt and then numbers that count the micro-batch's response tokens from 1."""
    numbers = torch.arange(1, 1 + sum(response_lengths), device="cpu").split(response_lengths)
    pad = torch.nn.functional.pad
    return [pad(response, (total - len(response), 0)) for response, total in zip(numbers, total_lengths, strict=True)]


@functools.cache
def _announce() -> None:
    _logger.info("logitless computes slime's log-probs and entropy without logits")
