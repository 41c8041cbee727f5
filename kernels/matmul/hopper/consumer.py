"""A consumer warpgroup: multiplies its rows of each tile as the stages arrive, and runs the epilogue on them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...cards import Tiles
from ..pieces import cut, join
from ..segments import Scales, SegmentType, dequantize
from ..tile_scheduler import finish, wait_for
from ..tiling import Form, Tile, Work, locate
from .layouts import WIDE, accumulator, swizzled
from .pipeline import (
    Pipeline,
    block_of,
    consumer_rows,
    receive_tile,
    reinterpret,
    release,
    sync_threads,
    wait_until_full,
)

_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global  # Triton 3.8 renamed it

_MOST_PARKED = gl.constexpr(5)  # pieces of a tile in fp32, which is what fits beside three stages


@gluon.jit
def allocate_staging(
    out: tma.tensor_descriptor, pipeline: Pipeline, TEACHER: SegmentType, TILES: Tiles
) -> gl.shared_memory_descriptor:
    """For each consumer, a buffer that holds its rows of a tile of `out`. Or else, one for `_park` alone."""
    if out is not None:
        ROWS: gl.constexpr = consumer_rows(TILES.warps)
        staging = gl.allocate_shared_memory(out.dtype, [TILES.m // ROWS, ROWS, TILES.n], swizzled(16))
    elif TEACHER is not None:
        staging = gl.allocate_shared_memory(gl.float32, [_MOST_PARKED, TILES.m, TILES.n // TILES.pieces], swizzled(32))
    else:
        staging = pipeline.b  # never used, but a partition's argument cannot be None
    return staging


@gluon.jit
def _wait_for_staging() -> None:
    """Until the previous tile has left it."""
    tma.store_wait(0)
    sync_threads()


@gluon.jit
def _store(
    out: tma.tensor_descriptor, buffer: gl.shared_memory_descriptor, row: gl.tensor, column: gl.tensor, x: gl.tensor
) -> None:
    _wait_for_staging()
    buffer.store(x)
    hopper.fence_async_shared()
    sync_threads()
    _tma_store(out, [row, column], buffer)


@gluon.jit
def _issue(
    pipeline: Pipeline,
    step: gl.tensor,
    acc: gl.tensor,
    ME: gl.constexpr,
    SEGMENT: SegmentType,
    FORM: Form,
    TILES: Tiles,
) -> gl.tensor:
    """Starts one step's wgmma. ME is the consumer's index."""
    stage = wait_until_full(pipeline, step, TILES)
    if FORM.gathers:
        hopper.fence_async_shared()  # threads wrote the operand, and the tensor cores read it
    a = block_of(pipeline.a, stage * (TILES.m // consumer_rows(TILES.warps)) + ME, SEGMENT)
    b = block_of(pipeline.b, stage, SEGMENT)
    a, b = a.permute([1, 0]) if FORM.a_transposed else a, b.permute([1, 0]) if FORM.b_transposed else b
    return hopper.warpgroup_mma(a, b, acc, is_async=True)


@gluon.jit
def _issue_first(
    pipeline: Pipeline, step: gl.tensor, ME: gl.constexpr, SEGMENT: SegmentType, FORM: Form, TILES: Tiles
) -> gl.tensor:
    """Outside a loop the compiler sees that the first step starts from 0, and does not clear the accumulator."""
    BITS: gl.constexpr = SEGMENT.dtype.primitive_bitwidth
    SHAPE: gl.constexpr = [consumer_rows(TILES.warps), TILES.n]
    zeros = gl.zeros(SHAPE, gl.int32 if BITS == 8 else gl.float32, accumulator(TILES.n, TILES.warps, BITS))
    return _issue(pipeline, step, zeros, ME, SEGMENT, FORM, TILES)


@gluon.jit
def _mainloop(
    pipeline: Pipeline,
    first: gl.tensor,
    steps: gl.tensor,
    acc: gl.tensor,
    ME: gl.constexpr,
    SEGMENT: SegmentType,
    FORM: Form,
    TILES: Tiles,
) -> gl.tuple:
    """Finishes the product whose `first` step has been issued. Returns it, and the pipeline's next step.

    Each stage is released when the next step has started.
    """
    last = first + steps - 1
    for done in range(first, last):
        acc = _issue(pipeline, done + 1, acc, ME, SEGMENT, FORM, TILES)
        acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [acc]))
        release(pipeline, done, TILES)
    product = hopper.warpgroup_mma_wait(0, [acc])
    release(pipeline, last, TILES)
    return product, last + 1


@gluon.jit
def _rows(row: gl.tensor, LAYOUT: gl.constexpr, TILES: Tiles) -> gl.tensor:
    return row + gl.arange(0, consumer_rows(TILES.warps), gl.SliceLayout(1, LAYOUT))


@gluon.jit
def _place(rows: gl.tensor, column: gl.tensor, work: Work, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> Tile:
    return Tile(rows, column + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT)), column, work.m, work.n)


@gluon.jit
def _compiler_barrier(x: gl.tensor) -> gl.tensor:
    """x, computed by this point. The compiler can neither put that off, nor share what is derived from it later."""
    PACK: gl.constexpr = 32 // x.dtype.primitive_bitwidth
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=PACK)


@gluon.jit
def _park(y: gl.tensor, staging: gl.shared_memory_descriptor, out: tma.tensor_descriptor, TILES: Tiles) -> gl.tuple:
    """The registers have no room for the teacher's tile beside the student's. Its last pieces wait in `staging`."""
    pieces, parked = cut(y, TILES.pieces), staging
    if out is not None:
        SHAPE: gl.constexpr = [TILES.pieces // 2, TILES.m, TILES.n // TILES.pieces]
        parked = reinterpret(staging.index(0), gl.float32, SHAPE, swizzled(32))
        _wait_for_staging()
    HELD: gl.constexpr = TILES.pieces - parked.shape[0]
    for i in gl.static_range(HELD, TILES.pieces):
        parked.index(i - HELD).store(pieces[i])
    return pieces, parked


@gluon.jit
def _combine(
    args: gl.tuple,
    student: gl.tensor,
    teacher: gl.tuple,
    parked: gl.shared_memory_descriptor,
    row: gl.tensor,
    column: gl.tensor,
    work: Work,
    out: tma.tensor_descriptor,
    PREPARE: gl.constexpr,
    COMBINE: gl.constexpr,
    TILES: Tiles,
) -> gl.tensor:
    """Each piece is finished before the next begins. On whole tiles the compiler's order of work spills registers."""
    WIDTH: gl.constexpr = TILES.n // TILES.pieces
    HELD: gl.constexpr = TILES.pieces - parked.shape[0]
    LAYOUT: gl.constexpr = accumulator(WIDTH, TILES.warps, 16)
    rows = _rows(row, LAYOUT, TILES)
    xs, state = cut(student, TILES.pieces), PREPARE(args, _place(rows, column, work, WIDTH, LAYOUT))
    combined: gl.tuple = ()
    for i in gl.static_range(TILES.pieces):
        x = gl.convert_layout(xs[i], LAYOUT, assert_trivial=True)
        y = (
            gl.convert_layout(teacher[i], LAYOUT, assert_trivial=True)
            if i < HELD
            else parked.index(i - HELD).load(LAYOUT)
        )
        piece, state = COMBINE(args, state, x, y, _place(rows, column + i * WIDTH, work, WIDTH, LAYOUT))
        combined += (piece if out is None else _compiler_barrier(piece.to(out.dtype)),)
    return join(combined, 0, TILES.pieces)


@gluon.jit
def consume(
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    scales: Scales,
    row_map: gl.tensor,
    args: gl.tuple,
    pipeline: Pipeline,
    work: Work,
    ME: gl.constexpr,
    BEFORE: gl.constexpr,
    AFTER: gl.constexpr,
    PREPARE: gl.constexpr,
    COMBINE: gl.constexpr,
    FIRST: SegmentType,
    SECOND: SegmentType,
    TEACHER: SegmentType,
    FORM: Form,
    TILES: Tiles,
) -> None:
    LAYOUT: gl.constexpr = WIDE if FORM.gradient and out is None else accumulator(TILES.n, TILES.warps, 16)
    OFFSET: gl.constexpr = ME * consumer_rows(TILES.warps)
    step, tile = 0, receive_tile(pipeline, 0, TILES)
    while tile < work.tiles:
        acc = _issue_first(pipeline, step, ME, FIRST if TEACHER is None else TEACHER, FORM, TILES)
        task = locate(tile, work, FORM, TILES)
        row, column = task.row + OFFSET, task.column
        rows = _rows(row, LAYOUT, TILES)
        if row_map is not None:
            rows = gl.load(row_map + rows)
        place = _place(rows, column, work, TILES.n, LAYOUT)
        per_row = BEFORE(args, place)
        if TEACHER is not None:
            steps = work.teacher_steps * TEACHER.terms
            product, step = _mainloop(pipeline, step, steps, acc, ME, TEACHER, FORM, TILES)
            y, parked = _park(AFTER(args.teacher, per_row, product, place), staging, out, TILES)
            acc = _issue_first(pipeline, step, ME, FIRST, FORM, TILES)
            # Nothing derived from these may wait in registers. The product shows the alignment that wide stores need.
            row, column = _compiler_barrier(row), _compiler_barrier(column // TILES.n) * TILES.n
            place = _place(_rows(row, LAYOUT, TILES), column, work, TILES.n, LAYOUT)
            per_row = BEFORE(args, place)

        steps = gl.maximum(task.k_steps, 1) * FIRST.terms
        if FIRST.dtype != gl.int8:
            if SECOND is not None:  # it has the first's type, so one mainloop serves both
                steps += work.second_steps * SECOND.terms
            product, step = _mainloop(pipeline, step, steps, acc, ME, FIRST, FORM, TILES)
            product = gl.convert_layout(product, LAYOUT)
        else:
            integers, step = _mainloop(pipeline, step, steps, acc, ME, FIRST, FORM, TILES)
            a_rows = _rows(task.a_row + OFFSET, LAYOUT, TILES)
            product = dequantize(
                gl.convert_layout(integers, LAYOUT, assert_trivial=True), scales, a_rows, place.columns
            )
            if SECOND is not None:
                rest = _issue(pipeline, step, product, ME, SECOND, FORM, TILES)
                product, step = _mainloop(
                    pipeline, step, work.second_steps * SECOND.terms, rest, ME, SECOND, FORM, TILES
                )

        if TEACHER is None:
            if FORM.split_k:
                wait_for(work, task.after, WRITERS=2)
            result = AFTER(args, per_row, product, place)
            if work.ordered:
                sync_threads()
                finish(work, WRITERS=2)
        else:
            x = AFTER(args.student, per_row, product, place)
            result = _combine(args, x, y, parked, row, column, work, out, PREPARE, COMBINE, TILES)
        if out is not None:
            _store(out, staging.index(ME), row, column, result.to(out.dtype))
        tile = receive_tile(pipeline, step, TILES)
    if out is not None:
        tma.store_wait(0)
