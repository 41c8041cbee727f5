"""The public result, and the per-token arithmetic that builds it from the merged scores."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, cast

import torch
from torch import Tensor

from ..kernels.constants import ABSENT
from .core.types import Differentiable, Inputs, Options, Scores, Statistics


@dataclass(frozen=True)
class LogProbs:
    """Per-token results, shaped like the labels. A field is None when its option is off, and 0 where unscored.

    Attributes:
        log_probs: The label's log-probability; renormalized over `support_ids` if given. Differentiable.
        entropy: The entropy over the whole vocabulary. Differentiable.
        sum_p_squared: The sum of squared probabilities.
        scores: [..., K] log-probabilities at `score_ids`. Differentiable.
        top_ids: [..., K] int64, the `top_k` most probable ids in falling order.
        top_log_probs: [..., K] their log-probabilities.
    """

    log_probs: Tensor
    entropy: Tensor | None = None
    sum_p_squared: Tensor | None = None
    scores: Tensor | None = None
    top_ids: Tensor | None = None
    top_log_probs: Tensor | None = None

    @property
    def device(self) -> torch.device:
        """Megatron's schedules ask a step's output for it."""
        return self.log_probs.device


# Stored files name the class by this module, and torch.load(weights_only=True) compares that name with this one.
LogProbs.__module__ = "logitless._result"

# DDP and FSDP look through a module's output for the tensors on which to hang their gradient reduction.
torch.export.register_dataclass(LogProbs, serialized_type_name="logitless.LogProbs")


def map_fields(function: Callable[..., Tensor], *results: LogProbs) -> LogProbs:
    """Applies `function` to each field that is set, taken from all the results at once."""
    columns = [[getattr(result, field.name) for result in results] for field in fields(results[0])]
    values: list[Any] = [None if column[0] is None else function(*column) for column in columns]
    return LogProbs(*values)


def unflatten(result: LogProbs, shape: torch.Size) -> LogProbs:
    return result if len(shape) == 1 else map_fields(lambda x: x.reshape(shape + x.shape[1:]), result)


def assemble(values: Differentiable, scores: Scores, inputs: Inputs, options: Options, support_width: int) -> LogProbs:
    """The flat result. The first `support_width` picked ids are the label and its support; the rest are scored."""
    statistics = Statistics(*scores.statistics.unbind())
    log_probs, log_sum = cast(Tensor, values.log_probs), cast(Tensor, values.log_sum)

    def log_probs_of(logits: Tensor, log_sum: Tensor) -> Tensor:
        shifted = (logits - statistics.maximum[:, None]) * inputs.inv_temperature[:, None]
        return (shifted - log_sum[:, None]).clamp(max=0)

    id_scores = top_ids = top_log_probs = None
    if scores.top_logits is not None and scores.top_ids is not None:
        scored = (inputs.labels != options.ignore_index)[:, None]
        top_ids = torch.where(scored, scores.top_ids, 0).long()
        top_log_probs = torch.where(scored, log_probs_of(scores.top_logits, statistics.log_sum), 0)
    if inputs.ids is not None and values.picked is not None:
        ids, picked = inputs.ids, values.picked
        if ids.shape[1] > support_width:
            id_scores = log_probs_of(picked[:, support_width:], log_sum)
            # The label's own log-prob keeps its relative accuracy near 0.
            is_label = ids[:, support_width:] == inputs.labels[:, None]
            id_scores = torch.where(is_label, log_probs[:, None], id_scores)
            id_scores = torch.where(ids[:, support_width:] >= 0, id_scores, 0)
        if support_width:
            log_probs = _renormalize(picked[:, :support_width], ids[:, :support_width], inputs.inv_temperature)
    return LogProbs(
        log_probs=log_probs,
        entropy=values.entropy if options.entropy else None,
        sum_p_squared=statistics.sum_p_squared.clone() if options.sum_p_squared else None,
        scores=id_scores,
        top_ids=top_ids,
        top_log_probs=top_log_probs,
    )


def _renormalize(logits: Tensor, ids: Tensor, inv_temperature: Tensor) -> Tensor:
    """Column 0's log-probability among the columns that have an id."""
    label = logits[:, :1]
    rivals = (ids[:, 1:] >= 0) & (label != -torch.inf)
    gaps = torch.where(rivals, (logits[:, 1:] - label) * inv_temperature[:, None], ABSENT)
    top = gaps.detach().amax(1).clamp(min=0)
    others = _sum_in_fixed_order((gaps - top[:, None]).exp())
    # A label without rivals has no gap through which a ban (-inf) or an overflow (NaN) would show.
    visible = torch.where(label == -torch.inf, label.detach(), label * 0)[:, 0]
    return visible - top - torch.log1p(others + torch.expm1(-top))


def _sum_in_fixed_order(x: Tensor) -> Tensor:
    """Row sums. torch.sum chooses its order by the number of rows, which would break batch invariance."""
    while x.shape[1] > 1:
        if x.shape[1] % 2:
            x = torch.nn.functional.pad(x, (0, 1))
        x = x[:, 0::2] + x[:, 1::2]
    return x[:, 0]
