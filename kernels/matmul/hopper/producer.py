"""The producer: takes this CTA's tiles, and copies their operands into the pipeline, one step along K at a time."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...cards import Tiles
from ..gather import Gathered, pointers_of, tokens_of
from ..segments import SegmentType, task_of_term
from ..tile_scheduler import next_tile, sync_wave
from ..tiling import Form, Task, Work, locate
from .layouts import gathering
from .pipeline import Pipeline, announce_tile, block_of, consumer_rows, sync_threads, wait_until_empty

# Triton 3.8 renamed these.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_threads_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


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
def _tokens(x: Gathered, row: gl.tensor, ROWS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return tokens_of(x, row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)))


@gluon.jit
def _gather(
    x: Gathered, tokens: gl.tensor, column: gl.tensor, destination: gl.shared_memory_descriptor, LAYOUT: gl.constexpr
) -> None:
    pointers, inside = pointers_of(x, tokens, column + gl.arange(0, destination.shape[1], gl.SliceLayout(0, LAYOUT)))
    _threads_load(destination, pointers, inside)


@gluon.jit
def _load_term(
    a: gl.base_value,
    b: gl.base_value,
    pipeline: Pipeline,
    step: gl.tensor,
    task: Task,
    steps: gl.tensor,
    GATHER: gl.constexpr,
    SEGMENT: SegmentType,
    FORM: Form,
    TILES: Tiles,
) -> gl.tensor:
    """Loads `steps` blocks of each operand, and returns the pipeline's next step."""
    K: gl.constexpr = SEGMENT.k
    BITS: gl.constexpr = SEGMENT.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gathering(BITS)
    ROWS: gl.constexpr = consumer_rows(TILES.warps)
    CONSUMERS: gl.constexpr = TILES.m // ROWS
    GATHER_A: gl.constexpr = GATHER and not FORM.tokens_along_k
    GATHER_B: gl.constexpr = GATHER and FORM.tokens_along_k
    TMA_BYTES: gl.constexpr = BITS // 8 * K * ((0 if GATHER_A else TILES.m) + (0 if GATHER_B else TILES.n))
    # A term takes at least one step. With no live token along K that is block -1, outside the operands: zeros.
    first = gl.minimum(0, steps - 1)
    if GATHER_A:
        a_tokens: gl.tuple = ()
        for i in gl.static_range(CONSUMERS):
            a_tokens += (_tokens(a, task.a_row + i * ROWS, ROWS, LAYOUT),)
    if GATHER_B:
        next_tokens = _tokens(b, task.b_k + first * K, K, LAYOUT)
    for block in range(first, steps):
        a_k, b_k = task.a_k + block * K, task.b_k + block * K
        if GATHER_B:  # a step ahead, since this load takes about as long as a step
            b_tokens, next_tokens = next_tokens, _tokens(b, gl.where(block + 1 < steps, b_k + K, 0), K, LAYOUT)
        stage = wait_until_empty(pipeline, step, TILES)
        full = pipeline.full.index(stage)
        if GATHER_A:
            for i in gl.static_range(CONSUMERS):
                _gather(a, a_tokens[i], a_k, block_of(pipeline.a, stage * CONSUMERS + i, SEGMENT), LAYOUT)
        if GATHER_B:
            _gather(b, b_tokens, task.column, block_of(pipeline.b, stage, SEGMENT), LAYOUT)
        if GATHER:
            # Each thread holds the barrier open until its copies land. All must do so before `expect` arrives at it.
            async_copy.mbarrier_arrive(full)
            sync_threads()
        mbarrier.expect(full, TMA_BYTES)
        if not GATHER_A:
            for i in gl.static_range(CONSUMERS):
                destination = block_of(pipeline.a, stage * CONSUMERS + i, SEGMENT)
                _copy(a, task.a_row + i * ROWS, a_k, FORM.a_transposed, full, destination)
        if not GATHER_B:
            _copy(b, b_k, task.column, FORM.b_transposed, full, block_of(pipeline.b, stage, SEGMENT))
        step += 1
    return step


@gluon.jit
def _load_segment(
    a: gl.base_value,
    b: gl.base_value,
    pipeline: Pipeline,
    step: gl.tensor,
    task: Task,
    steps: gl.tensor,
    work: Work,
    GATHER: gl.constexpr,
    SEGMENT: SegmentType,
    FORM: Form,
    TILES: Tiles,
) -> gl.tensor:
    if SEGMENT.terms == 1:
        step = _load_term(a, b, pipeline, step, task, steps, GATHER, SEGMENT, FORM, TILES)
    else:
        for term in range(SEGMENT.terms):
            of_term = task_of_term(task, term, steps, work, SEGMENT, FORM)
            step = _load_term(a, b, pipeline, step, of_term, steps, GATHER, SEGMENT, FORM, TILES)
    return step


@gluon.jit
def produce(
    a: gl.base_value,
    b: gl.base_value,
    second_a: gl.base_value,
    second_b: tma.tensor_descriptor,
    teacher_a: gl.base_value,
    teacher_b: tma.tensor_descriptor,
    unpacked: tma.tensor_descriptor,
    in_place: gl.tensor,
    pipeline: Pipeline,
    work: Work,
    schedule: gl.tensor,
    FIRST: SegmentType,
    SECOND: SegmentType,
    TEACHER: SegmentType,
    FORM: Form,
    TILES: Tiles,
) -> None:
    """If `in_place`, the `unpacked` hidden states serve as the first segment's."""
    GATHER: gl.constexpr = FORM.gathers
    step, tile = 0, next_tile(work, schedule, gl.program_id(0))
    while tile < work.tiles:
        task = locate(tile, work, FORM, TILES)
        announce_tile(pipeline, step, tile, TILES)
        if TEACHER is not None:
            steps = work.teacher_steps
            step = _load_segment(teacher_a, teacher_b, pipeline, step, task, steps, work, GATHER, TEACHER, FORM, TILES)
        if unpacked is not None and in_place:
            left, right = a if FORM.tokens_along_k else unpacked, unpacked if FORM.tokens_along_k else b
            step = _load_segment(left, right, pipeline, step, task, task.k_steps, work, False, FIRST, FORM, TILES)
        else:
            step = _load_segment(a, b, pipeline, step, task, task.k_steps, work, GATHER, FIRST, FORM, TILES)
        if SECOND is not None:
            steps = work.second_steps
            step = _load_segment(second_a, second_b, pipeline, step, task, steps, work, GATHER, SECOND, FORM, TILES)
        sync_wave(work, schedule, tile + gl.num_programs(0), FORM)
        tile = next_tile(work, schedule, tile + gl.num_programs(0))
    announce_tile(pipeline, step, tile, TILES)
    mbarrier.arrive(pipeline.full.index(step % TILES.stages))
