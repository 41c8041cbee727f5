"""The ring of shared-memory stages through which the producer hands operands, and tile numbers, to the consumers.

A *step* counts the pipeline's steps along K since the launch began. It gives a stage, and its barriers' phase.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...cards import Tiles
from ..segments import SegmentType
from ..tiling import Form
from .layouts import swizzled, vector

# Triton 3.7 renamed the first, and 3.9 the second.
sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


class Pipeline(NamedTuple):
    a: gl.shared_memory_descriptor  # [stages × consumers] blocks
    b: gl.shared_memory_descriptor  # [stages] blocks
    full: gl.shared_memory_descriptor  # [stages] barriers: the loads have landed
    empty: gl.shared_memory_descriptor  # [stages] barriers: all consumers are done with the stage
    tile: gl.shared_memory_descriptor  # [stages, the producer's threads]: the tile whose first step is in the stage


@gluon.constexpr_function
def consumer_rows(warps: int) -> int:
    return 16 * warps


@gluon.constexpr_function
def producer_warps(gathers: bool) -> int:
    """One thread can start TMA's copies. A gather takes the threads of a whole warpgroup."""
    return 4 if gathers else 1


@gluon.jit
def allocate_pipeline(FIRST: SegmentType, FORM: Form, TILES: Tiles) -> Pipeline:
    ROWS: gl.constexpr = consumer_rows(TILES.warps)
    CONSUMERS: gl.constexpr = TILES.m // ROWS
    A: gl.constexpr = [FIRST.k, ROWS] if FORM.a_transposed else [ROWS, FIRST.k]
    B: gl.constexpr = [TILES.n, FIRST.k] if FORM.b_transposed else [FIRST.k, TILES.n]
    THREADS: gl.constexpr = 32 * producer_warps(FORM.gathers)
    LAYOUT: gl.constexpr = swizzled(FIRST.dtype.primitive_bitwidth)
    pipeline = Pipeline(
        gl.allocate_shared_memory(FIRST.dtype, [TILES.stages * CONSUMERS, A[0], A[1]], LAYOUT),
        gl.allocate_shared_memory(FIRST.dtype, [TILES.stages, B[0], B[1]], LAYOUT),
        gl.allocate_shared_memory(gl.int64, [TILES.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [TILES.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int32, [TILES.stages, THREADS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    for stage in gl.static_range(TILES.stages):
        mbarrier.init(pipeline.full.index(stage), count=1)
        mbarrier.init(pipeline.empty.index(stage), count=CONSUMERS)
    hopper.fence_async_shared()
    return pipeline


@gluon.jit
def block_of(
    blocks: gl.shared_memory_descriptor, index: gl.tensor, SEGMENT: SegmentType
) -> gl.shared_memory_descriptor:
    """One of the pipeline's blocks, in a segment's type. Only logits have several, and there K is along the rows."""
    block = blocks.index(index)
    if block.dtype != SEGMENT.dtype:
        LAYOUT: gl.constexpr = swizzled(SEGMENT.dtype.primitive_bitwidth)
        block = reinterpret(block, SEGMENT.dtype, [block.shape[0], SEGMENT.k], LAYOUT)
    return block


@gluon.jit
def wait_until_empty(pipeline: Pipeline, step: gl.tensor, TILES: Tiles) -> gl.tensor:
    """Returns the step's stage."""
    stage = step % TILES.stages
    mbarrier.wait(pipeline.empty.index(stage), (step // TILES.stages & 1) ^ 1)
    return stage


@gluon.jit
def wait_until_full(pipeline: Pipeline, step: gl.tensor, TILES: Tiles) -> gl.tensor:
    """Returns the step's stage."""
    stage = step % TILES.stages
    mbarrier.wait(pipeline.full.index(stage), step // TILES.stages & 1)
    return stage


@gluon.jit
def release(pipeline: Pipeline, step: gl.tensor, TILES: Tiles) -> None:
    mbarrier.arrive(pipeline.empty.index(step % TILES.stages))


@gluon.jit
def announce_tile(pipeline: Pipeline, step: gl.tensor, tile: gl.tensor, TILES: Tiles) -> None:
    """Each thread writes a word of its own. The first thread's counts, since that thread then arrives at `full`."""
    words = pipeline.tile.index(wait_until_empty(pipeline, step, TILES))
    words.store(gl.full(words.shape, tile, gl.int32, vector(warps=words.shape[0] // 32)))
    sync_threads()


@gluon.jit
def receive_tile(pipeline: Pipeline, step: gl.tensor, TILES: Tiles) -> gl.tensor:
    return pipeline.tile.index(wait_until_full(pipeline, step, TILES)).slice(0, 1).load(vector(TILES.warps)).item()
