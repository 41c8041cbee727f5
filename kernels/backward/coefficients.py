"""The per-token coefficients of the logit gradient, and the formula that every kernel which fills a slab applies."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..divergence import Mixture, Pair, gradient_term
from ..numerics import LN_2, LOG2_E, MIN_EXPONENT
from ..packing import of_token
from ..statistics import Normalizers


class Coefficients(NamedTuple):
    """With d = (x − maximum) / T, the gradient is exp(d)·(a + b·d) + c. Each is a vector over the tokens."""

    rate: Any  # given as 1 / T; `load_coefficients` turns it into log₂(e) / T
    maximum: Any
    a: Any
    b: Any = None  # None if the entropy has no gradient
    c: Any = None  # None if the mean logit has none


class DivergenceCoefficients(NamedTuple):
    """What the divergence's part of the gradient needs. All but the last are vectors over the tokens."""

    weight: Any  # the divergence's upstream gradient, times the slope from W·h to z
    student_kl: Any
    student_log_sum: Any
    teacher_maximum: Any
    teacher_log_sum: Any
    mixture: Mixture


class Listing(NamedTuple):
    """Which token lies in which row of a slab, for each band of its columns. The exact backward has just one band."""

    token: Any  # [bands, stride] int32: the token in each row, then -1
    row: Any  # [bands, stride] int32: each token's row, or -1
    band_rows: Any
    stride: Any


@triton.jit
def token_at(listing: Listing, rows: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.load(listing.token + column // listing.band_rows * listing.stride + rows)


@triton.jit
def load_coefficients(given: Coefficients, token: tl.tensor) -> Coefficients:
    """A Triton function cannot return None, so `a` fills the place of a coefficient that is compiled out."""
    a = of_token(given.a, token)
    return Coefficients(
        rate=of_token(given.rate, token) * LOG2_E,
        maximum=of_token(given.maximum, token),
        a=a,
        b=a if given.b is None else of_token(given.b, token) * LN_2,
        c=a if given.c is None else of_token(given.c, token),
    )


@triton.jit
def as_columns(x: Coefficients) -> Coefficients:
    return Coefficients(
        rate=x.rate[:, None], maximum=x.maximum[:, None], a=x.a[:, None], b=x.b[:, None], c=x.c[:, None]
    )


@triton.jit
def apply_coefficients(given: Coefficients, loaded: Coefficients, exponent: tl.tensor) -> tl.tensor:
    """The gradient before the softcap's slope. `exponent` is (x − maximum)·rate, and `loaded` broadcasts against it."""
    if given.b is None:
        dx = tl.exp2(exponent) * loaded.a
    else:
        exponent = tl.maximum(exponent, MIN_EXPONENT)
        dx = (loaded.a + loaded.b * exponent) * tl.exp2(exponent)
    if given.c is not None:
        dx += loaded.c
    return dx


class TokenDivergence(NamedTuple):
    """The entries of `DivergenceCoefficients` for some tokens."""

    weight: Any
    student_kl: Any
    normalizers: Normalizers


@triton.jit
def load_divergence(given: DivergenceCoefficients, loaded: Coefficients, token: tl.tensor) -> TokenDivergence:
    normalizers = Normalizers(
        student_maximum=loaded.maximum,
        student_log_sum=of_token(given.student_log_sum, token),
        teacher_maximum=of_token(given.teacher_maximum, token),
        teacher_log_sum=of_token(given.teacher_log_sum, token),
    )
    return TokenDivergence(of_token(given.weight, token), of_token(given.student_kl, token), normalizers)


@triton.jit
def divergence_part(
    given: DivergenceCoefficients, loaded: TokenDivergence, pair: Pair, KIND: tl.constexpr
) -> tl.tensor:
    """What to add to that gradient. An infinite divergence that the loss ignores adds nothing."""
    term = gradient_term(pair, loaded.student_kl, given.mixture, KIND)
    return tl.where(loaded.weight == 0, 0, loaded.weight * term)
