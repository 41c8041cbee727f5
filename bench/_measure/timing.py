"""Time and peak memory of a call, on a GPU or a CPU."""

from __future__ import annotations

import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from .place import Place

T = TypeVar("T")
MIB = 2**20


def burst(call: Callable[[], object], seconds: float, place: Place) -> float:
    """Calls again and again for `seconds`, after a quarter as long unmeasured. Returns the median milliseconds.

    A card at its power limit is fast for the first 0.1 s of a load, and then slow for about 0.2 s in every second.
    A mean would depend on whether such a dip fell into the burst.
    """
    spent = each = _median_call(call, 1, place)
    calls = 1
    while (left := round((seconds / 4 - spent) / each)) > 0:
        calls = min(left, 8 * calls)  # the first estimates are poor
        each = _median_call(call, calls, place)
        spent += calls * each
    return 1e3 * _median_call(call, max(1, round(seconds / each)), place)


def one_call(call: Callable[[], object], place: Place) -> float:
    """Milliseconds for one call. On a GPU too, this includes the time that the host takes."""
    return 1e3 * _median_call(call, 1, place)


def _median_call(call: Callable[[], object], calls: int, place: Place) -> float:
    """The median seconds from the end of one call to the end of the next, on the slowest rank."""
    if place.on_gpu:
        torch.cuda.current_stream().synchronize()  # or earlier work would hide the host's time
        events = _marks(call, calls, _recorded_event)
        events[-1].synchronize()
        times = [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)]
    else:
        times = [end - start for start, end in itertools.pairwise(_marks(call, calls, time.perf_counter))]
    return max(place.gather(statistics.median(times)))


def _marks(call: Callable[[], object], calls: int, mark: Callable[[], T]) -> list[T]:
    """One before the first call, and one after each."""
    marks = [mark()]
    for _ in range(calls):
        call()
        marks.append(mark())
    return marks


def _recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def peak_bytes(call: Callable[[], T], place: Place) -> tuple[T, int]:
    """The call's result, and the most tensor memory that it held at once, that result included."""
    if place.on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = call()
        return result, torch.cuda.max_memory_allocated() - before
    # The CPU allocator keeps no statistics, but it reports each allocation and release to the profiler.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs an error about the missing GPU
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return result, max(itertools.accumulate(event.nbytes() for event in events), default=0)
