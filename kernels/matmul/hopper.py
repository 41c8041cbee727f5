"""The tile matmul for Hopper, in Gluon, with one warp that loads and two warp groups that multiply.

The loader takes the tiles, fills a ring of shared-memory stages, and runs ahead across tile boundaries. Each warp group
owns half of a tile's rows and keeps its own pace, so one can use the tensor cores while the other is in its epilogue.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .schedule import Form, Tile, Work, locate, plan
from .tiles import Tiles
from .turns import agree_on_way, finish, take_tile, wait_for

# Triton 3.7 renamed the first of these, and 3.8 the other two.
_sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier
_async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Leaves out Triton's slow checks. The driver makes its own when it encodes the descriptor."""


def describe(x: Tensor, block: list[int], tiles: Tiles) -> Any:
    return _Descriptor(x, x.shape, x.stride(), block, _LAYOUT)


class _Ring(NamedTuple):
    a: Any  # [2 × stages] blocks, a half for each warp group
    b: Any  # [stages] blocks
    full: Any  # [stages] barriers: the loads have landed
    empty: Any  # [stages] barriers: both warp groups are done with the stage
    tile: Any  # [stages, 32]: the tile whose first step is in the stage


@gluon.constexpr_function
def _vector(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], threads_per_warp=[32], warps_per_cta=[warps], order=[0])


@gluon.jit
def _announce(ring: _Ring, turn: gl.tensor, tile: gl.tensor, TILES: Tiles) -> None:
    """Each lane writes a word of its own. The first lane's counts, since that lane then arrives at `full`."""
    stage = turn % TILES.stages
    mbarrier.wait(ring.empty.index(stage), (turn // TILES.stages & 1) ^ 1)
    ring.tile.index(stage).store(gl.full([32], tile, gl.int32, _vector(warps=1)))
    _sync_threads()


@gluon.jit
def _receive(ring: _Ring, turn: gl.tensor, TILES: Tiles) -> gl.tensor:
    stage = turn % TILES.stages
    mbarrier.wait(ring.full.index(stage), turn // TILES.stages & 1)
    return ring.tile.index(stage).slice(0, 1).load(_vector(warps=4)).item()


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
    _async_load(x, [row, column], barrier, destination)


@gluon.jit
def _load_tiles(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    ring: _Ring,
    work: Work,
    way: gl.tensor,
    FORM: Form,
    TILES: Tiles,
) -> None:
    turn, tile = 0, take_tile(work, way, gl.program_id(0))
    while tile < work.tiles:
        task = locate(tile, work, FORM, TILES)
        _announce(ring, turn, tile, TILES)
        # A tile takes at least one step. With no live token along K that is step -1, outside the operands: zeros.
        for step in range(gl.minimum(0, task.k_steps - 1), task.k_steps):
            stage = turn % TILES.stages
            mbarrier.wait(ring.empty.index(stage), (turn // TILES.stages & 1) ^ 1)
            full = ring.full.index(stage)
            mbarrier.expect(full, 2 * a.block_type.nbytes + b.block_type.nbytes)
            a_k, b_k = task.a_k + step * TILES.k, task.b_k + step * TILES.k
            for half in gl.static_range(2):
                half_row = task.a_row + half * (TILES.m // 2)
                _copy(a, half_row, a_k, FORM.a_transposed, full, ring.a.index(2 * stage + half))
            _copy(b, b_k, task.column, FORM.b_transposed, full, ring.b.index(stage))
            turn += 1
        tile = take_tile(work, way, tile + gl.num_programs(0))
    _announce(ring, turn, tile, TILES)
    mbarrier.arrive(ring.full.index(turn % TILES.stages))


@gluon.jit
def _load(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    unpacked: tma.tensor_descriptor,
    all_live: gl.tensor,
    ring: _Ring,
    work: Work,
    way: gl.tensor,
    FORM: Form,
    TILES: Tiles,
) -> None:
    if unpacked is None:
        _load_tiles(a, b, ring, work, way, FORM, TILES)
    elif all_live:
        first, second = a if FORM.tokens_along_k else unpacked, unpacked if FORM.tokens_along_k else b
        _load_tiles(first, second, ring, work, way, FORM, TILES)
    else:
        _load_tiles(a, b, ring, work, way, FORM, TILES)


@gluon.jit
def _store(
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    row: gl.tensor,
    column: gl.tensor,
    x: gl.tensor,
) -> None:
    tma.store_wait(0)  # until the previous tile has left the staging buffer
    _sync_threads()
    staging.store(x)
    hopper.fence_async_shared()
    _sync_threads()
    _async_store(out, [row, column], staging)


@gluon.jit
def _start_step(
    ring: _Ring, turn: gl.tensor, acc: gl.tensor, HALF: gl.constexpr, FORM: Form, TILES: Tiles
) -> gl.tensor:
    stage = turn % TILES.stages
    mbarrier.wait(ring.full.index(stage), turn // TILES.stages & 1)
    a, b = ring.a.index(2 * stage + HALF), ring.b.index(stage)
    a, b = a.permute([1, 0]) if FORM.a_transposed else a, b.permute([1, 0]) if FORM.b_transposed else b
    return hopper.warpgroup_mma(a, b, acc, is_async=True)


@gluon.jit
def _go_on(
    ring: _Ring, turn: gl.tensor, steps: gl.tensor, acc: gl.tensor, HALF: gl.constexpr, FORM: Form, TILES: Tiles
) -> gl.tensor:
    """Starts `steps` more steps after that of `turn`. Each stage is handed back when the next step has started."""
    for done in range(turn, turn + steps):
        acc = _start_step(ring, done + 1, acc, HALF, FORM, TILES)
        acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [acc]))
        mbarrier.arrive(ring.empty.index(done % TILES.stages))
    return acc


@gluon.jit
def _multiply(
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    args: gl.tuple,
    ring: _Ring,
    work: Work,
    HALF: gl.constexpr,
    BEFORE: gl.constexpr,
    AFTER: gl.constexpr,
    FORM: Form,
    TILES: Tiles,
) -> None:
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 1], instr_shape=[16, TILES.n, 16])
    # Straight from the accumulator's layout, a store would fill only 16 or 32 bytes of each cache line.
    WIDE: gl.constexpr = gl.BlockedLayout([1, 4], threads_per_warp=[4, 8], warps_per_cta=[4, 1], order=[1, 0])
    layout: gl.constexpr = WIDE if FORM.gradient and out is None else MMA
    turn, tile = 0, _receive(ring, 0, TILES)
    while tile < work.tiles:
        # Outside the loop the compiler sees that the first step starts from 0, and does not clear the accumulator.
        acc = _start_step(ring, turn, gl.zeros([TILES.m // 2, TILES.n], gl.float32, MMA), HALF, FORM, TILES)
        task = locate(tile, work, FORM, TILES)
        row, column, steps = task.row + HALF * (TILES.m // 2), task.column, gl.maximum(task.k_steps, 1) - 1
        rows = row + gl.arange(0, TILES.m // 2, gl.SliceLayout(1, layout))
        place = Tile(rows, column + gl.arange(0, TILES.n, gl.SliceLayout(0, layout)), column, work.m, work.n)
        per_row = BEFORE(args, place)
        product = hopper.warpgroup_mma_wait(0, [_go_on(ring, turn, steps, acc, HALF, FORM, TILES)])
        mbarrier.arrive(ring.empty.index((turn + steps) % TILES.stages))
        turn += steps + 1
        product = gl.convert_layout(product, layout)
        if FORM.adds:
            wait_for(work, task.after, PARTS=2)
        result = AFTER(args, per_row, product, place)
        if work.ordered:
            _sync_threads()
            finish(work, PARTS=2)
        if out is not None:
            _store(out, staging.index(HALF), row, column, result.to(out.dtype))
        tile = _receive(ring, turn, TILES)
    if out is not None:
        tma.store_wait(0)


@gluon.jit(do_not_specialize=["first_slot", "token_count", "m", "n", "k"])
def tile_matmul(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    unpacked: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    extent: gl.tensor,
    first_slot: gl.int32,
    token_count: gl.int32,
    m: gl.int32,
    n: gl.int32,
    k: gl.int32,
    args: gl.tuple,
    BEFORE: gl.constexpr,
    AFTER: gl.constexpr,
    FORM: Form,
    TILES: Tiles,
) -> None:
    live = gl.load(extent)
    work = plan(extent, live - first_slot, m, n, k, FORM, TILES)
    # Were this in the loader, ptxas would take the warps for divergent, and their loops would be 3% slower.
    way = agree_on_way(work, UNEVEN=FORM.listed and FORM.gradient)
    ring = _Ring(
        gl.allocate_shared_memory(a.dtype, [2 * TILES.stages] + a.block_type.shape, a.layout),
        gl.allocate_shared_memory(b.dtype, [TILES.stages] + b.block_type.shape, b.layout),
        gl.allocate_shared_memory(gl.int64, [TILES.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [TILES.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int32, [TILES.stages, 32], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    for stage in gl.static_range(TILES.stages):
        mbarrier.init(ring.full.index(stage), count=1)
        mbarrier.init(ring.empty.index(stage), count=2)
    hopper.fence_async_shared()
    # A partition's argument cannot be None, so without `out` this is some buffer, which is never used.
    staging = ring.b if out is None else gl.allocate_shared_memory(out.dtype, [2] + out.block_type.shape, out.layout)
    gl.warp_specialize(
        [
            (_multiply, (out, staging, args, ring, work, 0, BEFORE, AFTER, FORM, TILES)),
            (_multiply, (out, staging, args, ring, work, 1, BEFORE, AFTER, FORM, TILES)),
            (_load, (a, b, unpacked, live == token_count, ring, work, way, FORM, TILES)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )
