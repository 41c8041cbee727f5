"""Lets the exponentials that forward kept serve as the slab, with no pass over them.

They are the logit gradient but for one factor per token, which the two gradient matmuls can apply. That holds while
they are within bf16's range. If a token's are not, the slab is recomputed. The choice is made on the device.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..forward.reduction import EXPONENT_OFFSET
from ..launcher import Launcher
from ..matmul.tile_scheduler import EXTENT_WORDS, clear_counters
from ..numerics import LOG2_E, round_to
from ..packing import Slots
from ..statistics import Coefficients

# Sizes between the inverse of this and itself leave room in fp32's range for a sum over the vocabulary.
_RANGE = tl.constexpr(2.0**96)


class Factors(NamedTuple):
    factor: Tensor  # [N]; 1 if the slab is recomputed
    pin: Tensor  # [N]: the gradient at the label, which is written over the slab, divided by that factor
    recomputed: Tensor  # a matmul's extent: all the live slots, or none


@triton.jit
def _in_range(x: tl.tensor) -> tl.tensor:
    return (tl.abs(x) > 1 / _RANGE) & (tl.abs(x) < _RANGE)


@triton.jit
def _greatest(coefficients: Coefficients, token: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The exponential of the token's greatest logit."""
    rate = tl.load(coefficients.inv_temperature + token, mask=live, other=0) * LOG2_E
    return tl.exp2(tl.load(coefficients.maximum + token, mask=live, other=0) * rate - EXPONENT_OFFSET)


@triton.jit(do_not_specialize=["n"])
def _exponential_factors(
    coefficients: Coefficients,
    pins: tl.tensor,
    log_probs: tl.tensor,
    slots: Slots,
    out: Factors,
    n: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    misfits = 0
    for start in range(0, n, BLOCK):
        token = start + tl.arange(0, BLOCK)
        live = tl.load(slots.slot + token, mask=token < n, other=-1) >= 0
        greatest = _greatest(coefficients, token, live)
        factor = tl.load(coefficients.a + token, mask=live, other=1) / greatest
        # For a confident token, −log p is what the other ids hold together.
        others = greatest * tl.minimum(-tl.load(log_probs + token, mask=live, other=-1), 1)
        pin = tl.load(pins + token, mask=live, other=0) / factor
        fits = _in_range(greatest) & _in_range(others) & _in_range(factor) & (tl.abs(pin) < _RANGE)
        misfits += tl.sum((live & ~fits).to(tl.int32), 0)
    for start in range(0, n, BLOCK):
        token = start + tl.arange(0, BLOCK)
        used = token < tl.where(misfits == 0, n, 0)
        factor = tl.where(used, tl.load(coefficients.a + token, mask=used) / _greatest(coefficients, token, used), 1)
        # Multiplying the hidden states by the factor adds a rounding to dW. So its largest term, the pin, is spared
        # one: the factor takes up the error of rounding it.
        exact = tl.load(pins + token, mask=token < n)
        pin = round_to(exact / factor, tl.bfloat16)
        tl.store(out.factor + token, tl.where(used & _in_range(pin), exact / pin, factor), mask=token < n)
        tl.store(out.pin + token, pin, mask=token < n)
    clear_counters(out.recomputed)
    tl.store(out.recomputed, tl.where(misfits == 0, 0, tl.load(slots.live_count)))


def exponential_factors(
    launch: Launcher, coefficients: Coefficients, pins: Tensor, log_probs: Tensor, slots: Slots
) -> Factors:
    """Also decides whether the slab has to be recomputed."""
    n, new = pins.shape[0], pins.new_empty
    out = Factors(new(n), new(n), new(EXTENT_WORDS, dtype=torch.int32))
    launch(_exponential_factors, (1,), coefficients, pins, log_probs, slots, out, n, BLOCK=2048, num_warps=16)
    return out
