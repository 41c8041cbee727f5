"""The ring of shared-memory stages through which the loader hands operands, and tile numbers, to the teams.

A *turn* counts the steps along K since the launch began. It says which stage a step has, and its barriers' phase.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..schedule import Form
from ..tiles import Tiles

sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier  # Triton 3.7 renamed it

OPERAND_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
_OPERAND_LAYOUT = gl.constexpr(OPERAND_LAYOUT)


class Ring(NamedTuple):
    a: Any  # [stages × teams] blocks
    b: Any  # [stages] blocks
    full: Any  # [stages] barriers: the loads have landed
    empty: Any  # [stages] barriers: all teams are done with the stage
    tile: Any  # [stages, the loader's threads]: the tile whose first step is in the stage


@gluon.constexpr_function
def team_rows(warps: int) -> int:
    return 16 * warps


@gluon.constexpr_function
def loader_warps(gathers: bool) -> int:
    """One thread can start TMA's copies. A gather takes the threads of a whole warp group."""
    return 4 if gathers else 1


@gluon.constexpr_function
def _vector(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], threads_per_warp=[32], warps_per_cta=[warps], order=[0])


@gluon.jit
def allocate_ring(DTYPE: gl.constexpr, FORM: Form, TILES: Tiles) -> Ring:
    ROWS: gl.constexpr = team_rows(TILES.warps)
    TEAMS: gl.constexpr = TILES.m // ROWS
    A: gl.constexpr = [TILES.k, ROWS] if FORM.a_transposed else [ROWS, TILES.k]
    B: gl.constexpr = [TILES.n, TILES.k] if FORM.b_transposed else [TILES.k, TILES.n]
    THREADS: gl.constexpr = 32 * loader_warps(FORM.gathers)
    ring = Ring(
        gl.allocate_shared_memory(DTYPE, [TILES.stages * TEAMS, A[0], A[1]], _OPERAND_LAYOUT),
        gl.allocate_shared_memory(DTYPE, [TILES.stages, B[0], B[1]], _OPERAND_LAYOUT),
        gl.allocate_shared_memory(gl.int64, [TILES.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [TILES.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int32, [TILES.stages, THREADS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    for stage in gl.static_range(TILES.stages):
        mbarrier.init(ring.full.index(stage), count=1)
        mbarrier.init(ring.empty.index(stage), count=TEAMS)
    hopper.fence_async_shared()
    return ring


@gluon.jit
def wait_until_empty(ring: Ring, turn: gl.tensor, TILES: Tiles) -> gl.tensor:
    """Returns the turn's stage."""
    stage = turn % TILES.stages
    mbarrier.wait(ring.empty.index(stage), (turn // TILES.stages & 1) ^ 1)
    return stage


@gluon.jit
def wait_until_full(ring: Ring, turn: gl.tensor, TILES: Tiles) -> gl.tensor:
    """Returns the turn's stage."""
    stage = turn % TILES.stages
    mbarrier.wait(ring.full.index(stage), turn // TILES.stages & 1)
    return stage


@gluon.jit
def hand_back(ring: Ring, turn: gl.tensor, TILES: Tiles) -> None:
    mbarrier.arrive(ring.empty.index(turn % TILES.stages))


@gluon.jit
def announce_tile(ring: Ring, turn: gl.tensor, tile: gl.tensor, TILES: Tiles) -> None:
    """Each thread writes a word of its own. The first thread's counts, since that thread then arrives at `full`."""
    words = ring.tile.index(wait_until_empty(ring, turn, TILES))
    words.store(gl.full(words.shape, tile, gl.int32, _vector(warps=words.shape[0] // 32)))
    sync_threads()


@gluon.jit
def receive_tile(ring: Ring, turn: gl.tensor, TILES: Tiles) -> gl.tensor:
    return ring.tile.index(wait_until_full(ring, turn, TILES)).slice(0, 1).load(_vector(TILES.warps)).item()
