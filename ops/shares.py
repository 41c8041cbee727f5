"""How much work the two speed options leave on a batch. The benchmarks and the tests report it."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.statistics import Upstream
from . import run
from .arguments import Call, parse, without_sink
from .logprobs import with_defaults
from .plan import Plan, plan_for
from .types import Outputs


def _scored(hidden: Tensor, weight: Tensor, labels: Tensor, options: dict[str, Any]) -> tuple[Call, Outputs]:
    with torch.enable_grad():
        call = parse(hidden.detach().requires_grad_(), without_sink(weight), labels, with_defaults(options))
    with torch.no_grad():
        return call, run.forward(
            plan_for(call.inputs, call.options, call.needs, "eager"), call.inputs, call.options, call.group
        )


def share_of_work(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> float:
    """The share of backward's work that `skip_mass` leaves, if every log-prob has gradient."""
    call, outputs = _scored(hidden, weight, labels, options)
    plan, rows = plan_for(call.inputs, call.options, call.needs, "eager"), call.options.real_rows
    if not isinstance(plan, Plan) or plan.bands is None:
        return 1.0
    fused, upstream = run.fused_passes(), Upstream(log_probs=torch.ones_like(outputs.log_probs))
    keep = fused.run_pass(fused.kept_bands, plan, None, call.inputs, outputs.saved(), upstream)
    band_rows = (rows - torch.arange(len(keep), device=keep.device) * plan.bands.band_rows).clamp(
        max=plan.bands.band_rows
    )
    return (keep.sum(1) * band_rows).sum().item() / max(1, _count_scored(call) * rows)


def share_redone(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> float:
    """The share of the scored tokens' tiles that are computed exactly under `tolerance`."""
    call, outputs = _scored(hidden, weight, labels, options)
    return (
        1.0
        if outputs.redone is None
        else outputs.redone.sum().item() / max(1, _count_scored(call) * len(outputs.redone))
    )


def _count_scored(call: Call) -> int:
    return int((call.inputs.labels != call.options.ignore_index).sum())
