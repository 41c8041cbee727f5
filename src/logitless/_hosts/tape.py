"""The record of what was done to a stand-in, from which the real logits are computed if they have to be."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .graph import Hook
from .head import HeadInputs
from .virtual import Virtual


def _autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def casting_to(dtype: torch.dtype | None, device_type: str) -> AbstractContextManager[Any]:
    """A block with autocast to `dtype`, or for None without autocast."""
    if dtype == _autocast_dtype(device_type):
        return nullcontext()
    return torch.autocast(device_type, dtype, enabled=dtype is not None)


class Mode(NamedTuple):
    """The settings of torch under which an operation was called."""

    grad: bool
    inference: bool
    device_type: str
    autocast: torch.dtype | None

    @staticmethod
    def now(device: torch.device) -> "Mode":
        kind = device.type
        return Mode(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), kind, _autocast_dtype(kind))

    @contextmanager
    def restored(self) -> Iterator[None]:
        casting = casting_to(self.autocast, self.device_type)
        with torch.inference_mode(self.inference), torch.set_grad_enabled(self.grad), casting:
            yield


@dataclass(eq=False)
class Step:
    """One operation, as the caller gave it. `run` takes the real results of `parents`, or else the head's inputs."""

    run: Callable[..., Any]
    parents: tuple["Step", ...]
    mode: Mode
    head: HeadInputs | None = None
    in_place: bool = False
    hooks: dict[int, Hook] = field(default_factory=OrderedDict)  # the wrappers' hooks on the result's gradient
    scored: bool = False  # whether the op has computed something from the result, whose gradient then bypasses it

    def lineage(self) -> list["Step"]:
        """This step and all that it stems from, in the order in which a gradient passes them."""
        steps = [self]
        for step in steps:
            steps += [parent for parent in step.parents if parent not in steps]
        return steps


def recorded(function: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Callable[..., Any]:
    """An operation as a function of the real tensor for each `Virtual`, with its other operands as they are now."""
    gap = object()

    def snapshot(x: Any) -> Any:
        if isinstance(x, Virtual):
            return gap
        if isinstance(x, Tensor):
            return x.new_empty(0) if name in ("to", "type_as") else x.clone()
        if isinstance(x, slice):
            return slice(*map(snapshot, (x.start, x.stop, x.step)))
        return type(x)(map(snapshot, x)) if type(x) in (tuple, list) else x

    args, kwargs = snapshot(args), {key: snapshot(x) for key, x in kwargs.items()}

    def run(*reals: Tensor) -> Any:
        remaining = iter(reals)
        real_args = [next(remaining) if x is gap else x for x in args]
        return function(*real_args, **{key: next(remaining) if x is gap else x for key, x in kwargs.items()})

    return run


def play(
    tape: Sequence[Step], wanted: Collection[Step], after_head: Callable[[Tensor], Tensor] = lambda x: x
) -> tuple[dict[Step, Tensor], list[Tensor]]:
    """The real results of the `wanted` steps, and the aliases of the heads' inputs that they were computed from."""
    last_use: dict[Step, Step] = {}
    needed = []
    for step in reversed(tape):
        if step in wanted or step in last_use or step.in_place or step.head:
            needed.append(step)
            for parent in step.parents:
                last_use.setdefault(parent, step)

    results: dict[Step, Tensor] = {}
    aliases: list[Tensor] = []
    for step in reversed(needed):
        with step.mode.restored():
            if step.head:
                inputs = step.head.aliased()
                aliases += inputs.tensors.values()
                results[step] = after_head(step.run(inputs))
            else:
                results[step] = step.run(*(results[parent] for parent in step.parents))
        for hook in step.hooks.values():
            results[step].register_hook(hook)
        for parent in step.parents:  # frees each intermediate result as soon as the caller's own code would
            if last_use[parent] is step and parent not in wanted:
                results.pop(parent, None)
    return results, aliases
