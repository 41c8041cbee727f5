"""One vocabulary row's term of a divergence, and of its gradient. ops/core/divergence.py is the twin in PyTorch.

p is the student's probability, q the teacher's, and r = log(p / q); docs/how-it-works.md calls the last two p′ and
Δ. All is computed from r, which comes from the gap between the two logits. So it stays accurate as the student nears
the teacher, and is exactly 0 where they are equal.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .numerics import ABSENT, LN_2, LOG2_E, expm1, log1p
from .statistics import KLs, Normalizers

FORWARD_KL, REVERSE_KL, MIXTURE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Mixture(NamedTuple):
    """The weights of the two heads in M. Both come from the host: near 1, fp32 would round 1 − β to 0."""

    teacher: Any
    student: Any


class Pair(NamedTuple):
    p: Any
    q: Any
    r: Any  # finite, also where a head bans the row


def kind_of(beta: float) -> int:
    return (FORWARD_KL if beta == 0 else REVERSE_KL if beta == 1 else MIXTURE).value


@triton.jit
def compare(x: tl.tensor, y: tl.tensor, rate: tl.tensor, normalizers: Normalizers) -> Pair:
    """From the student's logits x and the teacher's y. `rate` and `normalizers` broadcast against them."""
    x_below, y_below = x - normalizers.student_maximum, y - normalizers.teacher_maximum
    p = tl.where(x == ABSENT, 0, tl.exp2(x_below * rate - normalizers.student_log_sum * LOG2_E))
    q = tl.where(y == ABSENT, 0, tl.exp2(y_below * rate - normalizers.teacher_log_sum * LOG2_E))
    r = (x_below - y_below) * (rate * LN_2) - (normalizers.student_log_sum - normalizers.teacher_log_sum)
    return Pair(p, q, tl.where(r < ABSENT, ABSENT, tl.where(r > -ABSENT, -ABSENT, r)))  # these keep a NaN


@triton.jit
def _kl_term(p: tl.tensor, q: tl.tensor, r: tl.tensor) -> tl.tensor:
    """p·r − p + q. The last two cancel in the sum over the rows, and make each term at least 0."""
    series = q * r * r * (1 / 2 + r * (1 / 3 + r * (1 / 8 + r * (1 / 30 + r * (1 / 144 + r * (1 / 840))))))
    return tl.where(tl.abs(r) < 0.25, series, p * r - p + q)


@triton.jit
def _log_ratios_to_mixture(r: tl.tensor, mixture: Mixture) -> tl.tuple:
    """log(p / m) and log(q / m), by way of the greater of p and q."""
    lesser_weight = tl.where(r > 0, mixture.teacher, mixture.student)
    greater_weight = tl.where(r > 0, mixture.student, mixture.teacher)
    shortfall = lesser_weight * expm1(-tl.abs(r))  # m over the greater, less 1
    direct = tl.log(greater_weight + lesser_weight * tl.exp(-tl.abs(r)))
    of_greater = -tl.where(shortfall > -0.5, log1p(shortfall), direct)
    return tl.where(r > 0, of_greater, of_greater + r), tl.where(r > 0, of_greater - r, of_greater)


@triton.jit
def kl_terms(x: tl.tensor, y: tl.tensor, pair: Pair, mixture: Mixture, KIND: tl.constexpr) -> KLs:
    student, teacher = tl.zeros_like(x), tl.zeros_like(x)
    if KIND == REVERSE_KL:
        student = _kl_term(pair.p, pair.q, pair.r) + tl.where((y == ABSENT) & (x != ABSENT), float("inf"), 0)
    elif KIND == FORWARD_KL:
        teacher = _kl_term(pair.q, pair.p, -pair.r) + tl.where((x == ABSENT) & (y != ABSENT), float("inf"), 0)
    else:
        m = mixture.teacher * pair.q + mixture.student * pair.p
        student_ratio, teacher_ratio = _log_ratios_to_mixture(pair.r, mixture)
        student, teacher = _kl_term(pair.p, m, student_ratio), _kl_term(pair.q, m, teacher_ratio)
    return KLs(student, teacher)


@triton.jit
def gradient_term(pair: Pair, student_kl: tl.tensor, mixture: Mixture, KIND: tl.constexpr) -> tl.tensor:
    """The derivative of the divergence by the student's z."""
    if KIND == REVERSE_KL:
        term = pair.p * (pair.r - student_kl)
    elif KIND == FORWARD_KL:  # p − q
        term = tl.where(pair.r > 0, -pair.p, pair.q) * expm1(-tl.abs(pair.r))
    else:
        student_ratio, _ = _log_ratios_to_mixture(pair.r, mixture)
        term = mixture.student * pair.p * (student_ratio - student_kl)
    return term
