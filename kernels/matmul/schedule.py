"""What a matmul launch has to do, and in which order. Both matmul kernels follow it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .tiles import Tiles
from .work_list import STRIP_ROWS, read_header, read_strip

MAX_WAVES_TO_SPLIT = 3  # with more tiles than fill the card this many times, K stays whole
_MAX_WAVES = tl.constexpr(MAX_WAVES_TO_SPLIT)
_MAX_PARTS, _MIN_PART_STEPS = tl.constexpr(32), tl.constexpr(16)
# In steps along K: what a tile's epilogue costs, and what each part of K adds by waiting for the one before.
_EPILOGUE_STEPS, _TURN_STEPS = tl.constexpr(10), tl.constexpr(5)


class Form(NamedTuple):
    """How the operands of an [M, K] × [K, N] product lie in memory, and what it is for."""

    a_transposed: bool
    b_transposed: bool
    tokens_along_k: bool  # or else along M
    gradient: bool = True  # whose epilogue writes all of the product to memory
    listed: bool = False  # whether the launch follows a work list
    gathers: bool = False  # whether the hidden states are `Gathered`
    adds: bool = False  # whether the epilogue adds to its output, so that several tiles may each have a part of K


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


@triton.jit
def pointers_to(matrix: tl.tensor, stride: tl.tensor, tile: Tile) -> tl.tensor:
    """Added in this order, a row's pointers differ by constants and share their registers."""
    starts = matrix + tile.rows.to(tl.int64) * stride + tile.first_column
    return starts[:, None] + (tile.columns - tile.first_column)[None, :]


class Work(NamedTuple):
    """The size of a launch's job."""

    m: Any
    n: Any
    k: Any
    m_tiles: Any
    n_tiles: Any
    k_steps: Any
    teacher_steps: Any  # along the K of the teacher's product; 0 without one
    listed: Any  # whether the tiles are those of a work list's strips
    parts: Any  # of K
    ramp: Any  # each part has this many more steps than the one before, so that its turn comes as it ends
    tiles: Any  # of all the parts
    ordered: Any  # whether some tiles have to wait for others
    extent: Any  # the pointer that the launch was given: to the count of live slots, or to a work list


class Task(NamedTuple):
    """One tile: its place in the product, the place of its operands, and its number of steps along K."""

    row: Any
    column: Any
    a_row: Any
    a_k: Any
    b_k: Any
    k_steps: Any
    after: Any  # this many tiles must be finished before its epilogue runs


@triton.jit
def _parts_of_k(tiles: tl.tensor, k_steps: tl.tensor) -> tl.tensor:
    """Into how many parts to cut K so that the launch ends soonest. Few tiles would leave most processors idle."""
    blocks, best = tl.num_programs(0), 1
    if tiles < blocks * _MAX_WAVES:  # a constant on the left would make a constant of the product
        least = (tiles + blocks - 1) // blocks * (k_steps + _EPILOGUE_STEPS) * 15 // 16  # a small gain is none
        for parts in range(2, tl.minimum(tl.minimum(blocks, _MAX_PARTS), k_steps // _MIN_PART_STEPS) + 1):
            waves = (tiles * parts + blocks - 1) // blocks
            cost = waves * (k_steps // parts + _EPILOGUE_STEPS) + parts * _TURN_STEPS
            best, least = tl.where(cost < least, parts, best), tl.minimum(cost, least)
    return best


@triton.jit
def plan(
    extent: tl.tensor,
    live: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    teacher_k: tl.tensor,
    FORM: Form,
    TILES: Tiles,
) -> Work:
    """Cuts the product down to the `live` slots, or to the strips of a work list."""
    listed = False
    if FORM.listed:
        strips, width = read_header(extent)
        listed = width > 0
        live = tl.where(listed, tl.maximum(m, k), live)
    if FORM.tokens_along_k:
        k = tl.minimum(k, live)
    else:
        m = tl.minimum(m, tl.maximum(live, 0))
    rows, columns = m, n
    if FORM.listed:
        rows, columns = tl.where(listed, strips * STRIP_ROWS, m), tl.where(listed, tl.minimum(width, n), n)
    m_tiles, n_tiles = (rows + TILES.m - 1) // TILES.m, (columns + TILES.n - 1) // TILES.n
    k_steps, teacher_steps, tiles = (
        (k + TILES.k - 1) // TILES.k,
        (teacher_k + TILES.k - 1) // TILES.k,
        m_tiles * n_tiles,
    )
    parts, ramp, ordered = 1, 0, False
    if FORM.adds:
        parts = tl.where(listed, 1, _parts_of_k(tiles, k_steps))
        ramp = tl.where(tiles * parts > tl.num_programs(0), 0, tl.minimum(k_steps // (parts * parts), _TURN_STEPS))
        ordered = tl.where(listed, m_tiles > 1, parts > 1)
    return Work(m, n, k, m_tiles, n_tiles, k_steps, teacher_steps, listed, parts, ramp, tiles * parts, ordered, extent)


@triton.jit
def _first_step(part: tl.tensor, work: Work) -> tl.tensor:
    even_steps = work.k_steps - work.ramp * (work.parts * (work.parts - 1) // 2)
    return even_steps * part // work.parts + work.ramp * (part * (part - 1) // 2)


@triton.jit
def _in_strips(tile: tl.tensor, work: Work, TILES: Tiles) -> Task:
    """Tiles run along each strip."""
    listed_row = tile // work.n_tiles * TILES.m
    strip, down = read_strip(work.extent, listed_row // STRIP_ROWS), listed_row % STRIP_ROWS
    return Task(
        row=strip.row + down,
        column=strip.column + tile % work.n_tiles * TILES.n,
        a_row=strip.a_row + down,
        a_k=strip.a_k,
        b_k=strip.b_k,
        k_steps=(tl.minimum(strip.k, work.k) + TILES.k - 1) // TILES.k,
        after=strip.after * (STRIP_ROWS // TILES.m) * work.n_tiles,
    )


@triton.jit
def _in_groups(tile: tl.tensor, work: Work, FORM: Form, TILES: Tiles) -> Task:
    """Tiles run down a group of rows, then across, then on to the next group, and last to the next part of K."""
    first_step, k_steps, after = 0, work.k_steps, 0
    if FORM.adds:
        part = tile // (work.m_tiles * work.n_tiles)
        first_step, after = _first_step(part, work), part * (work.m_tiles * work.n_tiles)
        k_steps = _first_step(part + 1, work) - first_step
        tile -= after
    per_group = work.n_tiles * TILES.group
    first = tile // per_group * TILES.group
    height = tl.minimum(work.m_tiles - first, TILES.group)
    inner = tile % per_group
    row, k = (first + inner % height) * TILES.m, first_step * TILES.k
    return Task(row=row, column=inner // height * TILES.n, a_row=row, a_k=k, b_k=k, k_steps=k_steps, after=after)


@triton.jit
def locate(tile: tl.tensor, work: Work, FORM: Form, TILES: Tiles) -> Task:
    if FORM.listed and work.listed:  # noqa: SIM108  (the conditional expression cannot give a tuple)
        task = _in_strips(tile, work, TILES)
    else:
        task = _in_groups(tile, work, FORM, TILES)
    return task
