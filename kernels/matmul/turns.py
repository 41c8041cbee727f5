"""How the blocks of a launch share its tiles, and take turns where several tiles add to the same output.

If all blocks get a processor at once, they take the tiles in rotation; on Hopper, at a large K, they also keep pace.
Otherwise each draws its next tile from a counter, so that a block which waits for a processor holds up no tile.

Tiles that wait for each other are always drawn. Every earlier tile is then in the hands of a running block, so waiting
for it cannot deadlock.

The counters lie in the launch's extent, the small tensor that says how much of the product to compute. They start at
0, and each launch leaves them so.
"""

import triton
import triton.language as tl

EXTENT_WORDS = 7  # the first two describe the work
_ARRIVED, _WAY, _DRAWN, _LOADED, _FINISHED = map(tl.constexpr, range(2, EXTENT_WORDS))
_ROTATE, _DRAW = tl.constexpr(1), tl.constexpr(2)
_POLLS = tl.constexpr(16)  # each takes about half a microsecond
# Blocks keep pace from this many steps along K. With fewer, a wave's operands stay in L2 anyway. For a gradient it
# takes more to be worth it, since all blocks then write their tiles at the same moment.
_PACED_STEPS, _PACED_GRADIENT_STEPS = tl.constexpr(32), tl.constexpr(256)


@triton.jit
def _clear_dealing(extent: tl.tensor) -> None:
    tl.store(extent + _ARRIVED, 0)
    tl.store(extent + _WAY, 0)
    tl.store(extent + _DRAWN, 0)
    tl.store(extent + _LOADED, 0)


@triton.jit
def clear_counters(extent: tl.tensor) -> None:
    _clear_dealing(extent)
    tl.store(extent + _FINISHED, 0)


@triton.jit
def agree_on_way(work: tl.tuple, FORM: tl.tuple) -> tl.tensor:
    """_ROTATE or _DRAW, the same in every block; or 0 if there is a block for each tile."""
    blocks = tl.num_programs(0)
    way = tl.where((work.tiles > blocks) | work.ordered, _DRAW, 0)
    uneven = work.listed & FORM.gradient  # each strip has a K of its own
    if (work.tiles > blocks) & (work.ordered == 0) & (uneven == 0):
        arrived, polls = tl.atomic_add(work.extent + _ARRIVED, 1, sem="relaxed") + 1, 0
        while (arrived < blocks) & (polls < _POLLS):
            arrived, polls = tl.atomic_add(work.extent + _ARRIVED, 0, sem="relaxed"), polls + 1
        proposal = tl.where(arrived == blocks, _ROTATE, _DRAW)
        earlier = tl.atomic_cas(work.extent + _WAY, 0, proposal, sem="relaxed")
        way = tl.where(earlier == 0, proposal, earlier)
    return way


@triton.jit
def keep_pace(work: tl.tuple, way: tl.tensor, in_rotation: tl.tensor, FORM: tl.tuple) -> None:
    """Call it after loading a tile. Waits until all blocks have loaded theirs, unless `in_rotation` is no tile.

    The tiles of a wave share their operands through L2, which holds only some of a large K. Blocks that drifted apart
    would each read them from memory. In rotation all blocks are running, so this cannot deadlock.
    """
    LEAST: tl.constexpr = _PACED_GRADIENT_STEPS if FORM.gradient else _PACED_STEPS
    if (way == _ROTATE) & (work.k_steps + work.teacher_steps >= LEAST):
        earlier_waves = tl.where(in_rotation < work.tiles, in_rotation - tl.program_id(0), 0)
        loaded = tl.atomic_add(work.extent + _LOADED, 1, sem="relaxed") + 1
        while loaded < earlier_waves:
            loaded = tl.atomic_add(work.extent + _LOADED, 0, sem="relaxed")


@triton.jit
def take_tile(work: tl.tuple, way: tl.tensor, in_rotation: tl.tensor) -> tl.tensor:
    """This block's next tile, or a number past the last tile. `in_rotation` is its tile unless they are drawn."""
    tile = in_rotation
    if (way == _DRAW) | ((way == _ROTATE) & (tile >= work.tiles)):
        # Either way each block ends with one draw in vain, and the last of those clears the counters.
        drawn = tl.atomic_add(work.extent + _DRAWN, 1, sem="relaxed")
        tile = tl.where(way == _DRAW, drawn, work.tiles + drawn)
        if tile == work.tiles + tl.num_programs(0) - 1:
            _clear_dealing(work.extent)
    return tile


@triton.jit
def wait_for(work: tl.tuple, tiles: tl.tensor, PARTS: tl.constexpr) -> None:
    """Until the first `tiles` tiles are in memory. PARTS groups of warps each finish their share of a tile."""
    finished = 0
    while finished < tiles * PARTS:
        finished = tl.atomic_add(work.extent + _FINISHED, 0, sem="acquire")


@triton.jit
def finish(work: tl.tuple, PARTS: tl.constexpr) -> None:
    """Call it after a barrier, so that it covers the writes of all threads."""
    if tl.atomic_add(work.extent + _FINISHED, 1, sem="release") == work.tiles * PARTS - 1:
        tl.store(work.extent + _FINISHED, 0)
