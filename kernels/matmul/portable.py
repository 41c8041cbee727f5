"""The tile matmul in plain Triton, for every card."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..cards import Tiles
from ..numerics import dot, narrow
from .gather import pointers_of, tokens_of
from .pieces import cut, join
from .segments import Scales, SegmentType, dequantize, task_of_term
from .tile_scheduler import choose_schedule, finish, next_tile, wait_for
from .tiling import Form, Task, Tile, Work, locate, work_of


class _Matrix(NamedTuple):
    """An operand on a card without TMA."""

    pointer: Tensor
    rows: int
    columns: int
    stride: int


def descriptor(x: Tensor, block: list[int]) -> TensorDescriptor:
    return TensorDescriptor(x, x.shape, x.stride(), block)


def pointers(x: Tensor, block: list[int]) -> _Matrix:
    return _Matrix(x, x.shape[0], x.shape[1], x.stride(0))


@triton.jit
def _pointers(x: _Matrix, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    rows, columns = tl.arange(0, ROWS)[:, None] + row, tl.arange(0, COLUMNS)[None, :] + column
    return x.pointer + rows.to(tl.int64) * x.stride + columns, (rows < x.rows) & (columns < x.columns)


@triton.jit
def _load(
    x: tl.core.base_value,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    GATHERED: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """A block of the operand as the product sees it, with zeros past its edges."""
    if TRANSPOSED:
        row, column = column, row
    if GATHERED:
        at, inside = pointers_of(x, tokens_of(x, tl.arange(0, ROWS) + row), tl.arange(0, COLUMNS) + column)
        block = tl.load(at, mask=inside, other=0)
    elif TMA:
        block = x.load([row, column])
    else:
        at, inside = _pointers(x, row, column, COLUMNS if TRANSPOSED else ROWS, ROWS if TRANSPOSED else COLUMNS)
        block = tl.load(at, mask=inside, other=0)
    if TRANSPOSED:
        block = tl.trans(block)
    return block


@triton.jit
def _mainloop(
    a: tl.core.base_value,
    b: tl.core.base_value,
    acc: tl.tensor,
    task: Task,
    steps: tl.tensor,
    K: tl.constexpr,
    FORM: Form,
    TILES: Tiles,
) -> tl.tensor:
    GATHER_A: tl.constexpr = FORM.gathers and not FORM.tokens_along_k
    GATHER_B: tl.constexpr = FORM.gathers and FORM.tokens_along_k
    for step in range(steps):
        a_block = _load(a, task.a_row, task.a_k + step * K, TILES.m, K, FORM.a_transposed, GATHER_A, TILES.tma)
        b_block = _load(b, task.b_k + step * K, task.column, K, TILES.n, FORM.b_transposed, GATHER_B, TILES.tma)
        acc = dot(a_block, b_block, acc)
    return acc


@triton.jit
def _add_segment(
    a: tl.core.base_value,
    b: tl.core.base_value,
    acc: tl.tensor,
    task: Task,
    steps: tl.tensor,
    work: Work,
    SEGMENT: SegmentType,
    FORM: Form,
    TILES: Tiles,
) -> tl.tensor:
    if SEGMENT.terms == 1:
        acc = _mainloop(a, b, acc, task, steps, SEGMENT.k, FORM, TILES)
    else:
        for term in range(SEGMENT.terms):
            of_term = task_of_term(task, term, steps, work, SEGMENT, FORM)
            acc = _mainloop(a, b, acc, of_term, steps, SEGMENT.k, FORM, TILES)
    return acc


@triton.jit
def _place(task: Task, column: tl.tensor, row_map: tl.tensor, work: Work, COLUMNS: tl.constexpr, TILES: Tiles) -> Tile:
    rows = task.row + tl.arange(0, TILES.m)
    if row_map is not None:
        rows = tl.load(row_map + rows)
    return Tile(rows, column + tl.arange(0, COLUMNS), column, work.m, work.n)


@triton.jit(do_not_specialize=["first_slot", "token_count", "m", "n", "k", "second_steps", "teacher_steps"])
def tile_matmul(
    a: tl.core.base_value,
    b: tl.core.base_value,
    second_a: tl.core.base_value,
    second_b: tl.core.base_value,
    teacher_a: tl.core.base_value,
    teacher_b: tl.core.base_value,
    unpacked: tl.core.base_value,
    out: tl.core.base_value,
    scales: Scales,
    row_map: tl.tensor,
    extent: tl.tensor,
    first_slot: tl.int32,
    token_count: tl.int32,
    m: tl.int32,
    n: tl.int32,
    k: tl.int32,
    second_steps: tl.int32,
    teacher_steps: tl.int32,
    args: tl.tuple,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    PREPARE: tl.constexpr,
    COMBINE: tl.constexpr,
    FIRST: SegmentType,
    SECOND: SegmentType,
    TEACHER: SegmentType,
    FORM: Form,
    TILES: Tiles,
) -> None:
    WIDTH: tl.constexpr = TILES.n // TILES.pieces
    live = tl.load(extent)
    work = work_of(extent, live - first_slot, m, n, k, second_steps, teacher_steps, FORM, TILES)
    if unpacked is not None:  # noqa: SIM102  (the outer test is made at compile time)
        if live == token_count:
            if FORM.tokens_along_k:
                b = unpacked
            else:
                a = unpacked
    schedule = choose_schedule(work, FORM)
    tile = next_tile(work, schedule, tl.program_id(0))
    while tile < work.tiles:
        task = locate(tile, work, FORM, TILES)
        place = _place(task, task.column, row_map, work, TILES.n, TILES)
        per_row = BEFORE(args, place)
        if TEACHER is not None:
            other = tl.zeros([TILES.m, TILES.n], tl.float32)
            other = _add_segment(teacher_a, teacher_b, other, task, teacher_steps, work, TEACHER, FORM, TILES)
            y = cut(AFTER(args.teacher, per_row, other, place), TILES.pieces)

        acc = tl.zeros([TILES.m, TILES.n], tl.int32 if FIRST.dtype == tl.int8 else tl.float32)
        product = _add_segment(a, b, acc, task, task.k_steps, work, FIRST, FORM, TILES)
        if FIRST.dtype == tl.int8:
            product = dequantize(product, scales, task.a_row + tl.arange(0, TILES.m), place.columns)
        if SECOND is not None:
            product = _add_segment(second_a, second_b, product, task, second_steps, work, SECOND, FORM, TILES)

        if TEACHER is None:
            if FORM.split_k:
                wait_for(work, task.after, WRITERS=1)
            result = AFTER(args, per_row, product, place)
            if work.ordered:
                tl.debug_barrier()
                finish(work, WRITERS=1)
        else:
            x = cut(AFTER(args.student, per_row, product, place), TILES.pieces)
            state = PREPARE(args, _place(task, task.column, row_map, work, WIDTH, TILES))
            combined: tl.tuple = ()
            for i in tl.static_range(TILES.pieces):
                piece = _place(task, task.column + i * WIDTH, row_map, work, WIDTH, TILES)
                values, state = COMBINE(args, state, x[i], y[i], piece)
                combined += (values,)
            result = join(combined, 0, TILES.pieces)
        if out is not None:
            if TILES.tma:
                out.store([task.row, task.column], narrow(result, out.dtype))
            else:
                at, inside = _pointers(out, task.row, task.column, TILES.m, TILES.n)
                tl.store(at, narrow(result, at.dtype.element_ty), mask=inside)
        tile = next_tile(work, schedule, tile + tl.num_programs(0))
