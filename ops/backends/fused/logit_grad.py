"""The coefficients of the logit gradient, in the form that the Triton backend's kernels take."""

import torch
from torch import Tensor

from ....kernels.backward.coefficients import Coefficients, DivergenceCoefficients
from ....kernels.backward.token_terms import Saved, Upstream, token_terms
from ....kernels.divergence import Mixture
from ....kernels.operands import aligned
from ....kernels.statistics import KLs, TokenStats
from ...core import logit_grad as in_pytorch
from ...core.types import DivergenceGrad, Inputs, LogitGrad, Options, Outputs
from .head import on_device_of


def logit_grad(upstream: Outputs, saved: Outputs, inputs: Inputs, options: Options) -> LogitGrad:
    """One kernel in place of dozens of PyTorch's, unless picked ids have a gradient and their pins need sorting."""
    if upstream.picked is not None or not in_pytorch.is_dense(upstream):
        return in_pytorch.logit_grad(upstream, saved, inputs, options)
    with_teacher = upstream.divergence is not None
    with on_device_of(saved.stats):
        terms = token_terms(
            Upstream(*(getattr(upstream, name) for name in Upstream._fields)),
            Saved(saved.stats, saved.teacher_stats, saved.kls) if with_teacher else Saved(saved.stats, None, None),
            inputs.labels,
            inputs.inv_temperature,
            ignore_index=options.ignore_index,
            vocab_size=options.vocab_size,
            scale=options.logit_scale,
            softcap=options.softcap,
            beta=options.beta or 0.0,
        )
    divergence = None
    if with_teacher:
        teacher = TokenStats(*saved.teacher_stats.unbind())
        divergence = DivergenceGrad(terms.divergence_weight, KLs(*saved.kls.unbind()), teacher)
    return LogitGrad(
        live=terms.live,
        stats=TokenStats(*saved.stats.unbind()),
        a=terms.a,
        b=terms.b,
        c=terms.c,
        pin_ids=inputs.labels.unsqueeze(1),
        pin_values=terms.pin,
        divergence=divergence,
        band_share=in_pytorch.skippable_share(upstream, saved),
    )


def coefficients_of(
    grad: LogitGrad, inputs: Inputs, options: Options
) -> tuple[Coefficients, DivergenceCoefficients | None]:
    vectors = inputs.inv_temperature, grad.stats.maximum, grad.a, grad.b, grad.c
    coefficients = Coefficients(*(None if x is None else aligned(x) for x in vectors))
    if grad.divergence is None or options.beta is None:
        return coefficients, None
    teacher = grad.divergence.teacher
    return coefficients, DivergenceCoefficients(
        weight=aligned(grad.divergence.weight),
        student_kl=aligned(grad.divergence.kls.student),
        student_log_sum=aligned(grad.stats.log_sum),
        teacher_maximum=aligned(teacher.maximum),
        teacher_log_sum=aligned(teacher.log_sum),
        mixture=Mixture(teacher=options.beta, student=1 - options.beta),
    )


def fit_fp16(grad: LogitGrad, options: Options) -> tuple[LogitGrad, Tensor | None]:
    """For an fp16 slab: scales the gradient by a power of two to just under its limit, and returns the inverse."""
    if options.dtype != torch.float16:
        return grad, None
    assert grad.a is not None
    pins = torch.where(grad.pin_ids >= 0, grad.pin_values, 0).abs().amax(1)
    # Off the label, exp(d) ≤ (1 − p) / p and exp(d)·|d| ≤ ent·Z. The floors keep the scaled a and b finite.
    stats = grad.stats
    peak = (-stats.log_probs).expm1().clamp(2**-100, 1)
    dense = grad.a.abs() * peak
    if grad.b is not None:
        spread = torch.minimum(peak * (1 - peak.log()), stats.entropy * stats.log_sum.exp())
        dense = dense + grad.b.abs() * spread.clamp(min=2**-94)
    if grad.c is not None:
        dense = dense + grad.c.abs()
    divergence = grad.divergence
    if divergence is not None:
        # |p·r| is at most the KL's term plus |p − q|, which Pinsker's inequality bounds. The floor covers rounding.
        kls = divergence.kls
        term = 2 * kls.student + (kls.student + kls.teacher).sqrt().clamp(2**-12, 1)
        dense = dense + torch.where(divergence.weight == 0, 0, divergence.weight.abs() * term)
    bound = torch.maximum(pins, dense)
    largest = torch.where(grad.live, bound.nan_to_num(0, 0), 0).amax()
    unscale = torch.exp2(largest.log2().ceil().clamp(min=-100) - 15)
    if divergence is not None:
        grad = grad._replace(divergence=divergence._replace(weight=divergence.weight / unscale))
    linear = {name: getattr(grad, name) for name in ("a", "b", "c", "pin_values")}
    return grad._replace(**{name: x / unscale for name, x in linear.items() if x is not None}), unscale
