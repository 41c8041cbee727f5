"""What a matmul launch has to do, and in which order. Both matmul kernels follow it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .tiles import Tiles


class Form(NamedTuple):
    """How the operands of an [M, K] × [K, N] product lie in memory, and what it is for."""

    a_transposed: bool
    b_transposed: bool
    tokens_along_k: bool  # or else along M
    gradient: bool = True  # whose epilogue writes all of the product to memory


LOGITS = Form(a_transposed=False, b_transposed=True, tokens_along_k=False, gradient=False)  # hidden @ W.T
HIDDEN_GRAD = Form(a_transposed=False, b_transposed=False, tokens_along_k=False)  # slab @ W
WEIGHT_GRAD = Form(a_transposed=True, b_transposed=False, tokens_along_k=True)  # slab.T @ hidden


class Tile(NamedTuple):
    """The place of an epilogue's tile in a product of m live rows and n columns."""

    rows: Any
    columns: Any
    first_column: Any
    m: Any
    n: Any


class Work(NamedTuple):
    m: Any
    n: Any
    m_tiles: Any
    n_tiles: Any
    k_steps: Any


@triton.jit
def plan(live: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor, FORM: Form, TILES: Tiles) -> Work:
    """Cuts the token dimension down to the live slots."""
    if FORM.tokens_along_k:
        k = tl.minimum(k, live)
    else:
        m = tl.minimum(m, tl.maximum(live, 0))
    return Work(m, n, (m + TILES.m - 1) // TILES.m, (n + TILES.n - 1) // TILES.n, (k + TILES.k - 1) // TILES.k)


@triton.jit
def locate(tile: tl.tensor, work: Work, TILES: Tiles) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row and column. Tiles run down a group of rows, then across, then on to the next group."""
    per_group = work.n_tiles * TILES.group
    first = tile // per_group * TILES.group
    height = tl.minimum(work.m_tiles - first, TILES.group)
    inner = tile % per_group
    return (first + inner % height) * TILES.m, inner // height * TILES.n
