"""Which CTA computes which tile, and how tiles that add to the same output keep their order.

If all CTAs get an SM at once, the schedule is static: they take the tiles round-robin, and on Hopper, at a large K,
they also stay in the same wave. Otherwise it is dynamic: each fetches its next tile from a counter, so that a CTA which
waits for an SM holds up no tile.

Tiles that wait for each other are always scheduled dynamically. Every earlier tile is then in the hands of a running
CTA, so waiting for it cannot deadlock.

The counters lie in the launch's extent, the small tensor that says how much of the product to compute. They start at
0, and each launch leaves them so.
"""

import triton
import triton.language as tl

EXTENT_WORDS = 8  # two that describe the work, five counters, and padding to a multiple of 16 bytes
_ARRIVED, _SCHEDULE, _FETCHED, _LOADED, _FINISHED = map(tl.constexpr, range(2, 7))
_STATIC, _DYNAMIC = tl.constexpr(1), tl.constexpr(2)
_POLLS = tl.constexpr(16)  # each takes about half a microsecond
# CTAs stay in the same wave from this many steps along K. With fewer, a wave's operands stay in L2 anyway. For a
# gradient it takes more to be worth it, since all CTAs then write their tiles at the same moment.
_SYNCED_STEPS, _SYNCED_GRADIENT_STEPS = tl.constexpr(32), tl.constexpr(256)


@triton.jit
def _clear_schedule(extent: tl.tensor) -> None:
    tl.store(extent + _ARRIVED, 0)
    tl.store(extent + _SCHEDULE, 0)
    tl.store(extent + _FETCHED, 0)
    tl.store(extent + _LOADED, 0)


@triton.jit
def clear_counters(extent: tl.tensor) -> None:
    _clear_schedule(extent)
    tl.store(extent + _FINISHED, 0)


@triton.jit
def choose_schedule(work: tl.tuple, FORM: tl.tuple) -> tl.tensor:
    """_STATIC or _DYNAMIC, the same in every CTA; or 0 if there is a CTA for each tile."""
    ctas = tl.num_programs(0)
    schedule = tl.where((work.tiles > ctas) | work.ordered, _DYNAMIC, 0)
    uneven = work.listed & FORM.gradient  # each strip has a K of its own
    if (work.tiles > ctas) & (work.ordered == 0) & (uneven == 0):
        arrived, polls = tl.atomic_add(work.extent + _ARRIVED, 1, sem="relaxed") + 1, 0
        while (arrived < ctas) & (polls < _POLLS):
            arrived, polls = tl.atomic_add(work.extent + _ARRIVED, 0, sem="relaxed"), polls + 1
        proposal = tl.where(arrived == ctas, _STATIC, _DYNAMIC)
        earlier = tl.atomic_cas(work.extent + _SCHEDULE, 0, proposal, sem="relaxed")
        schedule = tl.where(earlier == 0, proposal, earlier)
    return schedule


@triton.jit
def sync_wave(work: tl.tuple, schedule: tl.tensor, static_tile: tl.tensor, FORM: tl.tuple) -> None:
    """Call it after loading a tile. Waits until all CTAs have loaded theirs, unless `static_tile` is past the end.

    The tiles of a wave share their operands through L2, which holds only some of a large K. CTAs that drifted apart
    would each read them from memory. In a static schedule all CTAs are running, so this cannot deadlock.
    """
    LEAST: tl.constexpr = _SYNCED_GRADIENT_STEPS if FORM.gradient else _SYNCED_STEPS
    if (schedule == _STATIC) & (work.k_steps + work.teacher_steps >= LEAST):
        earlier_waves = tl.where(static_tile < work.tiles, static_tile - tl.program_id(0), 0)
        loaded = tl.atomic_add(work.extent + _LOADED, 1, sem="relaxed") + 1
        while loaded < earlier_waves:
            loaded = tl.atomic_add(work.extent + _LOADED, 0, sem="relaxed")


@triton.jit
def next_tile(work: tl.tuple, schedule: tl.tensor, static_tile: tl.tensor) -> tl.tensor:
    """This CTA's next tile, or a number past the last tile. `static_tile` is what a static schedule gives it."""
    tile = static_tile
    if (schedule == _DYNAMIC) | ((schedule == _STATIC) & (tile >= work.tiles)):
        # In either schedule each CTA's last fetch is past the end, and the last of those clears the counters.
        fetched = tl.atomic_add(work.extent + _FETCHED, 1, sem="relaxed")
        tile = tl.where(schedule == _DYNAMIC, fetched, work.tiles + fetched)
        if tile == work.tiles + tl.num_programs(0) - 1:
            _clear_schedule(work.extent)
    return tile


@triton.jit
def wait_for(work: tl.tuple, tiles: tl.tensor, WRITERS: tl.constexpr) -> None:
    """Until the first `tiles` tiles are in memory. WRITERS groups of warps each finish their share of a tile."""
    finished = 0
    while finished < tiles * WRITERS:
        finished = tl.atomic_add(work.extent + _FINISHED, 0, sem="acquire")


@triton.jit
def finish(work: tl.tuple, WRITERS: tl.constexpr) -> None:
    """Call it after a barrier, so that it covers the writes of all threads."""
    if tl.atomic_add(work.extent + _FINISHED, 1, sem="release") == work.tiles * WRITERS - 1:
        tl.store(work.extent + _FINISHED, 0)
