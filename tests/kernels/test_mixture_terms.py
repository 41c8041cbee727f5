"""One row's terms of the mixture, and of its gradient, are as accurate as their fp32 instructions allow."""

import math

import pytest
import torch

pytest.importorskip("triton")

import mpmath
import triton
import triton.language as tl

from logitless.kernels.divergence import MIXTURE, Mixture, Pair, gradient_term, kl_terms

ROUNDING = 2**-24  # the relative error of one operation, which is half an ulp
EXP2_ERROR = 4 * ROUNDING  # relative
LOG_ERROR = 2e-7  # absolute; far from 1 it is a few ulp instead
GREATER = 0.75  # of p and q


@triton.jit
def _terms(inputs, out, mixture, N: tl.constexpr):
    i = tl.arange(0, N)
    pair = Pair(tl.load(inputs + i), tl.load(inputs + N + i), tl.load(inputs + 2 * N + i))
    zeros = tl.zeros_like(pair.r)  # for the logits, which the mixture does not read, and for the student's KL
    kls = kl_terms(zeros, zeros, pair, mixture, MIXTURE)
    tl.store(out + i, kls.student)
    tl.store(out + N + i, kls.teacher)
    tl.store(out + 2 * N + i, gradient_term(pair, zeros, mixture, MIXTURE))


def grid(beta):
    """1024 values of r. Half of them lie within 5% of a point at which a series hands over."""
    sides = []
    for sign, weight in (1, beta), (-1, 1 - beta):  # the weight of the lesser of p and q
        edges = [0.25, math.log1p(math.expm1(0.25) / (1 - weight))]  # of `expm1` and of `kl_term`
        edges += [-math.log1p(-0.25 / weight)] if weight > 0.25 else []  # of the logarithm
        edges += [math.log1p(0.25 / beta)] if sign < 0 else []  # of the gradient's
        dense = torch.cat([edge * torch.linspace(0.95, 1.05, 256 // len(edges)) for edge in edges])
        sides += [sign * dense, sign * torch.logspace(-5, math.log10(80), 512 - len(dense))]
    return torch.cat(sides)


def reference(r, beta):
    """p and q, then the student's term, the teacher's, and the gradient's."""
    with mpmath.workdps(50):
        r, beta = mpmath.mpf(r), mpmath.mpf(beta)
        p, q = GREATER * mpmath.exp(min(r, 0)), GREATER * mpmath.exp(min(-r, 0))
        m = beta * q + (1 - beta) * p
        terms = [x * mpmath.log(x / m) - x + m for x in (p, q)]
        return [float(x) for x in (p, q, *terms, (1 - beta) * p * mpmath.log(p / m))]


def truncation(s):
    """Of the series for s − log(1 + s)."""
    return abs(s) ** 10 / 10 / (1 - abs(s))


def relative_bounds(r, beta):
    """Carries the errors of exp2 and the logarithm through to the three terms. Each d_x is the absolute error of x."""
    gap, weight = abs(r), beta if r > 0 else 1 - beta
    lesser, s = math.exp(-gap), weight * math.expm1(-gap)  # in units of the greater of p and q
    m, high = 1 + s, -math.log1p(s)
    low = high - gap  # high and low are log(greater / m) and log(lesser / m)
    high_term, low_term = s + high, lesser * low - m * math.expm1(low)

    # A series gets 6 roundings, its truncation included, and the logarithm's has a truncation of its own.
    # Within 1% of a series' end, either side may have been taken.
    d_lesser = lesser * (EXP2_ERROR + 2 * ROUNDING * gap)
    d_m = weight * d_lesser + 3 * ROUNDING * m
    d_s = 6 * ROUNDING * -s + (weight * d_lesser if gap > 0.99 * 0.25 else 0)
    if -s < 0.99 * 0.25:
        d_high = d_s / m + 2 * ROUNDING * high + truncation(s)
        d_high_term = d_s * -s / m + 6 * ROUNDING * high_term + truncation(s)
    else:
        d_high = LOG_ERROR + d_m / m + 8 * ROUNDING * high
        d_high_term = d_high + d_s
    d_low = d_high + ROUNDING * -low  # large beside `low` itself if the lesser has nearly all the weight
    if -low < 0.99 * 0.25:
        d_low_term = lesser * (d_low - low) * d_low + (d_m / m + 6 * ROUNDING) * low_term
    else:
        d_low_term = lesser * d_low + (d_lesser + 2 * ROUNDING * lesser) * (1 - low) + d_m

    kls = d_high_term / high_term, d_low_term / low_term
    if r > 0:
        gradient = d_high / high
    elif (excess := beta * math.expm1(gap)) < 0.99 * 0.25:  # m / p − 1, which has the same series
        d_exp = math.exp(gap) * (EXP2_ERROR + 2 * ROUNDING * gap) if gap > 0.99 * 0.25 else 0
        gradient = (8 * ROUNDING * excess + beta * d_exp + truncation(excess)) / -low
    else:
        gradient = (LOG_ERROR + d_m / m + 8 * ROUNDING * high) / -low + ROUNDING
    bounds = (*kls, gradient) if r > 0 else (*reversed(kls), gradient)
    return [bound + 4 * ROUNDING for bound in bounds]  # for the last factors


@pytest.mark.parametrize("beta", [1e-6, 1e-3, 0.03, 0.26, 0.3, 0.5, 0.9, 0.99, 1 - 1e-3])
def test_the_terms_are_within_their_error_bounds(beta, device):
    r = grid(beta)
    exact = torch.tensor([reference(x, beta) for x in r.tolist()], dtype=torch.float64).T
    bounds = torch.tensor([relative_bounds(x, beta) for x in r.tolist()], dtype=torch.float64).T
    inputs = torch.stack([*exact[:2].float(), r]).to(device)
    out = torch.full_like(inputs, torch.nan)
    _terms[(1,)](inputs, out, Mixture(teacher=beta, student=1 - beta), N=len(r))
    errors = (out.cpu() / exact[2:] - 1).abs()
    for name, error, bound in zip(("student", "teacher", "gradient"), errors, bounds, strict=True):
        worst = (error / bound).argmax()
        assert (error <= bound).all(), f"{name} at r = {r[worst]:g}: {error[worst]:.1e} > {bound[worst]:.1e}"
