"""The derivative: from upstream gradients to the per-token coefficients of the logit gradient."""

import torch
from torch import Tensor

from ...kernels.constants import ABSENT, MIN_EXPONENT
from ...kernels.statistics import KLs, Normalizers, TokenStats
from .divergence import compare, gradient_term
from .types import DIFFERENTIABLE, DivergenceGrad, Inputs, LogitGrad, Options, Outputs


def logit_grad(upstream: Outputs, saved: Outputs, inputs: Inputs, options: Options) -> LogitGrad:
    """dz = g·onehot(y) + p·(r − g − e·(log p + ent)) + μ / V, plus the divergence's part.

    g, e, r and μ are the upstream gradients of logp, ent, log Z and the mean logit.
    At the label and at the picked ids the terms nearly cancel. Those entries are pinned: summed here, in fp32.
    """
    stats, columns = TokenStats(*saved.stats), TokenStats(*saved.stats[:, :, None])
    dense = is_dense(upstream)
    zero = torch.zeros_like(columns.log_probs)
    g, e, r = (zero if x is None else x[:, None] for x in (upstream.log_probs, upstream.entropy, upstream.log_sum))
    labels, inv_temperature = inputs.labels[:, None], inputs.inv_temperature[:, None]
    flat = r - e * columns.entropy

    # 1 − p through expm1, to keep its relative accuracy as p → 1.
    log_p = columns.log_probs.clamp(min=MIN_EXPONENT)
    values = (log_p.exp() * (flat - e * log_p) - g * log_p.expm1()) * inv_temperature
    ids, logits = labels, columns.label_logit
    # A clipped loss gives a token that overflowed no gradient, but the trainer's overflow check must still see it.
    values += logits * 0
    has_grad = (g != 0) | (e != 0) | (r != 0) | values.isnan()

    order = None
    if inputs.ids is not None and upstream.picked is not None:
        log_p = ((saved.picked - columns.maximum) * inv_temperature - columns.log_sum).clamp(MIN_EXPONENT, 0)
        values = torch.cat([values, log_p.exp() * (flat - g - e * log_p) * inv_temperature], 1)
        direct = torch.where(inputs.ids >= 0, upstream.picked, 0)
        has_grad |= (direct != 0).any(1, keepdim=True)

        ids, order = torch.cat([labels, inputs.ids], 1).sort(dim=1, stable=True)
        logits = torch.cat([logits, saved.picked], 1).gather(1, order)
        values = values.gather(1, order) + _sum_runs(torch.cat([zero, direct], 1).gather(1, order), ids)
        ids = drop_repeats(ids)

    uniform = None
    if upstream.mean_logit is not None:
        uniform = upstream.mean_logit * inputs.inv_temperature / options.vocab_size
        values += uniform[:, None]
        has_grad |= uniform[:, None] != 0

    divergence = None
    if upstream.divergence is not None:
        teacher = TokenStats(*saved.teacher_stats)
        divergence = DivergenceGrad(upstream.divergence * inputs.inv_temperature, KLs(*saved.kls), teacher)
        teacher_logits = teacher.label_logit[:, None]
        if order is not None:
            teacher_logits = torch.cat([teacher_logits, saved.teacher_picked], 1).gather(1, order)
        x, y = logits.clamp(min=ABSENT), teacher_logits.clamp(min=ABSENT)
        values += divergence_part(x, y, slice(None), stats, divergence, inputs, options)
        has_grad |= upstream.divergence[:, None] != 0
        divergence = divergence._replace(weight=divergence.weight * options.logit_scale)  # as the pins are, below

    if options.softcap is not None:
        values = values * softcap_slope(logits, options.softcap)
    factor = (-columns.log_sum).exp() * (inv_temperature * options.logit_scale)
    return LogitGrad(
        live=(has_grad & (labels != options.ignore_index))[:, 0],
        stats=stats,
        a=((flat - g + e * columns.log_sum) * factor)[:, 0] if dense else None,
        b=(-e * factor)[:, 0] if upstream.entropy is not None else None,
        c=None if uniform is None else uniform * options.logit_scale,
        pin_ids=ids,
        pin_values=values * options.logit_scale,
        divergence=divergence,
        band_share=skippable_share(upstream, saved) if dense else None,
    )


def is_dense(upstream: Outputs) -> bool:
    """Whether the gradient has entries besides the pins."""
    return any(getattr(upstream, name) is not None for name in DIFFERENTIABLE if name != "picked")


def skippable_share(upstream: Outputs, saved: Outputs) -> Tensor | None:
    """What skipping each band costs a token, of a budget of `skip_mass`."""
    share = saved.band_share
    if share is not None and upstream.mean_logit is not None:  # as large on the improbable rows as on any other
        share = torch.where(upstream.mean_logit != 0, torch.inf, share)
    if share is not None and upstream.divergence is not None:
        # This gradient follows p − q, which shrinks like √KL as the student nears the teacher. A skipped tail might
        # hold most of that, unless the budget shrinks with it.
        log_probs = TokenStats(*saved.stats).log_probs, TokenStats(*saved.teacher_stats).log_probs
        closeness = (saved.kls.sum(0) / -torch.minimum(*log_probs).expm1()).sqrt().clamp(max=1)
        share = share / torch.where(upstream.divergence == 0, 1, closeness)
    return share


def divergence_part(
    x: Tensor,
    y: Tensor,
    tokens: Tensor | slice,
    stats: TokenStats,
    grad: DivergenceGrad,
    inputs: Inputs,
    options: Options,
) -> Tensor:
    """The divergence's part of the logit gradient, where the student's logits are x and the teacher's y."""
    assert options.beta is not None
    normalizers = Normalizers(stats.maximum, stats.log_sum, grad.teacher.maximum, grad.teacher.log_sum)
    pair = compare(x, y, inputs.inv_temperature[tokens, None], Normalizers(*(n[tokens, None] for n in normalizers)))
    term, weight = gradient_term(pair, grad.kls.student[tokens, None], options.beta), grad.weight[tokens, None]
    return torch.where(weight == 0, 0, weight * term)  # an infinite divergence that the loss ignores adds nothing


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
