"""The loader: takes this block's tiles, and copies their operands into the ring, one step along K at a time."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..gather import Gathered, pointers_of, tokens_of
from ..schedule import Form, Task, Work, locate
from ..tiles import Tiles
from ..turns import keep_pace, take_tile
from .ring import Ring, announce_tile, sync_threads, team_rows, wait_until_empty

# Triton 3.8 renamed these.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_threads_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

# A thread copies 16 bytes at a time, and eight threads a cache line.
_GATHER = gl.constexpr(gl.BlockedLayout([1, 8], threads_per_warp=[4, 8], warps_per_cta=[4, 1], order=[1, 0]))


@gluon.jit
def _copy(
    x: tma.tensor_descriptor,
    row: gl.tensor,
    column: gl.tensor,
    TRANSPOSED: gl.constexpr,
    barrier: gl.shared_memory_descriptor,
    destination: gl.shared_memory_descriptor,
) -> None:
    if TRANSPOSED:
        row, column = column, row
    _tma_load(x, [row, column], barrier, destination)


@gluon.jit
def _tokens(x: Gathered, row: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    return tokens_of(x, row + gl.arange(0, ROWS, gl.SliceLayout(1, _GATHER)))


@gluon.jit
def _gather(x: Gathered, tokens: gl.tensor, column: gl.tensor, destination: gl.shared_memory_descriptor) -> None:
    pointers, inside = pointers_of(x, tokens, column + gl.arange(0, destination.shape[1], gl.SliceLayout(0, _GATHER)))
    _threads_load(destination, pointers, inside)


@gluon.jit
def _load_steps(
    a: gl.base_value,
    b: gl.base_value,
    ring: Ring,
    turn: gl.tensor,
    task: Task,
    k_steps: gl.tensor,
    GATHER: gl.constexpr,
    FORM: Form,
    TILES: Tiles,
) -> gl.tensor:
    """Loads the operands of one product's tile, and returns the next turn."""
    ROWS: gl.constexpr = team_rows(TILES.warps)
    TEAMS: gl.constexpr = TILES.m // ROWS
    GATHER_A: gl.constexpr = GATHER and not FORM.tokens_along_k
    GATHER_B: gl.constexpr = GATHER and FORM.tokens_along_k
    TMA_BYTES: gl.constexpr = 2 * TILES.k * ((0 if GATHER_A else TILES.m) + (0 if GATHER_B else TILES.n))
    # A tile takes at least one step. With no live token along K that is step -1, outside the operands: zeros.
    first_step = gl.minimum(0, k_steps - 1)
    if GATHER_A:
        a_tokens: gl.tuple = ()
        for team in gl.static_range(TEAMS):
            a_tokens += (_tokens(a, task.a_row + team * ROWS, ROWS),)
    if GATHER_B:
        next_tokens = _tokens(b, task.b_k + first_step * TILES.k, TILES.k)
    for step in range(first_step, k_steps):
        a_k, b_k = task.a_k + step * TILES.k, task.b_k + step * TILES.k
        if GATHER_B:  # a step ahead, since this load takes about as long as a step
            b_tokens, next_tokens = next_tokens, _tokens(b, gl.where(step + 1 < k_steps, b_k + TILES.k, 0), TILES.k)
        stage = wait_until_empty(ring, turn, TILES)
        full = ring.full.index(stage)
        if GATHER_A:
            for team in gl.static_range(TEAMS):
                _gather(a, a_tokens[team], a_k, ring.a.index(stage * TEAMS + team))
        if GATHER_B:
            _gather(b, b_tokens, task.column, ring.b.index(stage))
        if GATHER:
            # Each thread holds the barrier open until its copies land. All must do so before `expect` arrives at it.
            async_copy.mbarrier_arrive(full)
            sync_threads()
        mbarrier.expect(full, TMA_BYTES)
        if not GATHER_A:
            for team in gl.static_range(TEAMS):
                _copy(a, task.a_row + team * ROWS, a_k, FORM.a_transposed, full, ring.a.index(stage * TEAMS + team))
        if not GATHER_B:
            _copy(b, b_k, task.column, FORM.b_transposed, full, ring.b.index(stage))
        turn += 1
    return turn


@gluon.jit
def load(
    a: gl.base_value,
    b: gl.base_value,
    unpacked: tma.tensor_descriptor,
    in_place: gl.tensor,
    teacher_a: gl.base_value,
    teacher_b: tma.tensor_descriptor,
    ring: Ring,
    work: Work,
    way: gl.tensor,
    FORM: Form,
    TILES: Tiles,
) -> None:
    """If `in_place`, the `unpacked` hidden states serve as their operand."""
    turn, tile = 0, take_tile(work, way, gl.program_id(0))
    while tile < work.tiles:
        task = locate(tile, work, FORM, TILES)
        announce_tile(ring, turn, tile, TILES)
        if teacher_b is not None:
            turn = _load_steps(teacher_a, teacher_b, ring, turn, task, work.teacher_steps, FORM.gathers, FORM, TILES)
        if unpacked is not None and in_place:
            first, second = a if FORM.tokens_along_k else unpacked, unpacked if FORM.tokens_along_k else b
            turn = _load_steps(first, second, ring, turn, task, task.k_steps, False, FORM, TILES)
        else:
            turn = _load_steps(a, b, ring, turn, task, task.k_steps, FORM.gathers, FORM, TILES)
        keep_pace(work, way, tile + gl.num_programs(0), FORM)
        tile = take_tile(work, way, tile + gl.num_programs(0))
    announce_tile(ring, turn, tile, TILES)
    mbarrier.arrive(ring.full.index(turn % TILES.stages))
