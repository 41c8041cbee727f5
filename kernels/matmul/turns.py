"""How the blocks of a launch share its tiles, and take turns where several tiles add to the same output.

A block draws its next tile from a counter. So a block that waits for a processor holds up no tile, and every tile
before the one that a block has is in the hands of a running block: waiting for it cannot deadlock.

The two counters lie in the launch's extent. They start at 0, and each launch leaves them so.
"""

import triton
import triton.language as tl

EXTENT_WORDS = 4  # the first two describe the work
_DRAWN, _FINISHED = tl.constexpr(2), tl.constexpr(3)


@triton.jit
def clear_counters(extent: tl.tensor) -> None:
    tl.store(extent + _DRAWN, 0)
    tl.store(extent + _FINISHED, 0)


@triton.jit
def draw(work: tl.tuple, FIRST: tl.constexpr) -> tl.tensor:
    """This block's next tile, or a number past the last tile."""
    tile = tl.program_id(0) if FIRST else work.tiles
    if work.ordered | (work.tiles > tl.num_programs(0)):  # or else there is a block for each tile
        tile = tl.atomic_add(work.extent + _DRAWN, 1, sem="relaxed")
        if tile == work.tiles + tl.num_programs(0) - 1:  # each block draws once in vain
            tl.store(work.extent + _DRAWN, 0)
    return tile


@triton.jit
def wait_for(work: tl.tuple, tiles: tl.tensor, PARTS: tl.constexpr) -> None:
    """Until the first `tiles` tiles are in memory. Each is finished in PARTS parts."""
    finished = 0
    while finished < tiles * PARTS:
        finished = tl.atomic_add(work.extent + _FINISHED, 0, sem="acquire")


@triton.jit
def finish(work: tl.tuple, PARTS: tl.constexpr) -> None:
    """Call it after a barrier, so that it covers the writes of all threads."""
    if tl.atomic_add(work.extent + _FINISHED, 1, sem="release") == work.tiles * PARTS - 1:
        tl.store(work.extent + _FINISHED, 0)
