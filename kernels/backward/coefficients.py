"""The per-token coefficients of the logit gradient, and the formula that every kernel which fills a slab applies."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..numerics import LN_2, MIN_EXPONENT


class Coefficients(NamedTuple):
    """With d = (x − maximum) / T, the gradient is exp(d)·(a + b·d) + c.

    Each is a vector, indexed by slot or through a `Listing`. They are 0 for the rows that pad a slab's last tile.
    """

    rate: Any
    maximum: Any
    a: Any
    b: Any = None  # None if the entropy has no gradient
    c: Any = None  # None if the mean logit has none


class Listing(NamedTuple):
    """Which token each row of a slab belongs to, for each band of its columns.

    A token's coefficients are then at index token + 1. Index 0 holds zeros, for the rows whose token is -1.
    """

    token: Any  # [bands, stride] int32
    band_rows: Any
    stride: Any


@triton.jit
def token_at(listing: Listing, rows: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.load(listing.token + column // listing.band_rows * listing.stride + rows)


@triton.jit
def load_coefficients(given: Coefficients, index: tl.tensor) -> Coefficients:
    """A Triton function cannot return None, so `a` fills the place of a coefficient that is compiled out."""
    a = tl.load(given.a + index)
    return Coefficients(
        rate=tl.load(given.rate + index),
        maximum=tl.load(given.maximum + index),
        a=a,
        b=a if given.b is None else tl.load(given.b + index) * LN_2,
        c=a if given.c is None else tl.load(given.c + index),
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
