"""One vocabulary row's term of a divergence, and of its gradient. ops/divergence.py is the twin in PyTorch.

p is the student's probability, q the teacher's, and r = log(p / q); docs/how-it-works.md calls the last two p′ and
Δ. All is computed from r, which comes from the gap between the two logits. So it stays accurate as the student nears
the teacher, and is exactly 0 where they are equal.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .numerics import ABSENT, LN_2, LOG2_E, clamp, expm1, quick_log
from .packing import of_token
from .statistics import KLs, Normalizers

FORWARD_KL, REVERSE_KL, MIXTURE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Mixture(NamedTuple):
    """The weights of the two heads in M. Both come from the host: near 1, fp32 would round 1 − β to 0."""

    teacher: float
    student: float


class Pair(NamedTuple):
    p: tl.tensor
    q: tl.tensor  # the gradient of the reverse KL does without it
    r: tl.tensor  # finite, also where a head bans the row


def mixture_of(beta: float) -> Mixture:
    return Mixture(teacher=beta, student=1 - beta)


def kind_of(beta: float) -> tl.constexpr:
    return FORWARD_KL if beta == 0 else REVERSE_KL if beta == 1 else MIXTURE


@triton.jit
def normalizers_of(by_token: Normalizers, token: tl.tensor) -> Normalizers:
    return Normalizers(
        student_maximum=of_token(by_token.student_maximum, token),
        student_log_sum=of_token(by_token.student_log_sum, token),
        teacher_maximum=of_token(by_token.teacher_maximum, token),
        teacher_log_sum=of_token(by_token.teacher_log_sum, token),
    )


@triton.jit
def _top_probability(maximum: tl.tensor, log_sum: tl.tensor) -> tl.tensor:
    """0 if all rows are banned."""
    return tl.where(maximum == ABSENT, 0, tl.exp2(-log_sum * LOG2_E))


@triton.jit
def compare(x: tl.tensor, y: tl.tensor, rate: tl.tensor, normalizers: Normalizers) -> Pair:
    """From the student's logits x and the teacher's y. `rate` and `normalizers` broadcast against them."""
    x_below, y_below = x - normalizers.student_maximum, y - normalizers.teacher_maximum
    p = tl.exp2(x_below * rate) * _top_probability(normalizers.student_maximum, normalizers.student_log_sum)
    q = tl.exp2(y_below * rate) * _top_probability(normalizers.teacher_maximum, normalizers.teacher_log_sum)
    r = (x_below - y_below) * (rate * LN_2) - (normalizers.student_log_sum - normalizers.teacher_log_sum)
    return Pair(p, q, clamp(r, -ABSENT))


@triton.jit
def kl_term(p: tl.tensor, q: tl.tensor, r: tl.tensor) -> tl.tensor:
    """p·r − p + q. The last two cancel in the sum over the rows, and make each term at least 0."""
    series = q * r * r * (1 / 2 + r * (1 / 3 + r * (1 / 8 + r * (1 / 30 + r * (1 / 144 + r * (1 / 840))))))
    return tl.where(tl.abs(r) < 0.25, series, p * r - p + q)


@triton.jit
def _less_log1p(s: tl.tensor) -> tl.tensor:
    """s − log(1 + s), for |s| up to 1/4."""
    tail = 1 / 6 - s * (1 / 7 - s * (1 / 8 - s * (1 / 9)))
    return s * s * (1 / 2 - s * (1 / 3 - s * (1 / 4 - s * (1 / 5 - s * tail))))


class _Mixed(NamedTuple):
    """A row of the mixture, in units of the greater of p and q."""

    m: tl.tensor
    m_less_one: tl.tensor  # with its own relative accuracy
    lesser: tl.tensor  # of p and q


@triton.jit
def _mix(r: tl.tensor, mixture: Mixture) -> _Mixed:
    lesser_weight = tl.where(r > 0, mixture.teacher, mixture.student)
    greater_weight = tl.where(r > 0, mixture.student, mixture.teacher)
    lesser = tl.exp2(-tl.abs(r) * LOG2_E)
    return _Mixed(greater_weight + lesser_weight * lesser, lesser_weight * expm1(-tl.abs(r)), lesser)


@triton.jit
def _mixture_terms(pair: Pair, mixture: Mixture) -> KLs:
    """The greater's `kl_term` is s − log(1 + s), so it also gives the logarithm that the lesser's needs."""
    m, s, lesser = _mix(pair.r, mixture)
    student_is_greater = pair.r > 0
    greater_term = tl.where(s > -0.25, _less_log1p(s), s - quick_log(m))
    lesser_term = kl_term(lesser, m, greater_term - s - tl.abs(pair.r))
    greater = tl.where(student_is_greater, pair.p, pair.q)
    return KLs(
        student=greater * tl.where(student_is_greater, greater_term, lesser_term),
        teacher=greater * tl.where(student_is_greater, lesser_term, greater_term),
    )


@triton.jit
def _student_ratio(r: tl.tensor, mixture: Mixture) -> tl.tensor:
    """log(p / m). With a small β it is tiny even where r is not, and the direct form would cancel."""
    s = mixture.teacher * expm1(-r)  # m / p − 1
    return tl.where(tl.abs(s) < 0.25, _less_log1p(s) - s, tl.minimum(r, 0) - quick_log(_mix(r, mixture).m))


@triton.jit
def kl_terms(x: tl.tensor, y: tl.tensor, pair: Pair, mixture: Mixture, KIND: tl.constexpr) -> KLs:
    student, teacher = tl.zeros_like(x), tl.zeros_like(x)
    if KIND == REVERSE_KL:
        student = kl_term(pair.p, pair.q, pair.r) + tl.where((y == ABSENT) & (x != ABSENT), float("inf"), 0)
    elif KIND == FORWARD_KL:
        teacher = kl_term(pair.q, pair.p, -pair.r) + tl.where((x == ABSENT) & (y != ABSENT), float("inf"), 0)
    else:
        student, teacher = _mixture_terms(pair, mixture)
    return KLs(student, teacher)


@triton.jit
def _excess(ratio: tl.tensor, kl: tl.tensor) -> tl.tensor:
    """For a one-hot student the two are equal but for rounding, which a low temperature would magnify."""
    return tl.where(tl.abs(ratio - kl) < kl * 2**-21, 0, ratio - kl)


@triton.jit
def gradient_term(pair: Pair, student_kl: tl.tensor, mixture: Mixture, KIND: tl.constexpr) -> tl.tensor:
    """The derivative of the divergence by the student's z."""
    if KIND == REVERSE_KL:
        term = pair.p * _excess(pair.r, student_kl)
    elif KIND == FORWARD_KL:  # p − q
        term = tl.where(pair.r > 0, -pair.p, pair.q) * expm1(-tl.abs(pair.r))
    else:
        term = mixture.student * pair.p * _excess(_student_ratio(pair.r, mixture), student_kl)
    return term
