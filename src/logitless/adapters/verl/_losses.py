"""What verl's own losses take from the logits."""

import importlib
from typing import Any

import torch
from torch import Tensor

from logitless import LogProbs
from logitless._hosts.replaced import origin
from logitless.ops.warn import warn_once

from ._host import why_source_unchecked, why_version_unchecked

_LOSSES, _DISTILLATION = "verl.workers.utils.losses", "verl.trainer.distillation.losses"
_SFT_LOSS, _PPO_LOSS = f"{_LOSSES}.sft_loss", f"{_LOSSES}.ppo_loss"
_DISTILLATION_LOSS = f"{_DISTILLATION}.distillation_ppo_loss"


def positions_read(loss_function: Any, batch: Any, trust_names: bool) -> Tensor | None:
    """Which of the batch's tokens, end to end, have their outputs read. None where that is not known.

    With no loss the outputs go to the trainer, which cuts the responses out of them as the PPO loss does.
    Tool output inside a response is kept, since a policy loss gets it unmasked.
    `trust_names` takes the losses of a verl that was not checked to read what those of the same name do.
    """
    from verl.workers.utils.padding import no_padding_2_padding

    name = origin(loss_function)
    distils = name == _DISTILLATION_LOSS and _distillation_mode_is_verls(loss_function)
    reads_responses = loss_function is None or name == _PPO_LOSS or distils
    if name != _SFT_LOSS and not (reads_responses and {"prompts", "responses"} <= set(batch.keys())):
        return None
    modules = (_LOSSES, _DISTILLATION) if distils else (_LOSSES,)
    if not trust_names and (reason := why_version_unchecked() or why_source_unchecked(*modules)):
        warn_once(
            f"logitless scores the prompts too, which takes longer: {reason}. If nothing reads their log-probs, "
            "set score_prompts=False in the model's fused_kernel_options"
        )
        return None
    if name == _SFT_LOSS:
        return batch["loss_mask"].values().roll(-1) != 0
    # Number the tokens from 1 and let verl cut out the responses; it pads them with 0.
    ids = batch["input_ids"].values()
    numbers = no_padding_2_padding(torch.arange(1, len(ids) + 1, device=ids.device), batch)
    return ids.new_zeros(len(ids) + 1, dtype=torch.bool).index_fill_(0, numbers.flatten(), True)[1:]


def why_not_forward_kl_topk(loss_function: Any, engine: str) -> str | None:
    """Why `forward_kl_topk` cannot stand for what this loss does with the student's logits on this engine."""
    if origin(loss_function) != _DISTILLATION_LOSS:
        return f"the distillation loss {origin(loss_function)} takes the student's logits"
    module = f"verl.trainer.distillation.{engine.lower()}.losses"
    for owner, name in ((_DISTILLATION, "compute_topk_loss"), (module, "compute_forward_kl_topk")):
        if origin(getattr(importlib.import_module(owner), name, None)) != f"{owner}.{name}":
            return f"{owner}.{name} has been replaced"
    return why_source_unchecked(_DISTILLATION, module)


def distillation_settings(loss_function: Any) -> Any:
    return loss_function.keywords["distillation_config"].distillation_loss


def forward_kl_topk(
    student: LogProbs, teacher_ids: Tensor, teacher_log_probs: Tensor, floor: float | None, scored: Tensor, engine: str
) -> dict[str, Tensor]:
    """verl's top-k distillation loss and its metrics, [b, s] each, from [b, s, K] log-probs."""
    assert student.scores is not None and student.top_ids is not None
    log_p, log_q = student.scores, teacher_log_probs.float()
    log_q = log_q.where(scored[..., None], 0)  # an unread position may hold anything
    clamped_p, clamped_q = (log_p, log_q) if floor is None else (log_p.clamp(min=floor), log_q.clamp(min=floor))
    terms = overlap_terms = clamped_q.exp() * (clamped_q - clamped_p)
    if engine == "Megatron":  # it sums the masses after the clamp, and gives its metrics no gradient
        log_p, log_q, overlap_terms = clamped_p.detach(), clamped_q, terms.detach()

    top_ids = student.top_ids.sort().values
    place = torch.searchsorted(top_ids, teacher_ids.to(top_ids.dtype)).clamp(max=top_ids.shape[-1] - 1)
    in_both = top_ids.gather(-1, place) == teacher_ids
    results = {
        "distillation_losses": terms.sum(-1),
        "student_mass": log_p.exp().sum(-1),
        "teacher_mass": log_q.exp().sum(-1),
        "overlap_count": in_both.sum(-1),
        "overlap_token_advantage": -(overlap_terms * in_both).sum(-1) / in_both.sum(-1).clamp(min=1),
    }
    return {name: value * scored for name, value in results.items()}


def _distillation_mode_is_verls(loss_function: Any) -> bool:
    """A mode from `register_distillation_loss` gets the outputs of every token."""
    from verl.trainer.distillation.losses import get_distillation_loss_fn

    mode = get_distillation_loss_fn(distillation_settings(loss_function).loss_mode)
    return origin(mode).startswith(f"{_DISTILLATION}.")
