"""Time and peak memory of a call, on a GPU or a CPU."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from .place import Place

T = TypeVar("T")
MIB = 2**20


def burst(call: Callable[[], object], seconds: float, place: Place) -> float:
    """Milliseconds a call: run for `seconds` unmeasured, then for `seconds` under the clock.

    A card at its power limit lowers its clocks within the first part, so the second sees steady ones.
    """
    spent = each = _clock(call, 1, place)
    calls = 1
    while (left := round((seconds - spent) / each)) > 0:
        calls = min(left, 8 * calls)  # the first estimates are poor
        took = _clock(call, calls, place)
        spent, each = spent + took, took / calls
    calls = max(1, round(seconds / each))
    return 1e3 * _clock(call, calls, place) / calls


def one_call(call: Callable[[], object], place: Place) -> float:
    """Milliseconds for one call. On a GPU too, this includes the time that the host takes."""
    return 1e3 * _clock(call, 1, place)


def _clock(call: Callable[[], object], calls: int, place: Place) -> float:
    """Seconds for `calls` calls in a row, on the slowest rank."""
    if place.on_gpu:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.current_stream().synchronize()  # or earlier work would hide the host's time
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        took = start.elapsed_time(end) / 1e3
    else:
        began = time.perf_counter()
        for _ in range(calls):
            call()
        took = time.perf_counter() - began
    return max(place.gather(took))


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
