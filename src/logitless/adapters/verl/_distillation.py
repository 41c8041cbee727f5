"""verl's top-k distillation loss, from the op's scores in place of the student's logits."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from logitless._hosts.replaced import origin

MODULE = "verl.trainer.distillation.losses"
LOSS = f"{MODULE}.distillation_ppo_loss"
_OUTPUTS = ("distillation_losses", "student_mass", "teacher_mass", "overlap_count", "overlap_token_advantage")

_verdicts: WeakKeyDictionary[Callable[..., Any], str | None] = WeakKeyDictionary()


class Split(NamedTuple):
    """How an engine splits a micro-batch's logits over its ranks."""

    engine: Literal["FSDP", "Megatron"]
    token_ranks: int
    vocab_ranks: int = 1
    vocab_rank: int = 0


def settings(loss_function: Any) -> Any:
    return loss_function.keywords["distillation_config"].distillation_loss


def outputs(loss_function: Any) -> tuple[str, ...]:
    has_tail = settings(loss_function).loss_mode == "forward_kl_topk_tail"
    return (*_OUTPUTS, "tail_loss") if has_tail else _OUTPUTS


def forward_kl_topk(
    loss_function: Any, engine: str, log_p: Tensor, top_ids: Tensor, teacher_ids: Tensor, log_q: Tensor
) -> dict[str, Tensor]:
    """`outputs` as [b, s]. `log_p` and `log_q` are the student's and the teacher's log-probs of `teacher_ids`."""
    floor = settings(loss_function).log_prob_min_clamp
    clamped_p, clamped_q = (log_p, log_q) if floor is None else (log_p.clamp(min=floor), log_q.clamp(min=floor))
    terms = overlap_terms = clamped_q.exp() * (clamped_q - clamped_p)
    losses, tail = terms.sum(-1), {}
    if "tail_loss" in outputs(loss_function):
        from verl.trainer.distillation.tail_kl import compute_tail_bucket_kl

        masses = log_p.exp().sum(-1), log_q.exp().sum(-1)
        tail["tail_loss"] = compute_tail_bucket_kl(*masses, settings(loss_function).tail_mass_eps)
        losses = losses + tail["tail_loss"]
    if engine == "Megatron":
        if _megatron_clamps_masses():
            log_p, log_q = clamped_p, clamped_q
        log_p, overlap_terms = log_p.detach(), terms.detach()  # its metrics have no gradient

    top_ids = top_ids.sort().values
    place = torch.searchsorted(top_ids, teacher_ids.to(top_ids.dtype)).clamp(max=top_ids.shape[-1] - 1)
    in_both = top_ids.gather(-1, place) == teacher_ids
    advantage = -(overlap_terms * in_both).sum(-1) / in_both.sum(-1).clamp(min=1)
    values = losses, log_p.exp().sum(-1), log_q.exp().sum(-1), in_both.sum(-1), advantage
    return dict(zip(_OUTPUTS, values, strict=True)) | tail


def _megatron_clamps_masses() -> bool:
    import verl
    from packaging.version import Version

    return Version(verl.__version__).release < (0, 10)


def why_not_forward_kl_topk(loss_function: Any, split: Split) -> str | None:
    """Why `forward_kl_topk` cannot stand for what this loss does with the student's logits."""
    if origin(loss_function) != LOSS:
        return f"the distillation loss {origin(loss_function)} takes the student's logits"
    if loss_function not in _verdicts:
        try:
            _compare_with(loss_function, split)
            _verdicts[loss_function] = None
        except Exception as error:  # a loss that fails on the trial may read more of a batch
            _verdicts[loss_function] = f"its top-k loss differs from forward_kl_topk in a trial ({error!r})"
    return _verdicts[loss_function]


@torch.enable_grad()
def _compare_with(loss_function: Any, split: Split) -> None:
    """A later release or a fork may change the loss under its name. All tokens are alike here, so no order matters."""
    from tensordict import TensorDict
    from verl.utils.device import get_device_id

    def for_each_token(row: list[int] | list[float]) -> Tensor:
        return torch.tensor(row, device=get_device_id()).repeat(1, 2 * split.vocab_ranks, 1)

    def of_all_ranks(x: Tensor) -> Tensor:
        return torch.nested.as_nested_tensor([x[0].repeat(split.token_ranks, 1)], layout=torch.jagged)

    # Two of the teacher's ids are among the student's top four, and each has a log-prob below any likely floor.
    logits = for_each_token([-4.0 * i for i in range(8 * split.vocab_ranks)]).requires_grad_()
    ids, log_q = for_each_token([2, 0, 7, 5]), for_each_token([-0.5, -1.5, -4.0, -30.0])
    data = TensorDict({"teacher_ids": of_all_ranks(ids), "teacher_logprobs": of_all_ranks(log_q)}, batch_size=1)
    shard = logits.chunk(split.vocab_ranks, -1)[split.vocab_rank]

    theirs = loss_function(student_logits=shard.clone(), data=data)
    log_p = logits.log_softmax(-1).gather(-1, ids)
    ours = forward_kl_topk(loss_function, split.engine, log_p, logits.topk(4).indices, ids, log_q)
    for results in (ours, theirs):
        (gradient,) = torch.autograd.grad(results["distillation_losses"].sum(), logits)
        results["gradient"] = gradient.chunk(split.vocab_ranks, -1)[split.vocab_rank]
    for name, value in theirs.items():
        torch.testing.assert_close(ours[name], value, rtol=1e-4, atol=1e-5, check_dtype=False, msg=name)
