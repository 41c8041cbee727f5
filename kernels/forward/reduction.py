"""Reduces a head's logits to per-token partial sums: the epilogue for one tile, and the buffers of a whole pass."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..constants import ceil_div, runs
from ..matmul.schedule import Tile
from ..matmul.tiles import Tiles
from ..numerics import ABSENT
from ..operands import aligned
from ..packing import Slots
from ..statistics import PartialSums, rows_of
from ..transform import Transform, to_logits, transform_of_rows
from .band_mass import sum_bands
from .merge import merge_tiles
from .top_k import Candidates, Top, empty_candidates, empty_top, record_candidates, select_top


class Wanted(NamedTuple):
    """What to compute besides the maximum and the sum of exponentials."""

    entropy: bool = False
    sum_p_squared: bool = False
    mean_logit: bool = False
    top_k: int = 0
    band_rows: int | None = None  # asks for the masses of bands of this width


class Reduced(NamedTuple):
    sums: Tensor  # the stacked PartialSums, [fields, N]
    band_mass: Tensor | None  # [bands, N]: each band's part of the sums' s
    tops: list[Top]  # one for each part of the vocabulary, in order


class Arguments(NamedTuple):
    label: Any
    rate: Any
    transform: Transform
    sums: PartialSums  # a sum that is None is compiled out
    stride: Any  # from one tile's sums and candidates to the next's
    candidates: Candidates


class PerToken(NamedTuple):
    rate: Any
    label: Any
    has_label: Any  # whether it lies in this tile
    any_label: Any  # a scalar


@triton.jit
def load_tokens(args: Arguments, tile: Tile) -> PerToken:
    label = tl.load(args.label + tile.rows)
    has_label = (label >= tile.first_column) & (label < tile.first_column + tile.columns.shape[0])
    return PerToken(tl.load(args.rate + tile.rows), label, has_label, tl.max(has_label.to(tl.int32), 0) > 0)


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
def reduce_tile(args: Arguments, per_token: PerToken, x: tl.tensor, tile: Tile) -> tl.tuple:
    """Stores the tile's partial sums. Returns m, x − m and u, in which the label counts as absent."""
    rows, columns, first = tile.rows, tile.columns, tile.first_column
    rate, label, has_label, any_label = per_token
    at = first // x.shape[1] * args.stride + rows
    x = to_logits(x, columns[None, :], columns[None, :] < tile.n, args.transform)
    logit_sum = tl.sum(x, 1)  # x is 0 past the vocabulary's edge
    # Few tiles hold the vocabulary's edge or a label, and the others skip these passes over x.
    if first + x.shape[1] > tile.n:
        left, right = _sides(tile, tile.n)
        x = tl.where(left < right, x, ABSENT)
    record_candidates(args.candidates, x, tile, at)
    if any_label:
        label_logit = tl.sum(tl.where(_is_at(tile, label), x, 0), 1)
        tl.store(args.sums.label_logit + rows, label_logit, mask=has_label)
        # Comparing again, with another value, is cheaper than what the compiler does to keep a tile of predicates.
        x = tl.where(_is_at(tile, tl.where(has_label, label, -1)), ABSENT, x)

    m = tl.max(x, 1)
    # Subtract, then scale. As one multiply-add, the maximum would keep a rounding error that overflows at a tiny T.
    below = x - m[:, None]
    u = tl.exp2(below * rate[:, None])
    # All sums come before any store. A store compiles to a branch, across which all of u would stay in registers.
    s, t, q = tl.sum(u, 1), tl.sum(u * below, 1), tl.sum(u * u, 1)
    tl.store(args.sums.m + at, m)
    tl.store(args.sums.s + at, s)
    if args.sums.t is not None:
        tl.store(args.sums.t + at, t)
    if args.sums.q is not None:
        tl.store(args.sums.q + at, q)
    if args.sums.logit_sum is not None:
        tl.store(args.sums.logit_sum + at, logit_sum)
    return m, below, u


def bytes_per_slot(wanted: Wanted, tile_count: int) -> int:
    """Of a `Reduction` that stores no logits."""
    return 4 * tile_count * (2 + wanted.entropy + wanted.sum_p_squared + wanted.mean_logit + 2 * wanted.top_k)


class Reduction:
    """The buffers of one head's pass, which goes through the slots in chunks of `size`.

    With `logits` the epilogue also stores them there, and the vocabulary goes through in parts of that width.
    """

    def __init__(
        self,
        token_count: int,
        vocab_rows: int,
        slots: Slots,
        transform: Transform,
        tiles: Tiles,
        wanted: Wanted,
        size: int,
        logits: Tensor | None = None,
    ) -> None:
        self._slots, self._transform, self._tile_width, self._band_rows = slots, transform, tiles.n, wanted.band_rows
        new, shape = slots.rate.new_empty, (ceil_div(vocab_rows, tiles.n), size)
        self.tile_sums = PartialSums(
            m=new(shape),
            s=new(shape),
            t=new(shape) if wanted.entropy else None,
            q=new(shape) if wanted.sum_p_squared else None,
            label_logit=new(size),
            logit_sum=new(shape) if wanted.mean_logit else None,
        )
        width = vocab_rows if logits is None else logits.shape[1]
        self.parts = runs(vocab_rows, width)
        self._candidates = empty_candidates(slots.rate, (ceil_div(width, tiles.n), size), wanted.top_k, logits)
        self.result = Reduced(
            sums=new(len(PartialSums._fields), token_count),
            band_mass=None if wanted.band_rows is None else new(ceil_div(vocab_rows, wanted.band_rows), token_count),
            tops=[empty_top(slots.rate, token_count, wanted.top_k) for _ in self.parts if wanted.top_k],
        )

    def arguments(self, chunk: slice, part: int = 0) -> Arguments:
        """Those with which a matmul over this chunk and part fills their share of the sums."""
        label, rate, transform, sums = self._slots.label, self._slots.rate, self._transform, self.tile_sums
        if chunk.start:
            label, rate = label[chunk], rate[chunk]
        if part:
            rows = self.parts[part]
            first_tile = rows.start // self._tile_width
            sums = PartialSums(*(x if x is None or x.dim() == 1 else x[first_tile:] for x in sums))
            label, transform = label - rows.start, transform_of_rows(transform, rows)
        return Arguments(label, rate, transform, sums, sums.m.shape[1], self._candidates)

    def finish(self, chunk: slice, part: int = 0) -> None:
        """Call it after that matmul. A chunk's last part completes its tokens in `result`."""
        (sums, band_mass, tops), slots, rows = self.result, self._slots, self.parts[part]
        if tops:
            select_top(self._candidates, slots, chunk, rows, self._tile_width, tops[part])
        if part == len(self.parts) - 1:
            merge_tiles(self.tile_sums, slots, chunk, rows.stop, sums)
            if self._band_rows is not None and band_mass is not None:
                maximum = aligned(sums[rows_of(PartialSums).m])
                sum_bands(self.tile_sums, maximum, slots, chunk, self._band_rows // self._tile_width, band_mass)
