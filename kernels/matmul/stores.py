"""How an epilogue writes a tile, or a piece of one, straight from the registers to memory."""

import triton
import triton.language as tl

from ..numerics import narrow
from .tiling import Tile, pointers_to

try:
    from .hopper.layouts import in_runs_of_four
except (ImportError, AttributeError):  # Gluon is experimental. Without it, no tile has a layout.
    in_runs_of_four = None


@triton.constexpr_function
def _has_layout(tensor_type: tl.dtype) -> bool:
    return hasattr(tensor_type, "layout")


@triton.jit
def store_tile(matrix: tl.tensor, stride: tl.tensor, tile: Tile, x: tl.tensor) -> None:
    """It has no mask, so `matrix` needs room for whole tiles."""
    x = narrow(x, matrix.dtype.element_ty)
    if _has_layout(x.type):  # under Gluon. Triton itself chooses a layout for each store.
        tile, x = in_runs_of_four(tile, x)
    tl.store(pointers_to(matrix, stride, tile), x)
