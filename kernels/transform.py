"""From W·h to the logit x, and the slope of that map. Every kernel that makes logits goes through here."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .numerics import ABSENT, round_to, tanh


class Transform(NamedTuple):
    """A step that is None is compiled out."""

    compensation: float | None  # gives W·h back what it loses, on average, to tensor cores that truncate their sums
    bias: Tensor | None  # fp32, one for each column of the product
    round_like: tl.tensor | None  # an empty tensor of the dtype to round to
    scale: float | None
    softcap: float | None


@triton.jit
def _rounded_product(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """x·factor, rounded. The compiler could fuse a plain product with backward's x − M, and so change its bits."""
    return tl.fma(x, factor, 0.0)


@triton.jit
def to_logits(x: tl.tensor, columns: tl.tensor, real: tl.tensor, transform: Transform) -> tl.tensor:
    """`columns` and `real` (whether the column exists) broadcast against x."""
    # A logit of -inf bans its token. It can come from the bias, or from rounding a very low logit to fp16.
    MAY_BAN: tl.constexpr = transform.bias is not None or (
        transform.round_like is not None and transform.round_like.dtype.element_ty == tl.float16
    )
    if transform.compensation is not None:
        x = _rounded_product(x, transform.compensation)
    if transform.softcap is not None or MAY_BAN:
        x += x * 0  # turns inf into NaN, so that softcap or a -inf bias cannot hide an overflow
    if transform.bias is not None:
        x += tl.load(transform.bias + columns, mask=real, other=0).to(tl.float32)
    if transform.round_like is not None:
        x = round_to(x, transform.round_like.dtype.element_ty)
    if transform.scale is not None:
        x = _rounded_product(x, transform.scale)
    if transform.softcap is not None:
        x = _rounded_product(tanh(x * (1 / transform.softcap)), transform.softcap)
    elif MAY_BAN:
        x = tl.where(x < ABSENT, ABSENT, x)
    return x


@triton.jit
def softcap_slope(x: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    t = x * (1 / softcap)
    return tl.maximum(1 - t * t, 0)
