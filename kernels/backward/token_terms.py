"""The per-token terms of the logit gradient, where the label is the only pin. ops/logit_grad.py is the twin."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import ceil_div
from ..divergence import Mixture, compare, gradient_term, kind_of, mixture_of
from ..launcher import Launcher
from ..numerics import ABSENT, LOG2_E, MIN_EXPONENT, expm1
from ..operands import aligned
from ..statistics import (
    Coefficients,
    DivergenceCoefficients,
    KLs,
    LogitGrad,
    Normalizers,
    TokenStats,
    Upstream,
    rows_of,
)
from ..transform import softcap_slope


@triton.jit
def _load_upstream(gradient: tl.tensor, token: tl.tensor, n: tl.tensor) -> tl.tensor:
    return tl.zeros(token.shape, tl.float32) if gradient is None else tl.load(gradient + token, mask=token < n, other=0)


@triton.jit
def _load_row(stacked: tl.tensor, ROW: tl.constexpr, token: tl.tensor, n: tl.tensor) -> tl.tensor:
    return tl.load(stacked + ROW * n + token, mask=token < n, other=0)


@triton.jit
def _at_least(x: tl.tensor, lowest: tl.constexpr) -> tl.tensor:
    """Unlike tl.maximum, this keeps a NaN."""
    return tl.where(x < lowest, lowest, x)


@triton.jit(do_not_specialize=["n", "ignore_index", "vocab_size"])
def _token_terms(
    upstream: Upstream,
    stats: tl.tensor,
    teacher_stats: tl.tensor,
    kls: tl.tensor,
    labels: tl.tensor,
    live: tl.tensor,
    pins: tl.tensor,
    out: Coefficients,
    divergence: DivergenceCoefficients,
    n: tl.int64,
    ignore_index: tl.int64,
    vocab_size: tl.int32,
    scale: float,
    softcap: tl.tensor,
    mixture: Mixture,
    KIND: tl.constexpr,
    STATS: TokenStats,
    KLS: KLs,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = token < n
    g, e = _load_upstream(upstream.log_probs, token, n), _load_upstream(upstream.entropy, token, n)
    r, c = _load_upstream(upstream.log_sum, token, n), tl.load(out.inv_temperature + token, mask=inside, other=1)
    log_p = _at_least(_load_row(stats, STATS.log_probs, token, n), MIN_EXPONENT)
    log_sum, x = _load_row(stats, STATS.log_sum, token, n), _load_row(stats, STATS.label_logit, token, n)
    maximum = _load_row(stats, STATS.maximum, token, n)
    flat = r - e * _load_row(stats, STATS.entropy, token, n)

    pin = (tl.exp(log_p) * (flat - e * log_p) - g * expm1(log_p)) * c + x * 0  # x·0 shows an overflow
    has_grad = (g != 0) | (e != 0) | (r != 0) | (pin != pin)
    if upstream.mean_logit is not None:
        uniform = _load_upstream(upstream.mean_logit, token, n) * c / vocab_size
        pin, has_grad = pin + uniform, has_grad | (uniform != 0)
        tl.store(out.c + token, uniform * scale, mask=inside)
    if upstream.divergence is not None:
        normalizers = Normalizers(
            student_maximum=maximum,
            student_log_sum=log_sum,
            teacher_maximum=_load_row(teacher_stats, STATS.maximum, token, n),
            teacher_log_sum=_load_row(teacher_stats, STATS.log_sum, token, n),
        )
        y = _load_row(teacher_stats, STATS.label_logit, token, n)
        pair = compare(_at_least(x, ABSENT), _at_least(y, ABSENT), c * LOG2_E, normalizers)
        student_kl = _load_row(kls, KLS.student, token, n)
        term = gradient_term(pair, student_kl, mixture, KIND)
        weight = _load_upstream(upstream.divergence, token, n)
        pin, has_grad = pin + tl.where(weight * c == 0, 0, weight * c * term), has_grad | (weight != 0)
        tl.store(divergence.weight + token, weight * c * scale, mask=inside)
        tl.store(divergence.student_kl + token, student_kl, mask=inside)
        tl.store(divergence.student_log_sum + token, log_sum, mask=inside)
        tl.store(divergence.teacher_maximum + token, normalizers.teacher_maximum, mask=inside)
        tl.store(divergence.teacher_log_sum + token, normalizers.teacher_log_sum, mask=inside)
    if softcap is not None:
        pin *= softcap_slope(x, softcap)

    factor = tl.exp(-log_sum) * (c * scale)
    tl.store(live + token, has_grad & (tl.load(labels + token, mask=inside) != ignore_index), mask=inside)
    tl.store(pins + token, pin * scale, mask=inside)
    tl.store(out.maximum + token, maximum, mask=inside)
    tl.store(out.a + token, (flat - g + e * log_sum) * factor, mask=inside)
    if upstream.entropy is not None:
        tl.store(out.b + token, -e * factor, mask=inside)


def token_terms(
    launch: Launcher,
    upstream: Upstream,
    stacked: tuple[Tensor, Tensor | None, Tensor | None],
    labels: Tensor,
    inv_temperature: Tensor,
    *,
    ignore_index: int,
    vocab_size: int,
    scale: float,
    softcap: float | None,
    beta: float,
) -> LogitGrad:
    """`stacked` is the student's TokenStats, the teacher's, and the KLs."""
    n, new, labels = labels.shape[0], inv_temperature.new_empty, aligned(labels)
    b, c = None if upstream.entropy is None else new(n), None if upstream.mean_logit is None else new(n)
    live, pins, coefficients = (
        new(n, dtype=torch.bool),
        new(n),
        Coefficients(aligned(inv_temperature), new(n), new(n), b, c),
    )
    divergence = None
    if upstream.divergence is not None:
        divergence = DivergenceCoefficients(*(new(n) for _ in DivergenceCoefficients._fields))
    launch(
        _token_terms,
        (ceil_div(n, 128),),
        Upstream(*[None if x is None else aligned(x) for x in upstream]),
        *[None if x is None else aligned(x) for x in stacked],
        labels,
        live,
        pins,
        coefficients,
        divergence,
        n,
        ignore_index,
        vocab_size,
        scale,
        softcap,
        mixture_of(beta),
        KIND=kind_of(beta),
        STATS=rows_of(TokenStats),
        KLS=rows_of(KLs),
        BLOCK=128,
    )
    return LogitGrad(live, coefficients, divergence, labels, pins)
