"""The per-token terms of the logit gradient, where the label is the only pin. ops/core/logit_grad.py is the twin."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import ceil_div
from ..divergence import Mixture, compare, gradient_term, kind_of
from ..launcher import launch
from ..numerics import ABSENT, LOG2_E, MIN_EXPONENT, expm1
from ..operands import aligned
from ..statistics import KLs, Normalizers, TokenStats, rows_of
from ..transform import softcap_slope


class Upstream(NamedTuple):
    """The upstream gradients. One that is None is compiled out."""

    log_probs: Any
    entropy: Any
    log_sum: Any
    mean_logit: Any
    divergence: Any


class Saved(NamedTuple):
    """The stacked tensors of the forward pass. The last two are None if the divergence has no gradient."""

    stats: Any
    teacher_stats: Any
    kls: Any


class TokenTerms(NamedTuple):
    live: Any
    pin: Any  # the gradient at the label
    a: Any
    b: Any  # this and the next two are None if their output has no gradient
    c: Any
    divergence_weight: Any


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
    saved: Saved,
    labels: tl.tensor,
    inv_temperature: tl.tensor,
    out: TokenTerms,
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
    r, c = _load_upstream(upstream.log_sum, token, n), tl.load(inv_temperature + token, mask=inside, other=1)
    log_p = _at_least(_load_row(saved.stats, STATS.log_probs, token, n), MIN_EXPONENT)
    log_sum, x = _load_row(saved.stats, STATS.log_sum, token, n), _load_row(saved.stats, STATS.label_logit, token, n)
    flat = r - e * _load_row(saved.stats, STATS.entropy, token, n)

    pin = (tl.exp(log_p) * (flat - e * log_p) - g * expm1(log_p)) * c + x * 0  # x·0 shows an overflow
    has_grad = (g != 0) | (e != 0) | (r != 0) | (pin != pin)
    if upstream.mean_logit is not None:
        uniform = _load_upstream(upstream.mean_logit, token, n) * c / vocab_size
        pin, has_grad = pin + uniform, has_grad | (uniform != 0)
        tl.store(out.c + token, uniform * scale, mask=inside)
    if upstream.divergence is not None:
        normalizers = Normalizers(
            student_maximum=_load_row(saved.stats, STATS.maximum, token, n),
            student_log_sum=log_sum,
            teacher_maximum=_load_row(saved.teacher_stats, STATS.maximum, token, n),
            teacher_log_sum=_load_row(saved.teacher_stats, STATS.log_sum, token, n),
        )
        y = _load_row(saved.teacher_stats, STATS.label_logit, token, n)
        pair = compare(_at_least(x, ABSENT), _at_least(y, ABSENT), c * LOG2_E, normalizers)
        term = gradient_term(pair, _load_row(saved.kls, KLS.student, token, n), mixture, KIND)
        weight = _load_upstream(upstream.divergence, token, n)
        pin, has_grad = pin + tl.where(weight * c == 0, 0, weight * c * term), has_grad | (weight != 0)
        tl.store(out.divergence_weight + token, weight * c * scale, mask=inside)
    if softcap is not None:
        pin *= softcap_slope(x, softcap)

    factor = tl.exp(-log_sum) * (c * scale)
    tl.store(out.live + token, has_grad & (tl.load(labels + token, mask=inside) != ignore_index), mask=inside)
    tl.store(out.pin + token, pin * scale, mask=inside)
    tl.store(out.a + token, (flat - g + e * log_sum) * factor, mask=inside)
    if upstream.entropy is not None:
        tl.store(out.b + token, -e * factor, mask=inside)


def token_terms(
    upstream: Upstream,
    saved: Saved,
    labels: Tensor,
    inv_temperature: Tensor,
    *,
    ignore_index: int,
    vocab_size: int,
    scale: float,
    softcap: float | None,
    beta: float,
) -> TokenTerms:
    n, new = len(labels), inv_temperature.new_empty
    optional = upstream.entropy, upstream.mean_logit, upstream.divergence
    out = TokenTerms(new(n, dtype=torch.bool), new(n, 1), new(n), *(None if x is None else new(n) for x in optional))
    launch(
        _token_terms,
        (ceil_div(n, 128),),
        Upstream(*(None if x is None else aligned(x) for x in upstream)),
        Saved(*(None if x is None else aligned(x) for x in saved)),
        aligned(labels),
        aligned(inv_temperature),
        out,
        n,
        ignore_index,
        vocab_size,
        scale,
        softcap,
        Mixture(teacher=beta, student=1 - beta),
        KIND=kind_of(beta),
        STATS=rows_of(TokenStats),
        KLS=rows_of(KLs),
        BLOCK=128,
    )
    return out
