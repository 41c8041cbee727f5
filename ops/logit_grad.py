"""The derivative: from upstream gradients to the per-token coefficients of the logit gradient."""

import torch
from torch import Tensor

from ..kernels.constants import ABSENT, MIN_EXPONENT
from ..kernels.operands import aligned
from ..kernels.statistics import Coefficients, DivergenceCoefficients, KLs, LogitGrad, Normalizers, TokenStats, Upstream
from .divergence import compare, gradient_term
from .types import Inputs, Options, Saved, map_tensors

_FP16_TOP = 15  # the exponent of the greatest power of two in fp16


def logit_grad(upstream: Upstream, saved: Saved, inputs: Inputs, options: Options) -> LogitGrad:
    """dz = g·onehot(y) + p·(r − g − e·(log p + ent)) + μ / V, plus the divergence's part.

    g, e, r and μ are the upstream gradients of logp, ent, log Z and the mean logit.
    At the label and at the picked ids the terms nearly cancel. Those entries are pinned: summed here, in fp32.
    """
    stats, columns = TokenStats(*saved.stats), TokenStats(*saved.stats[:, :, None])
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
    if inputs.ids is not None and upstream.picked is not None and saved.picked is not None:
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

    factor = (-columns.log_sum).exp() * (inv_temperature * options.logit_scale)
    coefficients = Coefficients(
        inputs.inv_temperature,
        stats.maximum,
        a=((flat - g + e * columns.log_sum) * factor)[:, 0],
        b=None if upstream.entropy is None else (-e * factor)[:, 0],
        c=None if uniform is None else uniform * options.logit_scale,
    )

    divergence = None
    if upstream.divergence is not None and saved.teacher_stats is not None and saved.kls is not None:
        teacher, weight = TokenStats(*saved.teacher_stats), upstream.divergence * inputs.inv_temperature
        student_kl = KLs(*saved.kls).student
        divergence = DivergenceCoefficients(weight, student_kl, stats.log_sum, teacher.maximum, teacher.log_sum)
        teacher_logits = teacher.label_logit[:, None]
        if order is not None and saved.teacher_picked is not None:
            teacher_logits = torch.cat([teacher_logits, saved.teacher_picked], 1).gather(1, order)
        x, y = logits.clamp(min=ABSENT), teacher_logits.clamp(min=ABSENT)
        values += divergence_part(x, y, *map_tensors(lambda v: v[:, None], (coefficients, divergence)), options)
        has_grad |= upstream.divergence[:, None] != 0
        divergence = divergence._replace(weight=weight * options.logit_scale)  # as the pins are, below

    if options.softcap is not None:
        values = values * softcap_slope(logits, options.softcap)
    live = (has_grad & (labels != options.ignore_index))[:, 0]
    return map_tensors(aligned, LogitGrad(live, coefficients, divergence, ids, values * options.logit_scale))


def skippable_share(upstream: Upstream, saved: Saved) -> Tensor:
    """[bands, N]: what skipping each band costs a token, of a budget of `skip_mass`. inf where it may not."""
    share = saved.band_share
    assert share is not None
    if upstream.mean_logit is not None:  # as large on the improbable rows as on any other
        share = torch.where(upstream.mean_logit != 0, torch.inf, share)
    if upstream.divergence is not None and saved.teacher_stats is not None and saved.kls is not None:
        # This gradient follows p − q, which shrinks like √KL as the student nears the teacher. A skipped tail might
        # hold most of that, unless the budget shrinks with it.
        log_probs = TokenStats(*saved.stats).log_probs, TokenStats(*saved.teacher_stats).log_probs
        closeness = (saved.kls.sum(0) / -torch.minimum(*log_probs).expm1()).sqrt().clamp(max=1)
        share = share / torch.where(upstream.divergence == 0, 1, closeness)
    return share


def divergence_part(
    x: Tensor, y: Tensor, coefficients: Coefficients, given: DivergenceCoefficients, options: Options
) -> Tensor:
    """Of the logit gradient, where the student's logits are x and the teacher's y. The rest broadcasts against them."""
    assert options.beta is not None
    normalizers = Normalizers(coefficients.maximum, given.student_log_sum, given.teacher_maximum, given.teacher_log_sum)
    term = gradient_term(compare(x, y, coefficients.inv_temperature, normalizers), given.student_kl, options.beta)
    return torch.where(given.weight == 0, 0, given.weight * term)  # an infinite divergence that the loss ignores adds 0


def fit_fp16(grad: LogitGrad, saved: Saved) -> LogitGrad:
    """For an fp16 slab: takes a power of two out of each token's gradient, which brings it just under fp16's limit.

    dW's matmul multiplies the hidden states by these factors, so they are kept within 2²⁰ of each other.
    """
    (_, _, a, b, c), divergence, stats = grad.coefficients, grad.divergence, TokenStats(*saved.stats)
    pins = torch.where(grad.pin_ids >= 0, grad.pin_values, 0).abs().view(len(a), -1).amax(1)
    # Off the label, exp(d) ≤ (1 − p) / p and exp(d)·|d| ≤ ent·Z. The floors keep the scaled a and b finite.
    peak = (-stats.log_probs).expm1().clamp(2**-100, 1)
    dense = a.abs() * peak
    if b is not None:
        spread = torch.minimum(peak * (1 - peak.log()), stats.entropy * stats.log_sum.exp())
        dense = dense + b.abs() * spread.clamp(min=2**-94)
    if c is not None:
        dense = dense + c.abs()
    if divergence is not None and saved.kls is not None:
        # |p·r| is at most the KL's term plus |p − q|, which Pinsker's inequality bounds. The floor covers rounding.
        term = 2 * divergence.student_kl + saved.kls.sum(0).sqrt().clamp(2**-12, 1)
        dense = dense + torch.where(divergence.weight == 0, 0, divergence.weight.abs() * term)
    exponent = _exponents_above(torch.maximum(pins, dense), grad.live)
    factor = torch.exp2(torch.maximum(exponent, exponent.amax() - 20) - _FP16_TOP)
    a, b, c = map_tensors(lambda x: x / factor, (a, b, c))
    return grad._replace(
        coefficients=grad.coefficients._replace(a=a, b=b, c=c),
        divergence=None if divergence is None else divergence._replace(weight=divergence.weight / factor),
        pin_values=grad.pin_values / factor.view(-1, *[1] * (grad.pin_values.dim() - 1)),
        factor=factor,
    )


def fit_fp16_rows(x: Tensor, factor: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """Splits `factor` into one for each row, with which x stays just under fp16's limit, and one for all."""
    sizes = torch.linalg.vector_norm(x, torch.inf, dim=1).float() * factor
    shared = torch.exp2(_exponents_above(sizes, live).amax() - _FP16_TOP)
    return factor / shared, shared


def _exponents_above(sizes: Tensor, live: Tensor) -> Tensor:
    """An overflow is left to show in its own token."""
    return torch.where(live, sizes.nan_to_num(0, 0), 0).log2().ceil().clamp(min=-100)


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
