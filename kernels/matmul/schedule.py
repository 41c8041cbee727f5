"""What a matmul launch has to do, and in which order. Both matmul kernels follow it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .tiles import Tiles
from .work_list import STRIP_ROWS, read_header, read_strip


class Form(NamedTuple):
    """How the operands of an [M, K] × [K, N] product lie in memory, and what it is for."""

    a_transposed: bool
    b_transposed: bool
    tokens_along_k: bool  # or else along M
    gradient: bool = True  # whose epilogue writes all of the product to memory
    listed: bool = False  # whether the launch follows a work list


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
    """The size of a launch's job."""

    m: Any
    n: Any
    k: Any
    m_tiles: Any
    n_tiles: Any
    k_steps: Any
    extent: Any  # the pointer that the launch was given: to the count of live slots, or to a work list


class Task(NamedTuple):
    """One tile: its place in the product, the place of its operands, and its number of steps along K."""

    row: Any
    column: Any
    a_row: Any
    a_k: Any
    b_k: Any
    k_steps: Any


@triton.jit
def plan(
    extent: tl.tensor, live: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor, FORM: Form, TILES: Tiles
) -> Work:
    """Cuts the product down to the `live` slots, or to the strips of a work list."""
    if FORM.listed:
        strips, width = read_header(extent)
        rows, columns = strips * STRIP_ROWS, tl.minimum(width, n)
    else:
        if FORM.tokens_along_k:
            k = tl.minimum(k, live)
        else:
            m = tl.minimum(m, tl.maximum(live, 0))
        rows, columns = m, n
    m_tiles, n_tiles = (rows + TILES.m - 1) // TILES.m, (columns + TILES.n - 1) // TILES.n
    return Work(m, n, k, m_tiles, n_tiles, (k + TILES.k - 1) // TILES.k, extent)


@triton.jit
def locate(tile: tl.tensor, work: Work, FORM: Form, TILES: Tiles) -> Task:
    """Tiles run down a group of rows, then across, then on to the next group. A work list's run along each strip."""
    if FORM.listed:
        listed_row = tile // work.n_tiles * TILES.m
        strip, down = read_strip(work.extent, listed_row // STRIP_ROWS), listed_row % STRIP_ROWS
        task = Task(
            row=strip.row + down,
            column=strip.column + tile % work.n_tiles * TILES.n,
            a_row=strip.a_row + down,
            a_k=strip.a_k,
            b_k=strip.b_k,
            k_steps=(tl.minimum(strip.k, work.k) + TILES.k - 1) // TILES.k,
        )
    else:
        per_group = work.n_tiles * TILES.group
        first = tile // per_group * TILES.group
        height = tl.minimum(work.m_tiles - first, TILES.group)
        inner = tile % per_group
        row = (first + inner % height) * TILES.m
        task = Task(row=row, column=inner // height * TILES.n, a_row=row, a_k=0, b_k=0, k_steps=work.k_steps)
    return task
