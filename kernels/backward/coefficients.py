"""The formula of the logit gradient, which every kernel that fills a slab applies to the tokens' `Coefficients`."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..divergence import Mixture, Pair, gradient_term
from ..numerics import LN_2, LOG2_E, MIN_EXPONENT
from ..packing import of_token
from ..statistics import Coefficients, DivergenceCoefficients, Normalizers


class Loaded(NamedTuple):
    """The `Coefficients` of some tokens, for exponents of 2."""

    rate: tl.tensor
    maximum: tl.tensor
    a: tl.tensor
    b: tl.tensor
    c: tl.tensor


class Listing(NamedTuple):
    """Which token lies in which row of a slab, for each band of its columns. The exact backward has just one band."""

    token: Tensor  # [bands, stride] int32: the token in each row, then -1
    row: Tensor  # [bands, stride] int32: each token's row, or -1
    band_rows: int
    stride: int


@triton.jit
def token_at(listing: Listing, rows: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.load(listing.token + column // listing.band_rows * listing.stride + rows)


@triton.jit
def load_unscaled(given: Coefficients, token: tl.tensor) -> Loaded:
    """With no arithmetic, for which a mainloop would have to wait. `a` stands in for one that is compiled out."""
    a = of_token(given.a, token)
    b, c = a if given.b is None else of_token(given.b, token), a if given.c is None else of_token(given.c, token)
    return Loaded(of_token(given.inv_temperature, token), of_token(given.maximum, token), a, b, c)


@triton.jit
def in_base_two(x: Loaded) -> Loaded:
    return Loaded(x.rate * LOG2_E, x.maximum, x.a, x.b * LN_2, x.c)


@triton.jit
def load_coefficients(given: Coefficients, token: tl.tensor) -> Loaded:
    return in_base_two(load_unscaled(given, token))


@triton.jit
def as_columns(x: Loaded) -> Loaded:
    return Loaded(rate=x.rate[:, None], maximum=x.maximum[:, None], a=x.a[:, None], b=x.b[:, None], c=x.c[:, None])


@triton.jit
def apply_coefficients(given: Coefficients, loaded: Loaded, exponent: tl.tensor) -> tl.tensor:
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

    weight: tl.tensor
    student_kl: tl.tensor
    normalizers: Normalizers


@triton.jit
def load_divergence(given: DivergenceCoefficients, loaded: Loaded, token: tl.tensor) -> TokenDivergence:
    normalizers = Normalizers(
        student_maximum=loaded.maximum,
        student_log_sum=of_token(given.student_log_sum, token),
        teacher_maximum=of_token(given.teacher_maximum, token),
        teacher_log_sum=of_token(given.teacher_log_sum, token),
    )
    return TokenDivergence(of_token(given.weight, token), of_token(given.student_kl, token), normalizers)


@triton.jit
def divergence_part(loaded: TokenDivergence, pair: Pair, mixture: Mixture, KIND: tl.constexpr) -> tl.tensor:
    """What to add to that gradient. An infinite divergence that the loss ignores adds nothing."""
    term = gradient_term(pair, loaded.student_kl, mixture, KIND)
    return tl.where(loaded.weight == 0, 0, loaded.weight * term)
