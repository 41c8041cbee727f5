"""How an epilogue writes a tile, or a piece of one, straight from the registers to memory."""

from typing import Any

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..numerics import narrow
from .schedule import Tile, pointers_to


@triton.constexpr_function
def _has_layout(tensor_type: Any) -> bool:
    return hasattr(tensor_type, "layout")


@gluon.constexpr_function
def _runs_of_four(rows: int, columns: int) -> gl.DistributedLinearLayout:
    """The tensor cores' layout, once each thread has traded half of its pairs of columns with its neighbour.

    Each warp has 16 rows, and there are at least 16 columns.
    """
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0], *([0, 16 << i] for i in range((columns // 32).bit_length()))],
        lane_bases=[[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16 << i, 0] for i in range((rows // 32).bit_length())],
        block_bases=[],
        shape=[rows, columns],
    )


@gluon.jit
def _in_runs_of_four(tile: Tile, x: gl.tensor) -> gl.tuple:
    """With a thread's own two adjacent columns it takes twice the stores, and in 16 bits each fills half a sector."""
    LAYOUT: gl.constexpr = _runs_of_four(x.shape[0], x.shape[1])
    rows = gl.convert_layout(tile.rows, gl.SliceLayout(1, LAYOUT))
    columns = tile.first_column + gl.arange(0, x.shape[1], gl.SliceLayout(0, LAYOUT))
    return Tile(rows, columns, tile.first_column, tile.m, tile.n), gl.convert_layout(x, LAYOUT)


@triton.jit
def store_tile(matrix: tl.tensor, stride: tl.tensor, tile: Tile, x: tl.tensor) -> None:
    """It has no mask, so `matrix` needs room for whole tiles."""
    x = narrow(x, matrix.dtype.element_ty)
    if _has_layout(x.type):  # under Gluon. Triton itself chooses a layout for each store.
        tile, x = _in_runs_of_four(tile, x)
    tl.store(pointers_to(matrix, stride, tile), x)
