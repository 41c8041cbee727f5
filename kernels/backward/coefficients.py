"""The per-token coefficients of the logit gradient, and the formula that every kernel which fills a slab applies."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..numerics import LN_2, LOG2_E, MIN_EXPONENT


class Coefficients(NamedTuple):
    """With d = (x − maximum) / T, the gradient is exp(d)·(a + b·d) + c. Each is a vector over the tokens."""

    rate: Any  # given as 1 / T; `load_coefficients` turns it into log₂(e) / T
    maximum: Any
    a: Any
    b: Any = None  # None if the entropy has no gradient
    c: Any = None  # None if the mean logit has none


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
def of_token(vector: tl.tensor, token: tl.tensor) -> tl.tensor:
    """0 for the token -1, so that the rows which pad a slab's last tile get no gradient."""
    return tl.load(vector + token, mask=token >= 0, other=0)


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
