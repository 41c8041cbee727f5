"""How a product is cut into tiles, and in which order they are numbered. Both matmul kernels follow it."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..cards import Tiles
from ..constants import MAX_WAVES_TO_SPLIT
from .work_list import STRIP_ROWS, read_header, read_strip

_MAX_WAVES = tl.constexpr(MAX_WAVES_TO_SPLIT)
_MAX_SPLITS, _MIN_SPLIT_STEPS = tl.constexpr(32), tl.constexpr(16)
# In pipeline steps: what a tile's epilogue costs, and what each split adds by waiting for the one before.
_EPILOGUE_STEPS, _WAIT_STEPS = tl.constexpr(10), tl.constexpr(5)


class Form(NamedTuple):
    """How the operands of an [M, K] × [K, N] product lie in memory, and what it is for."""

    a_transposed: bool
    b_transposed: bool
    tokens_along_k: bool  # or else along M
    gradient: bool = True  # whose epilogue writes all of the product to memory
    split_k: bool = False  # the epilogue adds to its output, so several tiles may each take a run of K
    max_steps: int = 0  # if not 0, K is split into runs no longer than this
    listed: bool = False  # whether the launch follows a work list
    gathers: bool = False  # whether the hidden states are `Gathered`


LOGITS = Form(a_transposed=False, b_transposed=True, tokens_along_k=False, gradient=False)  # hidden @ W.T
HIDDEN_GRAD = Form(a_transposed=False, b_transposed=False, tokens_along_k=False)  # slab @ W
WEIGHT_GRAD = Form(a_transposed=True, b_transposed=False, tokens_along_k=True)  # slab.T @ hidden


class Tile(NamedTuple):
    """The place of an epilogue's tile in a product of m live rows and n columns."""

    rows: tl.tensor
    columns: tl.tensor
    first_column: tl.tensor
    m: tl.tensor
    n: tl.tensor


@triton.jit
def pointers_to(matrix: tl.tensor, stride: tl.tensor, tile: Tile) -> tl.tensor:
    """Added in this order, a row's pointers differ by constants and share their registers."""
    starts = matrix + tile.rows.to(tl.int64) * stride + tile.first_column
    return starts[:, None] + (tile.columns - tile.first_column)[None, :]


class Work(NamedTuple):
    """The size of a launch's job."""

    m: tl.tensor
    n: tl.tensor
    k: tl.tensor  # of the first segment
    m_tiles: tl.tensor
    n_tiles: tl.tensor
    k_steps: tl.tensor  # pipeline steps, for each term of the first segment
    second_steps: tl.tensor  # the same for the second segment; 0 without one
    teacher_steps: tl.tensor  # and for the teacher's
    listed: tl.tensor  # whether the tiles are those of a work list's strips
    splits: tl.tensor  # of K
    stagger: tl.tensor  # each split has this many more steps than the one before, so that none has to wait
    tiles: tl.tensor  # of all the splits
    ordered: tl.tensor  # whether some tiles have to wait for others
    extent: tl.tensor  # the pointer that the launch was given: to the count of live slots, or to a work list


class Task(NamedTuple):
    """One tile: its place in the product, the place of its operands, and its number of steps along K."""

    row: tl.tensor
    column: tl.tensor
    a_row: tl.tensor
    a_k: tl.tensor
    b_k: tl.tensor
    k_steps: tl.tensor
    after: tl.tensor  # this many tiles must be finished before its epilogue runs


@triton.jit
def _choose_splits(tiles: tl.tensor, k_steps: tl.tensor) -> tl.tensor:
    """Into how many runs to split K so that the launch ends soonest. Few tiles would leave most SMs idle."""
    ctas, best = tl.num_programs(0), 1
    if tiles < ctas * _MAX_WAVES:  # a constant on the left would make a constant of the product
        least = (tiles + ctas - 1) // ctas * (k_steps + _EPILOGUE_STEPS) * 15 // 16  # ignores gains under 1/16
        for splits in range(2, tl.minimum(tl.minimum(ctas, _MAX_SPLITS), k_steps // _MIN_SPLIT_STEPS) + 1):
            waves = (tiles * splits + ctas - 1) // ctas
            cost = waves * (k_steps // splits + _EPILOGUE_STEPS) + splits * _WAIT_STEPS
            best, least = tl.where(cost < least, splits, best), tl.minimum(cost, least)
    return best


@triton.jit
def work_of(
    extent: tl.tensor,
    live: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    second_steps: tl.tensor,
    teacher_steps: tl.tensor,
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
    k_steps, tiles = (k + TILES.k - 1) // TILES.k, m_tiles * n_tiles
    splits, stagger, ordered = 1, 0, False
    if FORM.split_k:
        splits = _choose_splits(tiles, k_steps)
        if FORM.max_steps:
            splits = tl.maximum(splits, (k_steps + FORM.max_steps - 1) // FORM.max_steps)
        splits = tl.where(listed, 1, splits)
        one_wave = tiles * splits <= tl.num_programs(0)
        stagger = tl.where(one_wave, tl.minimum(k_steps // (splits * splits), _WAIT_STEPS), 0)
        ordered = tl.where(listed, m_tiles > 1, splits > 1)
    tiles *= splits
    return Work(
        m, n, k, m_tiles, n_tiles, k_steps, second_steps, teacher_steps, listed, splits, stagger, tiles, ordered, extent
    )


@triton.jit
def _first_step(split: tl.tensor, work: Work) -> tl.tensor:
    even_steps = work.k_steps - work.stagger * (work.splits * (work.splits - 1) // 2)
    return even_steps * split // work.splits + work.stagger * (split * (split - 1) // 2)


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
    """Tiles run down a group of rows, then across, then on to the next group, and last to the next split of K."""
    first_step, k_steps, after = 0, work.k_steps, 0
    if FORM.split_k:
        split = tile // (work.m_tiles * work.n_tiles)
        first_step, after = _first_step(split, work), split * (work.m_tiles * work.n_tiles)
        k_steps = _first_step(split + 1, work) - first_step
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
