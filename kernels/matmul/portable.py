"""The tile matmul in plain Triton, for every card."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..numerics import dot, narrow
from .gather import pointers_of, tokens_of
from .pieces import cut, join
from .schedule import Form, Task, Tile, Work, locate, plan
from .tiles import Tiles
from .turns import agree_on_way, finish, take_tile, wait_for


class _Matrix(NamedTuple):
    """An operand on a card without TMA."""

    pointer: Any
    rows: Any
    columns: Any
    stride: Any


def describe(x: Tensor, block: list[int], tiles: Tiles) -> Any:
    if tiles.tma:
        return TensorDescriptor(x, x.shape, x.stride(), block)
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
        pointers, inside = pointers_of(x, tokens_of(x, tl.arange(0, ROWS) + row), tl.arange(0, COLUMNS) + column)
        block = tl.load(pointers, mask=inside, other=0)
    elif TMA:
        block = x.load([row, column])
    else:
        pointers, inside = _pointers(x, row, column, COLUMNS if TRANSPOSED else ROWS, ROWS if TRANSPOSED else COLUMNS)
        block = tl.load(pointers, mask=inside, other=0)
    if TRANSPOSED:
        block = tl.trans(block)
    return block


@triton.jit
def _product(
    a: tl.core.base_value, b: tl.core.base_value, task: Task, k_steps: tl.tensor, FORM: Form, TILES: Tiles
) -> tl.tensor:
    GATHER_A: tl.constexpr = FORM.gathers and not FORM.tokens_along_k
    GATHER_B: tl.constexpr = FORM.gathers and FORM.tokens_along_k
    acc = tl.zeros([TILES.m, TILES.n], tl.float32)
    for step in range(k_steps):
        a_k, b_k = task.a_k + step * TILES.k, task.b_k + step * TILES.k
        a_block = _load(a, task.a_row, a_k, TILES.m, TILES.k, FORM.a_transposed, GATHER_A, TILES.tma)
        b_block = _load(b, b_k, task.column, TILES.k, TILES.n, FORM.b_transposed, GATHER_B, TILES.tma)
        acc = dot(a_block, b_block, acc, TILES.precision)
    return acc


@triton.jit
def _place(row: tl.tensor, column: tl.tensor, work: Work, COLUMNS: tl.constexpr, TILES: Tiles) -> Tile:
    return Tile(row + tl.arange(0, TILES.m), column + tl.arange(0, COLUMNS), column, work.m, work.n)


@triton.jit(do_not_specialize=["first_slot", "token_count", "m", "n", "k", "teacher_k"])
def tile_matmul(
    a: tl.core.base_value,
    b: tl.core.base_value,
    unpacked: tl.core.base_value,
    teacher_a: tl.core.base_value,
    teacher_b: tl.core.base_value,
    out: tl.core.base_value,
    extent: tl.tensor,
    first_slot: tl.int32,
    token_count: tl.int32,
    m: tl.int32,
    n: tl.int32,
    k: tl.int32,
    teacher_k: tl.int32,
    args: tl.tuple,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    PREPARE: tl.constexpr,
    COMBINE: tl.constexpr,
    FORM: Form,
    TILES: Tiles,
) -> None:
    live = tl.load(extent)
    work = plan(extent, live - first_slot, m, n, k, teacher_k, FORM, TILES)
    if unpacked is not None:  # noqa: SIM102  (the outer test is made at compile time)
        if live == token_count:
            if FORM.tokens_along_k:
                b = unpacked
            else:
                a = unpacked
    way = agree_on_way(work, FORM)
    tile = take_tile(work, way, tl.program_id(0))
    while tile < work.tiles:
        task = locate(tile, work, FORM, TILES)
        row, column = task.row, task.column
        place = _place(row, column, work, TILES.n, TILES)
        per_row = BEFORE(args, place)
        if COMBINE is None:
            product = _product(a, b, task, task.k_steps, FORM, TILES)
            if FORM.adds:
                wait_for(work, task.after, PARTS=1)
            result = AFTER(args, per_row, product, place)
            if work.ordered:
                tl.debug_barrier()
                finish(work, PARTS=1)
        else:
            WIDTH: tl.constexpr = TILES.n // TILES.pieces
            product = _product(teacher_a, teacher_b, task, work.teacher_steps, FORM, TILES)
            y = cut(AFTER(args.teacher, per_row, product, place), TILES.pieces)
            product = _product(a, b, task, task.k_steps, FORM, TILES)
            x = cut(AFTER(args.student, per_row, product, place), TILES.pieces)
            state = PREPARE(args, _place(row, column, work, WIDTH, TILES))
            combined: tl.tuple = ()
            for i in tl.static_range(TILES.pieces):
                piece, state = COMBINE(args, state, x[i], y[i], _place(row, column + i * WIDTH, work, WIDTH, TILES))
                combined += (piece,)
            result = join(combined, 0, TILES.pieces)
        if out is not None:
            if TILES.tma:
                out.store([row, column], narrow(result, out.dtype))
            else:
                pointers, inside = _pointers(out, row, column, TILES.m, TILES.n)
                tl.store(pointers, narrow(result, pointers.dtype.element_ty), mask=inside)
        tile = take_tile(work, way, tile + tl.num_programs(0))
