"""Arithmetic that must be exact on every backend of Triton, its interpreter included."""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from . import constants
from .cards import is_interpreted

INTERPRETED = tl.constexpr(is_interpreted())
ABSENT = tl.constexpr(constants.ABSENT)
MIN_EXPONENT = tl.constexpr(constants.MIN_EXPONENT)
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in an fp32's low bits


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if INTERPRETED and a.dtype.is_floating():  # the interpreter would multiply bf16's bits as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, out_dtype=acc.dtype)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds fp32 to DTYPE, to the nearest even."""
    if INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter would truncate
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`narrow`, and back to fp32."""
    if not INTERPRETED and tl.bfloat16 == DTYPE and is_cuda():
        # Converting one number runs on the same slow unit as exp2. Converting a pair (x and 0) does not.
        result = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", [x], tl.float32, True, 1)
    else:
        result = narrow(x, DTYPE).to(tl.float32)
    return result


@triton.jit
def clamp(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """To ±LIMIT. It keeps a NaN."""
    return tl.clamp(x, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The hardware's tanh has 11 good bits. Near 0, where the exponential form cancels, this takes the series."""
    x2 = x * x
    series = x + x * x2 * (-1 / 3 + x2 * (2 / 15 + x2 * (-17 / 315 + x2 * (62 / 2835))))
    return tl.where(x2 < 0.0625, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of 1 + x."""
    y = 1 + x
    return tl.where(y == 1, x, tl.log(y) * (x / (y - 1)))


@triton.jit
def quick_log(x: tl.tensor) -> tl.tensor:
    """One instruction in place of dozens. Its absolute error is 2e-7 near 1, so it is not for results near 0."""
    if not INTERPRETED and is_cuda():
        result = tl.inline_asm_elementwise("lg2.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1) * LN_2
    else:
        result = tl.log(x)
    return result


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """exp(x) − 1. Near 0, where that form cancels, this takes the series."""
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return tl.where(tl.abs(x) < 0.25, series, tl.exp2(x * LOG2_E) - 1)
