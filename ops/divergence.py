"""One vocabulary row's term of a divergence, and of its gradient. kernels/divergence.py is the twin in Triton.

p is the student's probability, q the teacher's, and r = log(p / q); docs/how-it-works.md calls the last two p′ and
Δ. All is computed from r, which comes from the gap between the two logits. So it stays accurate as the student nears
the teacher, and is exactly 0 where they are equal.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.constants import ABSENT
from ..kernels.statistics import KLs, Normalizers

FORWARD_KL, REVERSE_KL = 0.0, 1.0  # as values of β


class Pair(NamedTuple):
    p: Tensor
    q: Tensor
    r: Tensor  # finite, also where a head bans the row


def compare(x: Tensor, y: Tensor, inv_temperature: Tensor, normalizers: Normalizers) -> Pair:
    """From the student's logits x and the teacher's y. The other arguments broadcast against them."""
    x_below, y_below = x - normalizers.student_maximum, y - normalizers.teacher_maximum
    p = (x_below * inv_temperature - normalizers.student_log_sum).exp().masked_fill(x == ABSENT, 0)
    q = (y_below * inv_temperature - normalizers.teacher_log_sum).exp().masked_fill(y == ABSENT, 0)
    r = (x_below - y_below) * inv_temperature - (normalizers.student_log_sum - normalizers.teacher_log_sum)
    return Pair(p, q, r.clamp(ABSENT, -ABSENT))


def _kl_term(p: Tensor, q: Tensor, r: Tensor) -> Tensor:
    """p·r − p + q. The last two cancel in the sum over the rows, and make each term at least 0."""
    series = q * r * r * (1 / 2 + r * (1 / 3 + r * (1 / 8 + r * (1 / 30 + r * (1 / 144 + r * (1 / 840))))))
    return torch.where(r.abs() < 0.25, series, p * r - p + q)


def _log_ratios_to_mixture(r: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """log(p / m) and log(q / m), by way of the greater of p and q."""
    teacher, student = r.new_full((), beta), r.new_full((), 1 - beta)
    lesser_weight, greater_weight = torch.where(r > 0, teacher, student), torch.where(r > 0, student, teacher)
    shortfall = lesser_weight * (-r.abs()).expm1()  # m over the greater, less 1
    direct = (greater_weight + lesser_weight * (-r.abs()).exp()).log()
    of_greater = -torch.where(shortfall > -0.5, shortfall.log1p(), direct)
    return of_greater + r.clamp(max=0), of_greater - r.clamp(min=0)


def _student_ratio(r: Tensor, beta: float) -> Tensor:
    """log(p / m). With a small β it is tiny even where r is not, and the way through the greater would cancel."""
    s = beta * (-r).expm1()  # m / p − 1
    return torch.where(s.abs() < 0.5, -s.log1p(), _log_ratios_to_mixture(r, beta)[0])


def kl_terms(x: Tensor, y: Tensor, inv_temperature: Tensor, normalizers: Normalizers, beta: float) -> KLs:
    p, q, r = compare(x, y, inv_temperature, normalizers)
    if beta == REVERSE_KL:
        return KLs(
            _kl_term(p, q, r) + torch.where((y == ABSENT) & (x != ABSENT), torch.inf, r * 0), torch.zeros_like(r)
        )
    if beta == FORWARD_KL:
        return KLs(
            torch.zeros_like(r), _kl_term(q, p, -r) + torch.where((x == ABSENT) & (y != ABSENT), torch.inf, r * 0)
        )
    m = beta * q + (1 - beta) * p
    student_ratio, teacher_ratio = _log_ratios_to_mixture(r, beta)
    return KLs(_kl_term(p, m, student_ratio), _kl_term(q, m, teacher_ratio))


def divergence_of(kls: KLs, beta: float) -> Tensor:
    if beta in (FORWARD_KL, REVERSE_KL):
        return kls.student + kls.teacher  # one of them is 0
    return (1 - beta) * kls.student + beta * kls.teacher


def _excess(ratio: Tensor, kl: Tensor) -> Tensor:
    """For a one-hot student the two are equal but for rounding, which a low temperature would magnify."""
    return torch.where((ratio - kl).abs() < kl * 2**-21, 0, ratio - kl)


def gradient_term(pair: Pair, student_kl: Tensor, beta: float) -> Tensor:
    """The derivative of the divergence by the student's z."""
    if beta == REVERSE_KL:
        return pair.p * _excess(pair.r, student_kl)
    if beta == FORWARD_KL:  # p − q
        return torch.where(pair.r > 0, -pair.p, pair.q) * (-pair.r.abs()).expm1()
    return (1 - beta) * pair.p * _excess(_student_ratio(pair.r, beta), student_kl)
