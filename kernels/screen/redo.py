"""Chooses the tiles that each token needs exactly, and lists them for the tile matmul.

Rounding both operands gives a logit an error whose variance is (|h|²·step_w² + step_h²·|w|²) / 12. What that does to a
token's log-prob is the relative error of its sum over all rows but the label, times 1 − p[label]. So a token redoes
its heaviest tiles until the others' deviation is a tenth of `tolerance`.

That treats the errors as independent. But rows that are alike share the error of h, which then does not average out.
So the same choice also holds that part, summed plainly over the tiles, to a fifth of `tolerance`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backward.coefficients import Listing
from ..constants import SLOT_MULTIPLE, ceil_div
from ..forward.reduction import TileSums
from ..launcher import Launcher
from ..matmul.work_list import STRIP_ROWS, Strip, reserve_strips, write_strips, zeroed_work_list
from ..numerics import ABSENT, INTERPRETED, LN_2, LOG2_E, dot
from ..packing import Slots
from .quantize import Quantized

_SAMPLED_ROWS = tl.constexpr(32)  # of each tile


@triton.jit
def _typical(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The mean, unless one row is far above it: that row may be the one that holds the tile's mass."""
    return tl.maximum(tl.sum(x, 0) / count, tl.max(x, 0) / 2)


@triton.jit
def _shared_part(
    matrix: tl.tensor, first: tl.tensor, vocab_rows: tl.tensor, h: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """How much of a row's length it shares with the others of its tile, from the cosines within a sample.

    If that is ρ, the mean squared cosine exceeds that of unrelated rows, 1 / H, by ρ⁴.
    """
    i = tl.arange(0, _SAMPLED_ROWS)
    row = (first + i * (WIDTH // _SAMPLED_ROWS)).to(tl.int64)[:, None]
    gram = tl.zeros([_SAMPLED_ROWS, _SAMPLED_ROWS], tl.int32)
    for start in range(0, h, 256):
        column = start + tl.arange(0, 256)[None, :]
        x = tl.load(matrix + row * h + column, mask=(row < vocab_rows) & (column < h), other=0)
        gram = dot(x, tl.trans(x), gram)
    products, is_diagonal = gram.to(tl.float32), i[:, None] == i[None, :]
    inverse = 1 / tl.maximum(tl.sum(tl.where(is_diagonal, products, 0), 1), 1)
    squares = tl.where(is_diagonal, 0, products * products * inverse[:, None] * inverse[None, :])
    mean = tl.sum(tl.sum(squares, 1), 0) / (_SAMPLED_ROWS * (_SAMPLED_ROWS - 1))
    # The margins keep this at 0 on random data, despite the noise of this sample and of the mean row's.
    return tl.sqrt(tl.sqrt(tl.maximum(mean - 1.3 / h - 4e-5, 0)))


@triton.jit(do_not_specialize=["first_tile", "vocab_rows"])
def _tile_noise(
    matrix: tl.tensor,
    step: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    first_tile: tl.int32,
    vocab_rows: tl.int32,
    h: int,
    WIDTH: tl.constexpr,
) -> None:
    first = tl.program_id(0) * WIDTH
    row, count = first + tl.arange(0, WIDTH), tl.minimum(vocab_rows - first, WIDTH)
    steps, at = tl.load(step + row, mask=row < vocab_rows, other=0), out + 3 * (first_tile + tl.program_id(0))
    tl.store(at, _typical(steps * steps, count))
    tl.store(at + 1, _typical(tl.load(norm + row, mask=row < vocab_rows, other=0), count))
    tl.store(at + 2, _shared_part(matrix, first, vocab_rows, h, WIDTH))


def tile_noise(launch: Launcher, weight: Quantized, first_row: int, out: Tensor) -> None:
    """Fills these rows' part of `out`, [tiles, 3], with each tile's step_w², |w|² and `_shared_part`."""
    matrix, width = weight.operand.matrix, launch.tiles.n
    arguments = matrix, weight.operand.scale, weight.norm, out, first_row // width, *matrix.shape
    launch(_tile_noise, (ceil_div(len(matrix), width),), *arguments, WIDTH=width)


@triton.jit(do_not_specialize=["first_slot", "n", "tile_count", "ragged_tile"])
def _choose_tiles(
    sums: TileSums,
    noise: tl.tensor,
    hidden_step: tl.tensor,
    hidden_norm: tl.tensor,
    slots: Slots,
    redone: tl.tensor,
    tolerance: float,
    logit_scale: float,
    first_slot: tl.int32,
    n: tl.int64,
    tile_count: tl.int32,
    ragged_tile: tl.int32,
    stride: int,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    LOG2_TILES: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    count = tl.load(slots.live_count) - first_slot
    if tl.program_id(0) * SLOTS < count:
        slot, tile = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)[None, :], tl.arange(0, TILES)[:, None]
        real, rate, step = tile < tile_count, tl.load(slots.rate + first_slot + slot), tl.load(hidden_step + slot)
        at = tile.to(tl.int64) * stride + slot
        m, s = tl.load(sums.m + at, mask=real, other=ABSENT), tl.load(sums.s + at, mask=real, other=0)
        of_weight = tl.load(hidden_norm + slot) * tl.load(noise + 3 * tile, mask=real, other=0)
        of_hidden = step * step * tl.load(noise + 3 * tile + 1, mask=real, other=0)
        deviation = tl.sqrt((of_weight + of_hidden) * (1 / 12)) * logit_scale

        exponent = (m - tl.max(m, 0, keep_dims=True)) * rate
        peak, sigma = tl.exp2(exponent), deviation * rate * LN_2
        allowed = tl.sum(peak * s, 0, keep_dims=True) * tolerance
        # The error of the tile's greatest term. Where sigma nears 1, exp is far from linear, and the tail decides.
        error = tl.maximum(sigma * peak, (tl.exp2(exponent + sigma * (8 * LOG2_E)) - peak) * (1 / 20)) * (10 / allowed)
        shared = tl.sqrt(of_hidden * (1 / 12)) * tl.load(noise + 3 * tile + 2, mask=real, other=0) * logit_scale
        # A tile's cost is its share of the variance allowed, of the shared error, or of the bias: noise raises a sum by
        # sigma² / 2.
        plain = tl.maximum(sigma * sigma, shared * rate * LN_2 * 5)
        cost = tl.maximum(error * error, plain * peak * (1 / allowed)) * s

        # Bisects for the greatest cost below which all tiles together are affordable.
        low, high = tl.full([1, SLOTS], -LOG2_TILES, tl.float32), tl.zeros([1, SLOTS], tl.float32)
        for _ in range(6):
            middle = (low + high) / 2
            fits = tl.sum(tl.where(cost < tl.exp2(middle), cost, 0), 0, keep_dims=True) <= 1
            low, high = tl.where(fits, middle, low), tl.where(fits, high, middle)
        heavy = ~(cost + sigma * 0 < tl.exp2(low))  # so a NaN or an inf takes the exact path
        may_be_best = m + 5 * deviation > tl.max(m - 5 * deviation, 0, keep_dims=True)
        label = tl.load(slots.label + first_slot + slot)
        # The int8 pass does not give the label's logit, and may count the rows past the edge into its entropy.
        has_absent = ((label >= tile * WIDTH) & (label < tile * WIDTH + WIDTH)) | (tile == ragged_tile)
        token = tl.load(slots.token + first_slot + slot)
        tl.store(redone + tile * n + token, 1, mask=(heavy | may_be_best | has_absent) & real & (slot < count))


def choose_tiles(
    launch: Launcher,
    sums: TileSums,
    noise: Tensor,
    hidden: Quantized,
    slots: Slots,
    chunk: slice,
    vocab_rows: int,
    tolerance: float,
    logit_scale: float,
    redone: Tensor,
) -> None:
    """Sets `redone`, [tiles, N] uint8 zeros, for the tokens in a `chunk` of the slots, from their int8 `sums`."""
    tile_count, stride = sums.m.shape
    tiles = triton.next_power_of_2(tile_count)
    block_slots = 128 if INTERPRETED else min(128, max(1, 4096 // tiles))  # the interpreter pays for each CTA
    launch(
        _choose_tiles,
        ((chunk.stop - chunk.start) // block_slots,),
        sums,
        noise,
        hidden.operand.scale,
        hidden.norm,
        slots,
        redone,
        tolerance,
        logit_scale,
        chunk.start,
        redone.shape[1],
        tile_count,
        vocab_rows // launch.tiles.n,
        stride,
        WIDTH=launch.tiles.n,
        TILES=tiles,
        LOG2_TILES=tiles.bit_length() - 1,
        SLOTS=block_slots,
    )


class RedoLists(NamedTuple):
    """A list for each tile of a run of the vocabulary. Its last entry is repeated to the end of a strip."""

    token: Tensor  # [tiles, rows] int32: the tokens that need the tile
    row: Tensor  # [tiles, rows] int32: their rows in the listing
    work_list: Tensor


@triton.jit(do_not_specialize=["first_tile", "n"])
def _list_redone(
    redone: tl.tensor,
    listing: Listing,
    out: RedoLists,
    first_tile: tl.int32,
    n: tl.int64,
    rows: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    tokens, first = listing.token + tile * WIDTH // listing.band_rows * listing.stride, tile * rows
    count, last_rows = 0, tl.zeros([BLOCK], tl.int32)
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK)
        token = tl.load(tokens + row, mask=row < rows, other=-1)
        listed = tl.load(redone + (first_tile + tile) * n + token, mask=token >= 0, other=0).to(tl.int32)
        at = first + count + tl.cumsum(listed, 0) - 1
        tl.store(out.token + at, token, mask=listed != 0)
        tl.store(out.row + at, row, mask=listed != 0)
        count, last_rows = count + tl.sum(listed, 0), tl.where(listed != 0, row, last_rows)

    # The copies compute and store the same bits, so the epilogue needs no mask.
    strips, last_row, spare = tl.cdiv(count, STRIP_ROWS), tl.max(last_rows, 0), count + tl.arange(0, STRIP_ROWS)
    tl.store(out.token + first + spare, tl.load(tokens + last_row), mask=spare < strips * STRIP_ROWS)
    tl.store(out.row + first + spare, last_row, mask=spare < strips * STRIP_ROWS)
    first_strip = reserve_strips(out.work_list, strips, WIDTH)
    for start in range(0, strips, 128):
        index = start + tl.arange(0, 128)
        entry = first + index * STRIP_ROWS
        strip = Strip(row=entry, column=tile * WIDTH, a_row=entry, a_k=0, b_k=0, k=2**30, after=0)
        write_strips(out.work_list, first_strip + index, strip, index < strips)


def list_redone(launch: Launcher, redone: Tensor, listing: Listing, rows: int, vocab_rows: slice) -> RedoLists:
    """For the tokens in the first `rows` of the listing, whose first column is that of `vocab_rows`."""
    width = launch.tiles.n
    tiles = ceil_div(vocab_rows.stop - vocab_rows.start, width)
    token, row = redone.new_empty((2, tiles, rows), dtype=torch.int32).unbind()
    out = RedoLists(token, row, zeroed_work_list(token, tiles * rows // SLOT_MULTIPLE))
    sizes = vocab_rows.start // width, redone.shape[1], rows
    launch(_list_redone, (tiles,), redone, listing, out, *sizes, WIDTH=width, BLOCK=4096, num_warps=16)
    return out
