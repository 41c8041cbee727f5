"""verl's score centering. Its loss takes the log-probs of the sampler's top-k ids in place of the logits."""

from typing import Any

from torch import Tensor

from logitless._hosts.replaced import origin
from logitless.adapters._obstacles import why_replaced
from logitless.ops.arguments import MAX_IDS

_LOSS = "verl.trainer.ppo.score_centering.score_centering_ppo_loss"
IDS, SCORES = "rollout_topk_ids", "student_topk_log_probs"


def why_needs_logits(loss_function: Any, batch: Any) -> str | None:
    if origin(loss_function) != _LOSS:
        return f"the score centering loss {origin(loss_function)} takes the logits"
    if (k := batch[IDS].shape[-1]) > MAX_IDS:
        return f"score centering has {k} ids for each token, above {MAX_IDS}"
    from verl.trainer.ppo import score_centering

    return why_replaced("verl", score_centering, "score_centering_logits_processor", "topk_log_probs_from_logits")


def terms(loss_function: Any, batch: Any, scores: Tensor, **packing: Any) -> dict[str, Tensor]:
    """[1, n] each, from `scores` [1, n, K]. `packing` tells verl how the engine packed this rank's n tokens."""
    return loss_function(student_topk_log_probs=scores, data=batch, **packing)
