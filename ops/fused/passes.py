"""Runs a pass on its device, with the kernels that its plan has compiled."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...kernels.launcher import Launcher, compile_together
from ...kernels.statistics import Upstream
from ..plan import Plan
from ..types import map_tensors

Result = TypeVar("Result")

_rehearsed: set[Hashable] = set()


def variant_of(upstream: Upstream, dw_buffer: Tensor | None = None) -> Hashable:
    """What backward's launches depend on besides the plan. A trainer's buffer cannot be copied to align it."""
    return *[x is None for x in upstream], None if dw_buffer is None else dw_buffer.data_ptr() % 16


def run_pass(function: Callable[..., Result], plan: Plan, variant: Hashable, *args: Any) -> Result:
    """`function(launch, plan, *args)`. `variant` must tell apart all `args` for which its launches differ."""
    key, device = (function, variant), plan.problem.device
    if device.type != "cuda":
        return call_pass(function, plan, key, Launcher(plan.card, []), args)
    previous = torch.cuda.current_device()
    torch.cuda.set_device(device.index)  # also gives a new thread the CUDA context that TMA's descriptors need
    try:
        if key not in plan.launches:
            _compile(function, plan, key, args)
        return call_pass(function, plan, key, Launcher(plan.card, plan.launches.get(key) or [], device.index), args)
    finally:
        if previous != device.index:
            torch.cuda.set_device(previous)


def call_pass(function: Callable[..., Result], plan: Plan, key: Hashable, launch: Launcher, args: tuple) -> Result:
    """Only a pass that has run to its end leaves a record."""
    result = function(launch, plan, *args)
    plan.launches[key] = launch.record
    return result


def rehearse(function: Callable[..., object], plan: Plan, args: tuple, launch: Launcher) -> None:
    """Goes through a pass without memory, to learn its launches."""
    function(launch, plan, *map_tensors(_on_meta, args))


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _compile(function: Callable[..., object], plan: Plan, key: Hashable, args: tuple) -> None:
    """Plans that differ only in their number of slots use the same kernels, unless they decide differently."""
    kind = key, plan.problem._replace(slots=0), plan.schedule, plan.keep, len(plan.slabs) > 1, plan.sums_dh
    if kind not in _rehearsed:
        _rehearsed.add(kind)
        compile_together(plan.card, plan.problem.device.index, lambda launch: rehearse(function, plan, args, launch))
