"""The derivative: from upstream gradients to the per-token coefficients of the logit gradient."""

import torch
from torch import Tensor

from ...kernels.constants import MIN_EXPONENT
from ...kernels.statistics import TokenStats
from .types import Inputs, LogitGrad, Options, Outputs


def logit_grad(upstream: Outputs, saved: Outputs, inputs: Inputs, options: Options) -> LogitGrad:
    """dz = g·onehot(y) + p·(r − g − e·(log p + ent)) + μ / V.

    g, e, r and μ are the upstream gradients of logp, ent, log Z and the mean logit.
    At the label and at the picked ids the terms nearly cancel. Those entries are pinned: summed here, in fp32.
    """
    stats, picked = TokenStats(*saved.stats[:, :, None]), saved.picked
    dense_upstream = upstream.log_probs, upstream.entropy, upstream.log_sum
    dense = any(x is not None for x in dense_upstream) or upstream.mean_logit is not None
    zero = torch.zeros_like(stats.log_probs)
    g, e, r = (zero if x is None else x[:, None] for x in dense_upstream)
    labels, inv_temperature = inputs.labels[:, None], inputs.inv_temperature[:, None]
    flat = r - e * stats.entropy

    # 1 − p through expm1, to keep its relative accuracy as p → 1.
    log_p = stats.log_probs.clamp(min=MIN_EXPONENT)
    values = (log_p.exp() * (flat - e * log_p) - g * log_p.expm1()) * inv_temperature
    ids, logits = labels, stats.label_logit
    # A clipped loss gives a token that overflowed no gradient, but the trainer's overflow check must still see it.
    values += logits * 0
    has_grad = (g != 0) | (e != 0) | (r != 0) | values.isnan()
    uniform = None
    if upstream.mean_logit is not None:
        uniform = upstream.mean_logit[:, None] * inv_temperature / options.vocab_size
        values += uniform
        has_grad |= uniform != 0
    if inputs.ids is not None and upstream.picked is not None:
        log_p = ((picked - stats.maximum) * inv_temperature - stats.log_sum).clamp(MIN_EXPONENT, 0)
        at_ids = log_p.exp() * (flat - g - e * log_p) * inv_temperature
        values = torch.cat([values, at_ids if uniform is None else at_ids + uniform], 1)
        direct = torch.where(inputs.ids >= 0, upstream.picked, 0)
        has_grad |= (direct != 0).any(1, keepdim=True)

        ids, order = torch.cat([labels, inputs.ids], 1).sort(dim=1, stable=True)
        logits = torch.cat([logits, picked], 1).gather(1, order)
        values = values.gather(1, order) + _sum_runs(torch.cat([zero, direct], 1).gather(1, order), ids)
        ids = drop_repeats(ids)
    if options.softcap is not None:
        values = values * softcap_slope(logits, options.softcap)

    factor = (-stats.log_sum).exp() * (inv_temperature * options.logit_scale)
    return LogitGrad(
        live=(has_grad & (labels != options.ignore_index))[:, 0],
        stats=TokenStats(*saved.stats),
        a=((flat - g + e * stats.log_sum) * factor)[:, 0] if dense else None,
        b=(-e * factor)[:, 0] if upstream.entropy is not None else None,
        c=None if uniform is None else uniform[:, 0] * options.logit_scale,
        pin_ids=ids,
        pin_values=values * options.logit_scale,
    )


def softcap_slope(capped: Tensor, softcap: float) -> Tensor:
    return (1 - (capped / softcap).square()).clamp(min=0)


def drop_repeats(sorted_ids: Tensor) -> Tensor:
    """Keeps the first of each run of equal ids of a token, and turns the others into -1."""
    later = torch.where(sorted_ids[:, 1:] == sorted_ids[:, :-1], -1, sorted_ids[:, 1:])
    return torch.cat([sorted_ids[:, :1], later], 1)


def _sum_runs(x: Tensor, sorted_ids: Tensor) -> Tensor:
    """Leaves each run's sum at its first place, overwriting `x`. Unlike scatter_add, in a fixed order."""
    shift = 1
    while shift < x.shape[1]:
        x[:, :-shift] += torch.where(sorted_ids[:, shift:] == sorted_ids[:, :-shift], x[:, shift:], 0)
        shift *= 2
    return x
