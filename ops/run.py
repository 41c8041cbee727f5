"""Carries a plan out: `forward` and `backward`, and what a call holds between the two."""

import functools
import threading
import weakref
from types import ModuleType

import torch
from torch import Tensor

from ..kernels.statistics import Upstream
from . import reference
from .collectives import gather_hidden
from .merge import empty_outputs
from .plan import Plan, ReferencePlan, Schedule
from .torch_private import retains_graph
from .types import Gradients, Group, Inputs, Needs, Options, Outputs, Saved


class Held:
    """What a forward pass keeps for its backward. All calls that await backward share one allowance on their device.

    The newest call has it first, since backward reaches that one first. A backward that finds nothing here computes
    the same again, so its gradients have the same bits either way.
    """

    _waiting: "weakref.WeakKeyDictionary[Held, None]" = weakref.WeakKeyDictionary()  # in the order of their calls
    _lock = threading.Lock()

    def __init__(self, plan: Plan | ReferencePlan, device: torch.device) -> None:
        self.device, self.size, self.allowance = device, plan.kept_bytes, plan.allowance
        self.value: object = None
        self.make_room(device, self.size, self.allowance)
        with self._lock:
            self._waiting[self] = None

    @classmethod
    def make_room(cls, device: torch.device, size: int, allowance: int) -> None:
        """Drops what the oldest calls hold, until `size` more bytes fit in the largest of the allowances."""
        if not cls._waiting:
            return
        with cls._lock:
            others = [x for x in cls._waiting if x.size and x.device == device]
            excess = size + sum([x.size for x in others]) - max([allowance, *[x.allowance for x in others]])
            for other in others:
                if excess > 0:
                    excess, other.value, other.size = excess - other.size, None, 0

    def take(self) -> object:
        """Backward overwrites it, so it serves once."""
        value, self.value, self.size = self.value, None, 0
        # A CUDA graph of backward alone can be replayed many times for one forward, if autograd retains its own graph.
        is_replayed = self.device.type == "cuda" and retains_graph() and torch.cuda.is_current_stream_capturing()
        return None if is_replayed else value


# The kinds of call whose last backward had no use for the early dH, as under an entropy bonus.
_early_dh_was_unused: set[Options] = set()


def hold_for(plan: Plan | ReferencePlan, device: torch.device) -> Held | None:
    """None if forward is to keep nothing. The early dH costs a matmul, so it is left out while it goes unused."""
    if isinstance(plan, Plan) and plan.schedule is Schedule.EARLY_DH and plan.options in _early_dh_was_unused:
        return None
    return Held(plan, device) if plan.kept_bytes else None


@functools.cache
def fused_passes() -> ModuleType:
    from . import fused  # it imports Triton, which may be missing

    return fused


def forward(
    plan: Plan | ReferencePlan, inputs: Inputs, options: Options, group: Group, held: Held | None = None
) -> Outputs:
    if inputs.token_count == 0:  # on every rank alike, since labels are never sharded
        return empty_outputs(inputs, options)
    inputs, keep = gather_hidden(inputs, options, group), held is not None
    if isinstance(plan, ReferencePlan):
        outputs, kept = reference.forward(plan, inputs, options, group, keep)
    else:
        fused = fused_passes()
        outputs, kept = fused.run_pass(fused.forward, plan, keep, inputs, group, keep)
    if held is not None and held.size:  # unless another thread's call has taken the allowance
        held.value = kept
    return outputs


def backward(
    plan: Plan | ReferencePlan,
    inputs: Inputs,
    options: Options,
    group: Group,
    saved: Saved,
    upstream: Upstream,
    needs: Needs,
    held: Held | None = None,
    dw_buffer: Tensor | None = None,
) -> Gradients:
    """dW is added to `dw_buffer`, if that is given."""
    given, kept = inputs[: len(needs)], None if held is None else held.take()
    if inputs.token_count == 0:
        return Gradients(*[x.new_zeros(x.shape) if need else None for x, need in zip(given, needs, strict=True)])  # type: ignore[union-attr]
    if isinstance(plan, Plan):
        is_unused = plan.gradient_source(upstream) != plan.kept_for
        kept = None if is_unused else kept
        if plan.schedule is Schedule.EARLY_DH:
            (_early_dh_was_unused.add if is_unused else _early_dh_was_unused.discard)(plan.options)
    if kept is None:  # backward then needs memory of its own
        Held.make_room(inputs.hidden.device, plan.kept_bytes or plan.allowance, plan.allowance)
    inputs = gather_hidden(inputs, options, group)
    if isinstance(plan, ReferencePlan):
        sums = reference.backward(plan, inputs, options, group, saved, upstream, needs, kept, dw_buffer)  # type: ignore[arg-type]
    else:
        fused = fused_passes()
        variant = fused.variant_of(upstream, dw_buffer), kept is None
        sums = fused.run_pass(fused.backward, plan, variant, inputs, group, saved, upstream, kept, dw_buffer)
    del inputs, kept  # before the casts, which would otherwise raise the peak of memory
    sums = sums if dw_buffer is None else sums._replace(weight=None)
    return Gradients(
        *[
            x if x is None or like is None or x.dtype == like.dtype else x.to(like.dtype)
            for x, like in zip(sums, given, strict=True)
        ]
    )
