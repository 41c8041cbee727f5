"""The exact K best logits of each token, by a K-way merge of its tiles."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..packing import Rows

_NO_COLUMN = tl.constexpr(2**31 - 1)


class Candidates(NamedTuple):
    """What the forward pass leaves for the merge. All None without top-k."""

    best: Any  # [tiles, slots]: each tile's greatest logit
    best_column: Any  # [tiles, slots]: where that is; enough for K = 1
    logits: Any  # [slots, tiles × tile width] fp32, for K > 1
    stride: Any  # of logits


def empty_candidates(plane: Tensor, k: int, tile_width: int) -> Candidates:
    """`plane` is any fp32 [tiles, slots] tensor."""
    if k == 0:
        return Candidates(None, None, None, None)
    if k == 1:
        return Candidates(torch.empty_like(plane), torch.empty_like(plane, dtype=torch.int32), None, None)
    width = plane.shape[0] * tile_width
    return Candidates(torch.empty_like(plane), None, plane.new_empty(plane.shape[1], width), width)


@triton.jit
def record_candidates(candidates: Candidates, x: tl.tensor, rows: tl.tensor, columns: tl.tensor, at: tl.tensor) -> None:
    if candidates.best is not None:
        best = tl.max(x, 1)
        if candidates.logits is None:
            tl.store(candidates.best_column + at, tl.min(tl.where(x == best[:, None], columns[None, :], _NO_COLUMN), 1))
        else:
            tl.store(candidates.logits + rows.to(tl.int64)[:, None] * candidates.stride + columns[None, :], x)
        tl.store(candidates.best + at, best)


@triton.jit(do_not_specialize=["first", "k", "columns"])
def _select(
    candidates: Candidates,
    rows: Rows,
    top_logits: tl.tensor,
    top_columns: tl.tensor,
    first: tl.int32,
    k: tl.int32,
    columns: tl.int32,
    stride: int,
    TILES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if first + row < tl.load(rows.live_count):
        out = tl.load(rows.token + first + row).to(tl.int64) * k
        tiles, last_tile = tl.arange(0, TILES), (columns - 1) // WIDTH
        # Each tile's best logit that has not been taken yet.
        heads = tl.load(candidates.best + tiles * stride + row, mask=tiles <= last_tile, other=float("-inf"))
        previous, column = tl.full([], float("inf"), tl.float32), tl.full([], -1, tl.int32)
        for rank in range(k):
            best = tl.max(heads, 0)
            tile = tl.min(tl.where(heads == best, tiles, last_tile), 0)
            if candidates.logits is None:
                column = tl.load(candidates.best_column + tile * stride + row)
            else:
                here = tile * WIDTH + tl.arange(0, WIDTH)
                x = tl.load(candidates.logits + row.to(tl.int64) * candidates.stride + here)
                x = tl.where(here < columns, x, float("-inf"))
                # Ties come out in rising order, so those up to the previous column are taken.
                taken = tl.where(best < previous, -1, column)
                column = tl.min(tl.where((x == best) & (here > taken), here, _NO_COLUMN), 0)
                left = (x < best) | ((x == best) & (here > column))
                heads = tl.where(tiles == tile, tl.max(tl.where(left, x, float("-inf")), 0), heads)
                previous = best
            tl.store(top_logits + out + rank, best)
            tl.store(top_columns + out + rank, tl.minimum(column, columns - 1))  # NaN equals no column


def select_top(
    candidates: Candidates,
    rows: Rows,
    first: int,
    slots: int,
    columns: int,
    tile_width: int,
    logits: Tensor,
    ids: Tensor,
) -> None:
    """Fills the [N, K] `logits` and `ids` of the tokens in `slots` slots from `first` on."""
    tile_count, stride = candidates.best.shape
    tiles = triton.next_power_of_2(tile_count)
    _select[(slots,)](
        candidates,
        rows,
        logits,
        ids,
        first,
        logits.shape[1],
        columns,
        stride,
        tiles,
        tile_width,
        num_warps=1 if tiles <= 1024 else 4,
    )
