"""What verl's own losses take from the logits."""

from typing import Any

import torch
from torch import Tensor

from logitless import LogProbs
from logitless._hosts.replaced import origin

DISTILLATION_LOSS = "verl.trainer.distillation.losses.distillation_ppo_loss"
_PPO_LOSS = "verl.workers.utils.losses.ppo_loss"
_SFT_LOSS = "verl.workers.utils.losses.sft_loss"


def positions_read(loss_function: Any, batch: Any) -> Tensor | None:
    """Which of the batch's tokens, end to end, have their outputs read. None where that is not known.

    With no loss the outputs go to the trainer, which cuts the responses out of them as the PPO loss does.
    Tool output inside a response is kept, since a policy loss gets it unmasked.
    """
    from verl.workers.utils.padding import no_padding_2_padding

    name = origin(loss_function)
    if name == _SFT_LOSS:
        return batch["loss_mask"].values().roll(-1) != 0
    reads_responses = loss_function is None or name in (_PPO_LOSS, DISTILLATION_LOSS)
    if not (reads_responses and {"prompts", "responses"} <= set(batch.keys())):
        return None
    # Number the tokens from 1 and let verl cut out the responses; it pads them with 0.
    ids = batch["input_ids"].values()
    numbers = no_padding_2_padding(torch.arange(1, len(ids) + 1, device=ids.device), batch)
    return ids.new_zeros(len(ids) + 1, dtype=torch.bool).index_fill_(0, numbers.flatten(), True)[1:]


def forward_kl_topk(
    student: LogProbs, teacher_ids: Tensor, teacher_log_probs: Tensor, floor: float | None, scored: Tensor
) -> dict[str, Tensor]:
    """verl's top-k distillation loss and its metrics, [b, s] each, from [b, s, K] log-probs."""
    assert student.scores is not None and student.top_ids is not None
    log_p, log_q = student.scores, teacher_log_probs.float()
    if floor is not None:
        log_p, log_q = log_p.clamp(min=floor), log_q.clamp(min=floor)
    log_q = log_q.where(scored[..., None], 0)  # an unread position may hold anything
    terms = log_q.exp() * (log_q - log_p)

    top_ids = student.top_ids.sort().values
    place = torch.searchsorted(top_ids, teacher_ids.to(top_ids.dtype)).clamp(max=top_ids.shape[-1] - 1)
    in_both = top_ids.gather(-1, place) == teacher_ids
    results = {
        "distillation_losses": terms.sum(-1),
        "student_mass": log_p.detach().exp().sum(-1),
        "teacher_mass": log_q.exp().sum(-1),
        "overlap_count": in_both.sum(-1),
        "overlap_token_advantage": -(terms.detach() * in_both).sum(-1) / in_both.sum(-1).clamp(min=1),
    }
    return {name: value * scored for name, value in results.items()}
