"""Cuts a tile's columns into equal pieces, and joins them again. In the tensor cores' layouts neither moves data."""

import triton
import triton.language as tl


@triton.jit
def cut(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """COUNT is a power of two."""
    if COUNT == 1:
        pieces = (x,)
    else:
        left, right = tl.split(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), [0, 2, 1]))
        pieces = cut(left, COUNT // 2) + cut(right, COUNT // 2)
    return pieces


@triton.jit
def join(pieces: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """COUNT of the pieces, from FIRST on."""
    if COUNT == 1:
        x = pieces[FIRST]
    else:
        left, right = join(pieces, FIRST, COUNT // 2), join(pieces, FIRST + COUNT // 2, COUNT // 2)
        x = tl.reshape(tl.permute(tl.join(left, right), [0, 2, 1]), [left.shape[0], 2 * left.shape[1]])
    return x
