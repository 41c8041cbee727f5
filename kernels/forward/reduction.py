"""The forward matmul's epilogue: reduces a tile of logits to per-token partial sums, and may keep it in 16 bits."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..matmul.stores import store_tile
from ..matmul.tiling import Tile
from ..numerics import ABSENT
from ..packing import Slots
from ..transform import Transform, to_logits
from .top_k import Candidates, record_candidates

EXPONENT_OFFSET = tl.constexpr(16.0)  # a trained model's greatest logit is positive, so this centres bf16's range
# A kept exponent e ≤ 0 is coded as a float with no sign, 4 bits of exponent and 12 of mantissa: bits 11 to 26 of the
# fp32 number 2 + 1024·|e|. It reaches 128, and is precise near 0, where the entropy's gradient follows it.
_CODE_SCALE, _CODE_SHIFT, _LAST_CODE = tl.constexpr(1024.0), tl.constexpr(11), tl.constexpr(2**16 - 1)
_CODE_LIMIT, _BITS_OF_TWO = tl.constexpr(2.0**17 - 8), tl.constexpr(0x40000000)


class TileSums(NamedTuple):
    """Each tile's `PartialSums`, as [tiles, slots]. A sum that is None is compiled out."""

    m: Tensor
    s: Tensor
    t: Tensor | None
    q: Tensor | None
    label_logit: Tensor  # [slots], since only one tile has it
    logit_sum: Tensor | None


class KeptExponents(NamedTuple):
    """The logits of a forward pass, kept so that their gradient needs no second matmul.

    Relative to its tile's maximum, a logit that matters lies in a narrow range, which 16 bits resolve finely. The logit
    itself in bf16 would be off by several percent of its probability.
    """

    exponents: Tensor  # [slots, rows]: (x − m)·rate, as a float or coded in int16
    m: Tensor  # [tiles, slots]: each tile's maximum
    slots: Slots


class KeptExponentials(NamedTuple):
    """The logits in a form that is already their gradient, but for a factor per token, if only log-probs have one."""

    exponentials: Tensor  # [slots, rows] bf16: 2^(x·rate − EXPONENT_OFFSET), and 0 at the label
    slots: Slots


class Arguments(NamedTuple):
    label: Tensor  # these two as in `Slots`, from the matmul's first slot on
    rate: Tensor
    first_row: int  # the vocabulary row of the product's first column
    transform: Transform
    sums: TileSums
    stride: int  # from one tile's sums and candidates to the next's
    candidates: Candidates
    kept: Tensor | None = None  # where the epilogue itself stores what it keeps, if the matmul cannot
    kept_stride: int | None = None
    # If given, by slot, the matmul has left an int8 product's row scales to the epilogue: x = product·unit + shift.
    unit: Tensor | None = None
    shift: Tensor | None = None


class PerToken(NamedTuple):
    rate: tl.tensor
    label: tl.tensor
    unit: tl.tensor  # a Triton function cannot return None, so `rate` stands in for these two if they are absent
    shift: tl.tensor


@triton.jit
def load_tokens(args: Arguments, tile: Tile) -> PerToken:
    """Any arithmetic on these would make the mainloop wait for them."""
    rate = tl.load(args.rate + tile.rows)
    unit = rate if args.unit is None else tl.load(args.unit + tile.rows)
    shift = rate if args.unit is None else tl.load(args.shift + tile.rows)
    return PerToken(rate, tl.load(args.label + tile.rows), unit, shift)


@triton.jit
def _sides(tile: Tile, column: tl.tensor) -> tl.tuple:
    """Two numbers that compare as the tile's columns do with `column`.

    In the tensor cores' layout, only two bits of a column depend on the thread. Without them the left side is a
    constant, which takes no register.
    """
    place = (tile.columns - tile.first_column)[None, :]
    return place & ~6, column - tile.first_column - (place & 6)


@triton.jit
def _is_at(tile: Tile, column: tl.tensor) -> tl.tensor:
    left, right = _sides(tile, column[:, None])
    return left == right


@triton.jit
def _exponentiate(x: tl.tensor, rate: tl.tensor) -> tl.tuple:
    """m, then x − m as a tile and a factor for each row, and u."""
    m = tl.max(x, 1)
    # Subtract, then scale. As one multiply-add, the maximum would keep a rounding error that overflows at a tiny T.
    below = x - m[:, None]
    return m, below, 1.0, tl.exp2(below * rate[:, None])


@triton.jit
def _exponentiate_unscaled(product: tl.tensor, rate: tl.tensor, unit: tl.tensor, shift: tl.tensor) -> tl.tuple:
    """The same with two operations fewer, which at a small H is a tenth of the int8 matmul's time.

    The cap keeps the multiply-add's rounding error small. It acts only at temperatures far below the logits' noise,
    where a tile is either redone or has no mass.
    """
    top = tl.max(product, 1)
    slope = tl.minimum(rate * unit, 2.0**20 / tl.abs(top))
    exponent = tl.fma(product, slope[:, None], -(top * slope)[:, None])
    return tl.fma(top, unit, shift), exponent, 1 / tl.maximum(rate, 1e-37), tl.exp2(exponent)


@triton.jit
def reduce_tile(args: Arguments, per_token: PerToken, x: tl.tensor, tile: Tile) -> tl.tuple:
    """Stores the tile's partial sums. Returns what `_exponentiate` does, in which the label counts as absent."""
    rows, columns, first = tile.rows, tile.columns, tile.first_column
    rate, label, unit, shift = per_token.rate, per_token.label - args.first_row, per_token.unit, per_token.shift
    has_label = (label >= first) & (label < first + columns.shape[0])
    any_label = tl.max(has_label.to(tl.int32), 0) > 0
    at = (args.first_row + first) // x.shape[1] * args.stride + rows
    if args.unit is None:
        x = to_logits(x, columns[None, :], columns[None, :] < tile.n, args.transform)
    elif args.transform.scale is not None:  # the only step that such a transform has
        unit, shift = unit * args.transform.scale, shift * args.transform.scale
    logit_sum = tl.sum(x, 1)  # x is 0 past the vocabulary's edge
    # Few tiles hold the vocabulary's edge or a label, and the others skip these passes over x.
    if first + x.shape[1] > tile.n:
        left, right = _sides(tile, tile.n)
        x = tl.where(left < right, x, ABSENT)
    record_candidates(args.candidates, x if args.unit is None else x * unit[:, None] + shift[:, None], tile, at)
    if any_label:
        if args.unit is None:  # or else the label's logit comes with its tile, which is always redone
            label_logit = tl.sum(tl.where(_is_at(tile, label), x, 0), 1)
            tl.store(args.sums.label_logit + rows, label_logit, mask=has_label)
        # Comparing again, with another value, is cheaper than what the compiler does to keep a tile of predicates.
        x = tl.where(_is_at(tile, tl.where(has_label, label, -1)), ABSENT, x)

    if args.unit is None:
        m, below, factor, u = _exponentiate(x, rate)
    else:
        m, below, factor, u = _exponentiate_unscaled(x, rate, unit, shift)
    # All sums come before any store. A store compiles to a branch, across which all of u would stay in registers.
    s, t, q = tl.sum(u, 1), tl.sum(u * below, 1) * factor, tl.sum(u * u, 1)
    tl.store(args.sums.m + at, m)
    tl.store(args.sums.s + at, s)
    if args.sums.t is not None:
        tl.store(args.sums.t + at, t)
    if args.sums.q is not None:
        tl.store(args.sums.q + at, q)
    if args.sums.logit_sum is not None:
        tl.store(args.sums.logit_sum + at, logit_sum)
    return m, below, factor, u


@triton.jit
def sum_tile(args: Arguments, per_token: PerToken, x: tl.tensor, tile: Tile) -> tl.tensor:
    """Keeps nothing. Returns x − m, for the comparison with a teacher."""
    return reduce_tile(args, per_token, x, tile)[1]


@triton.jit
def _code_rate(rate: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """A softcap's slope needs the logit back, so at a high temperature the code follows the logit instead."""
    if softcap is not None:
        rate = tl.maximum(rate, 1 / softcap)
    return rate * _CODE_SCALE


@triton.jit
def _encode(scaled: tl.tensor) -> tl.tensor:
    return (tl.minimum(scaled + 2, _CODE_LIMIT).to(tl.int32, bitcast=True) >> _CODE_SHIFT).to(tl.int16)


@triton.jit
def below_maximum(code: tl.tensor, rate: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """x − m, from the middle of a code's interval. The first code stands for exactly 0, and the last for −inf."""
    code = code.to(tl.int32) & _LAST_CODE
    middle = ((2 * code + 1) << (_CODE_SHIFT - 1) | _BITS_OF_TWO).to(tl.float32, bitcast=True)
    below = (2 - middle) * tl.where(rate > 0, 1 / _code_rate(rate, softcap), 0)
    return tl.where(code == _LAST_CODE, float("-inf"), tl.where(code == 0, 0, below))


@triton.jit
def _keep(args: Arguments, tile: Tile, x: tl.tensor) -> tl.tensor:
    if args.kept is not None:
        store_tile(args.kept, args.kept_stride, tile, x)
    return x


@triton.jit
def keep_exponents(args: Arguments, per_token: PerToken, x: tl.tensor, tile: Tile) -> tl.tensor:
    _, below, factor, _ = reduce_tile(args, per_token, x, tile)
    code_rate = _code_rate(per_token.rate, args.transform.softcap) * factor
    return _keep(args, tile, _encode(tl.abs(below) * code_rate[:, None]))


@triton.jit
def keep_fp32_exponents(args: Arguments, per_token: PerToken, x: tl.tensor, tile: Tile) -> tl.tensor:
    return _keep(args, tile, sum_tile(args, per_token, x, tile) * per_token.rate[:, None])


@triton.jit
def keep_exponentials(args: Arguments, per_token: PerToken, x: tl.tensor, tile: Tile) -> tl.tensor:
    m, _, _, u = reduce_tile(args, per_token, x, tile)
    return _keep(args, tile, u * tl.exp2(m * per_token.rate - EXPONENT_OFFSET)[:, None])
