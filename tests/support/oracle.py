"""The definition in fp64, on full logits, differentiated by autograd. It shares no code with the library."""

import math
from types import SimpleNamespace

import torch


def _kl(log_a, log_b):
    """KL(a‖b), in which a row that a bans counts as 0."""
    absent = log_a == -torch.inf
    return (log_a.exp() * (log_a.masked_fill(absent, 0) - log_b.masked_fill(absent, 0))).sum(-1)


def _divergence(log_p, log_q, beta):
    if beta in (0, 1):
        return _kl(log_p, log_q) if beta else _kl(log_q, log_p)
    # The floor keeps the gradient finite at a row that both heads ban.
    log_m = torch.logaddexp(log_q.clamp(min=-1e300) + math.log(beta), log_p.clamp(min=-1e300) + math.log1p(-beta))
    return beta * _kl(log_q, log_m) + (1 - beta) * _kl(log_p, log_m)


def oracle(
    hidden,
    weight,
    labels,
    *,
    temperature=1.0,
    entropy=True,
    mask=None,
    ignore_index=-100,
    bias=None,
    logit_scale=1.0,
    softcap=None,
    vocab_size=None,
    sum_p_squared=False,
    score_ids=None,
    top_k=None,
    support_ids=None,
    logit_dtype=None,
    logsumexp=False,
    mean_logit=False,
    teacher=None,
    divergence="reverse_kl",
    low_rank=None,
):
    """Takes linear_logprobs's arguments for one device, and returns its fields."""
    scored = labels != ignore_index
    if mask is not None:
        scored = scored & (mask != 0).reshape(mask.shape if mask.numel() > 1 else ())
    temperature = torch.as_tensor(temperature, dtype=torch.float64, device=hidden.device)
    temperature = temperature.reshape(temperature.shape if temperature.numel() > 1 else ())
    temperature = torch.where(scored, temperature.clamp(min=1e-8), 1)
    labels = torch.where(scored, labels, 0).long()[..., None]

    def product(hidden, weight):
        return torch.where(scored[..., None], hidden.double(), 0) @ weight[:vocab_size].double().T

    def logits(hidden, weight, bias, logit_scale, softcap, low_rank=None):
        x = product(hidden, weight) + (0 if low_rank is None else product(*low_rank))
        if bias is not None:
            x = x + bias[:vocab_size].double()
        if logit_dtype is not None:
            x = x + (x.to(logit_dtype).double() - x).detach()
        x = x * logit_scale
        return x if softcap is None else softcap * torch.tanh(x / softcap)

    x = logits(hidden, weight, bias, logit_scale, softcap, low_rank)
    z = x / temperature[..., None]
    log_p = torch.log_softmax(z, -1)
    p = log_p.exp()

    out = dict.fromkeys(["entropy", "sum_p_squared", "scores", "top_ids", "top_log_probs", "logsumexp", "mean_logit"])
    out["log_probs"] = log_p.gather(-1, labels)[..., 0]
    if entropy:
        out["entropy"] = -(p * log_p.masked_fill(p == 0, 0)).sum(-1)
    if sum_p_squared:
        out["sum_p_squared"] = p.square().sum(-1).detach()
    out |= {"divergence": None, "teacher_log_probs": None}
    if teacher is not None:
        log_q = torch.log_softmax(logits(**vars(teacher)) / temperature[..., None], -1)
        out["teacher_log_probs"] = log_q.gather(-1, labels)[..., 0]
        out["divergence"] = _divergence(log_p, log_q, {"forward_kl": 0, "reverse_kl": 1}.get(divergence, divergence))
    if logsumexp:
        out["logsumexp"] = z.logsumexp(-1)
    if mean_logit:
        out["mean_logit"] = z.mean(-1)
    if score_ids is not None:
        real = (score_ids >= 0) & scored[..., None]
        out["scores"] = torch.where(real, log_p.gather(-1, torch.where(real, score_ids, 0).long()), 0)
    if top_k is not None:
        out["top_ids"] = x.sort(dim=-1, descending=True, stable=True).indices[..., :top_k]
        out["top_log_probs"] = log_p.gather(-1, out["top_ids"]).detach()
    if support_ids is not None:
        ids = torch.where((support_ids >= 0) & scored[..., None], support_ids, labels)
        kept = torch.zeros_like(p, dtype=torch.bool).scatter(-1, torch.cat([ids, labels], -1), True)
        out["log_probs"] = out["log_probs"] - log_p.masked_fill(~kept, -torch.inf).logsumexp(-1)

    def zero_unscored(value):
        return torch.where(scored if value.dim() == scored.dim() else scored[..., None], value, 0)

    return SimpleNamespace(**{name: None if v is None else zero_unscored(v) for name, v in out.items()})
