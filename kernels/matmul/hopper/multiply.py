"""A team of warps: multiplies its rows of each tile as the stages arrive, and runs the epilogue on them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..pieces import cut, join
from ..schedule import Form, Tile, Work, locate
from ..tiles import Tiles
from ..turns import finish, wait_for
from .ring import Ring, hand_back, receive_tile, sync_threads, team_rows, wait_until_full

# Triton 3.8 renamed the first, and 3.9 the second.
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret

_FP32_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=32, rank=2))
_MOST_PARKED = gl.constexpr(5)  # pieces of a tile in fp32, which is what fits beside three stages
# Straight from the accumulator's layout, a store would fill only 16 or 32 bytes of each cache line.
_WIDE = gl.constexpr(gl.BlockedLayout([1, 4], threads_per_warp=[4, 8], warps_per_cta=[4, 1], order=[1, 0]))


@gluon.constexpr_function
def _accumulator(columns: int, warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], warps_per_cta=[warps, 1], instr_shape=[16, columns, 16])


@gluon.jit
def allocate_staging(
    out: tma.tensor_descriptor, ring: Ring, COMBINE: gl.constexpr, TILES: Tiles
) -> gl.shared_memory_descriptor:
    """For each team, a buffer that holds its rows of a tile of `out`. Or else, one for `_park` alone."""
    if out is not None:
        ROWS: gl.constexpr = team_rows(TILES.warps)
        staging = gl.allocate_shared_memory(out.dtype, [TILES.m // ROWS, ROWS, TILES.n], ring.b.layout)
    elif COMBINE is not None:
        staging = gl.allocate_shared_memory(gl.float32, [_MOST_PARKED, TILES.m, TILES.n // TILES.pieces], _FP32_LAYOUT)
    else:
        staging = ring.b  # never used, but a partition's argument cannot be None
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
def _start_step(ring: Ring, turn: gl.tensor, acc: gl.tensor, TEAM: gl.constexpr, FORM: Form, TILES: Tiles) -> gl.tensor:
    stage = wait_until_full(ring, turn, TILES)
    if FORM.gathers:
        hopper.fence_async_shared()  # threads wrote the operand, and the tensor cores read it
    a, b = ring.a.index(stage * (TILES.m // team_rows(TILES.warps)) + TEAM), ring.b.index(stage)
    a, b = a.permute([1, 0]) if FORM.a_transposed else a, b.permute([1, 0]) if FORM.b_transposed else b
    return hopper.warpgroup_mma(a, b, acc, is_async=True)


@gluon.jit
def _start_product(ring: Ring, turn: gl.tensor, TEAM: gl.constexpr, FORM: Form, TILES: Tiles) -> gl.tensor:
    """Outside a loop the compiler sees that the first step starts from 0, and does not clear the accumulator."""
    zeros = gl.zeros([team_rows(TILES.warps), TILES.n], gl.float32, _accumulator(TILES.n, TILES.warps))
    return _start_step(ring, turn, zeros, TEAM, FORM, TILES)


@gluon.jit
def _go_on(
    ring: Ring, turn: gl.tensor, last: gl.tensor, acc: gl.tensor, TEAM: gl.constexpr, FORM: Form, TILES: Tiles
) -> gl.tensor:
    """Starts the steps after that of `turn`. Each stage is handed back when the next step has started."""
    for done in range(turn, last):
        acc = _start_step(ring, done + 1, acc, TEAM, FORM, TILES)
        acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [acc]))
        hand_back(ring, done, TILES)
    return acc


@gluon.jit
def _end_product(
    ring: Ring, turn: gl.tensor, steps: gl.tensor, acc: gl.tensor, TEAM: gl.constexpr, FORM: Form, TILES: Tiles
) -> gl.tuple:
    """The product that was started at `turn`, and the next turn."""
    last = turn + gl.maximum(steps, 1) - 1
    product = hopper.warpgroup_mma_wait(0, [_go_on(ring, turn, last, acc, TEAM, FORM, TILES)])
    hand_back(ring, last, TILES)
    return product, last + 1


@gluon.jit
def _place(
    row: gl.tensor, column: gl.tensor, work: Work, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr, TILES: Tiles
) -> Tile:
    rows = row + gl.arange(0, team_rows(TILES.warps), gl.SliceLayout(1, LAYOUT))
    return Tile(rows, column + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT)), column, work.m, work.n)


@gluon.jit
def _here(x: gl.tensor) -> gl.tensor:
    """x, computed by this point. The compiler can neither put that off, nor share what is derived from it later."""
    PACK: gl.constexpr = 32 // x.dtype.primitive_bitwidth
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=PACK)


@gluon.jit
def _park(y: gl.tensor, staging: gl.shared_memory_descriptor, out: tma.tensor_descriptor, TILES: Tiles) -> gl.tuple:
    """The registers have no room for the teacher's tile beside the student's. Its last pieces wait in `staging`."""
    pieces, parked = cut(y, TILES.pieces), staging
    if out is not None:
        SHAPE: gl.constexpr = [TILES.pieces // 2, TILES.m, TILES.n // TILES.pieces]
        parked = _reinterpret(staging.index(0), gl.float32, SHAPE, _FP32_LAYOUT)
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
    LAYOUT: gl.constexpr = _accumulator(WIDTH, TILES.warps)
    xs, state = cut(student, TILES.pieces), PREPARE(args, _place(row, column, work, WIDTH, LAYOUT, TILES))
    combined: gl.tuple = ()
    for i in gl.static_range(TILES.pieces):
        x = gl.convert_layout(xs[i], LAYOUT, assert_trivial=True)
        y = (
            gl.convert_layout(teacher[i], LAYOUT, assert_trivial=True)
            if i < HELD
            else parked.index(i - HELD).load(LAYOUT)
        )
        piece, state = COMBINE(args, state, x, y, _place(row, column + i * WIDTH, work, WIDTH, LAYOUT, TILES))
        combined += (piece if out is None else _here(piece.to(out.dtype)),)
    return join(combined, 0, TILES.pieces)


@gluon.jit
def multiply(
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    args: gl.tuple,
    ring: Ring,
    work: Work,
    TEAM: gl.constexpr,
    BEFORE: gl.constexpr,
    AFTER: gl.constexpr,
    PREPARE: gl.constexpr,
    COMBINE: gl.constexpr,
    FORM: Form,
    TILES: Tiles,
) -> None:
    LAYOUT: gl.constexpr = _WIDE if FORM.gradient and out is None else _accumulator(TILES.n, TILES.warps)
    turn, tile = 0, receive_tile(ring, 0, TILES)
    while tile < work.tiles:
        acc = _start_product(ring, turn, TEAM, FORM, TILES)
        task = locate(tile, work, FORM, TILES)
        row, column = task.row + TEAM * team_rows(TILES.warps), task.column
        place = _place(row, column, work, TILES.n, LAYOUT, TILES)
        per_row = BEFORE(args, place)
        if COMBINE is None:
            product, turn = _end_product(ring, turn, task.k_steps, acc, TEAM, FORM, TILES)
            product = gl.convert_layout(product, LAYOUT)
            if FORM.adds:
                wait_for(work, task.after, PARTS=2)
            result = AFTER(args, per_row, product, place)
            if work.ordered:
                sync_threads()
                finish(work, PARTS=2)
        else:
            product, turn = _end_product(ring, turn, work.teacher_steps, acc, TEAM, FORM, TILES)
            y, parked = _park(AFTER(args.teacher, per_row, product, place), staging, out, TILES)
            acc = _start_product(ring, turn, TEAM, FORM, TILES)
            # Nothing derived from these may wait in registers. The product shows the alignment that wide stores need.
            row, column = _here(row), _here(column // TILES.n) * TILES.n
            place = _place(row, column, work, TILES.n, LAYOUT, TILES)
            per_row = BEFORE(args, place)
            product, turn = _end_product(ring, turn, task.k_steps, acc, TEAM, FORM, TILES)
            x = AFTER(args.student, per_row, product, place)
            result = _combine(args, x, y, parked, row, column, work, out, PREPARE, COMBINE, TILES)
        if out is not None:
            _store(out, staging.index(TEAM), row, column, result.to(out.dtype))
        tile = receive_tile(ring, turn, TILES)
    if out is not None:
        tma.store_wait(0)
