"""The exact K best logits of each token, by a K-way merge of its tiles."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import ceil_div
from ..launcher import Launcher
from ..matmul.stores import store_tile
from ..matmul.tiling import Tile
from ..packing import Slots

_NO_COLUMN = tl.constexpr(2**31 - 1)


class Top(NamedTuple):
    logits: Tensor  # [N, K] fp32, falling
    columns: Tensor  # [N, K] int32, counted from this rank's first vocabulary row


class Candidates(NamedTuple):
    """What the forward pass leaves for the merge. None is compiled out."""

    best: Tensor | None = None  # [tiles, slots]: each tile's greatest logit
    best_column: Tensor | None = None  # [tiles, slots]: where in the tile that is; enough for K = 1
    logits: Tensor | None = None  # fp32, of one part of the vocabulary: for K > 1, or for a divergence
    stride: int | None = None  # of logits


def empty_top(like: Tensor, n: int, k: int) -> Top:
    return Top(like.new_full((n, k), -torch.inf, dtype=torch.float32), like.new_zeros(n, k, dtype=torch.int32))


def empty_candidates(like: Tensor, shape: tuple[int, int], k: int, logits: Tensor | None) -> Candidates:
    """`like` is in fp32, and `shape` is [tiles, slots]. K > 1 needs a buffer for the `logits`."""
    return Candidates(
        best=like.new_empty(shape) if k else None,
        best_column=like.new_empty(shape, dtype=torch.int32) if k and logits is None else None,
        logits=logits,
        stride=None if logits is None else logits.stride(0),
    )


@triton.jit
def record_candidates(candidates: Candidates, x: tl.tensor, tile: Tile, at: tl.tensor) -> None:
    if candidates.best is not None:
        best = tl.max(x, 1)
    if candidates.best_column is not None:
        columns = tl.where(x == best[:, None], (tile.columns - tile.first_column)[None, :], _NO_COLUMN)
        tl.store(candidates.best_column + at, tl.min(columns, 1))
    if candidates.logits is not None:
        store_tile(candidates.logits, candidates.stride, tile, x)
    if candidates.best is not None:
        tl.store(candidates.best + at, best)


@triton.jit(do_not_specialize=["first_slot", "k", "first_row", "vocab_rows"])
def _select_top(
    candidates: Candidates,
    slots: Slots,
    top: Top,
    first_slot: tl.int32,
    k: tl.int32,
    first_row: tl.int32,
    vocab_rows: tl.int32,
    stride: int,
    TILES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    slot = tl.program_id(0)
    if first_slot + slot < tl.load(slots.live_count):
        out = tl.load(slots.token + first_slot + slot).to(tl.int64) * k
        tiles, last_tile = tl.arange(0, TILES), (vocab_rows - 1) // WIDTH
        first_tile = first_row // WIDTH * stride
        # Each tile's best logit that has not been taken yet.
        heads = tl.load(
            candidates.best + first_tile + tiles * stride + slot, mask=tiles <= last_tile, other=float("-inf")
        )
        previous, column = tl.full([], float("inf"), tl.float32), tl.full([], -1, tl.int32)
        for place in range(k):
            best = tl.max(heads, 0)
            tile = tl.min(tl.where(heads == best, tiles, last_tile), 0)
            if candidates.logits is None:
                column = tile * WIDTH + tl.minimum(
                    tl.load(candidates.best_column + first_tile + tile * stride + slot), WIDTH
                )
            else:
                here = tile * WIDTH + tl.arange(0, WIDTH)
                x = tl.load(candidates.logits + slot.to(tl.int64) * candidates.stride + here)
                x = tl.where(here < vocab_rows, x, float("-inf"))
                # Ties come out in rising order, so those up to the previous column are taken.
                taken = tl.where(best < previous, -1, column)
                column = tl.min(tl.where((x == best) & (here > taken), here, _NO_COLUMN), 0)
                left = (x < best) | ((x == best) & (here > column))
                heads = tl.where(tiles == tile, tl.max(tl.where(left, x, float("-inf")), 0), heads)
                previous = best
            tl.store(top.logits + out + place, best)
            tl.store(top.columns + out + place, first_row + tl.minimum(column, vocab_rows - 1))  # NaN equals no column


def select_top(launch: Launcher, candidates: Candidates, slots: Slots, chunk: slice, rows: slice, top: Top) -> None:
    """Fills `top` for the tokens in a `chunk` of the slots, from the candidates of these vocabulary `rows`."""
    assert candidates.best is not None
    tiles = triton.next_power_of_2(ceil_div(rows.stop - rows.start, launch.tiles.n))
    launch(
        _select_top,
        (chunk.stop - chunk.start,),
        candidates,
        slots,
        top,
        chunk.start,
        top.logits.shape[1],
        rows.start,
        rows.stop - rows.start,
        candidates.best.shape[1],
        TILES=tiles,
        WIDTH=launch.tiles.n,
        num_warps=1 if tiles <= 1024 else 4,
    )
