"""The public result, and the per-token arithmetic that builds it from the forward pass's outputs."""

from collections.abc import Callable
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from ..kernels.constants import ABSENT
from ..kernels.statistics import TokenStats
from .arguments import Call
from .merge import sum_in_fixed_order
from .types import Outputs


@dataclass(frozen=True)
class LogProbs:
    """Per-token results, shaped like the labels. A field is None when its option is off, and 0 where unscored.

    Attributes:
        log_probs: The label's log-probability; renormalized over `support_ids` if given. Differentiable.
            None if `labels` is.
        entropy: The entropy over the whole vocabulary. Differentiable.
        sum_p_squared: The sum of squared probabilities.
        scores: [..., K] log-probabilities at `score_ids`. Differentiable.
        top_ids: [..., K] int64, the `top_k` most probable ids in falling order.
        top_log_probs: [..., K] their log-probabilities.
        logsumexp: log Σ exp z, with z the logits after temperature. Differentiable.
        mean_logit: The mean of z over the vocabulary. Differentiable.
        divergence: The divergence between the student and `teacher`, over the whole vocabulary. Differentiable.
        teacher_log_probs: The label's log-probability under `teacher`.
        aux_loss: The router's loss of a mixture-of-experts model, a scalar. Only `causal_lm_logprobs` sets it.
    """

    log_probs: Tensor
    entropy: Tensor | None = None
    sum_p_squared: Tensor | None = None
    scores: Tensor | None = None
    top_ids: Tensor | None = None
    top_log_probs: Tensor | None = None
    logsumexp: Tensor | None = None
    mean_logit: Tensor | None = None
    divergence: Tensor | None = None
    teacher_log_probs: Tensor | None = None
    aux_loss: Tensor | None = None

    @property
    def device(self) -> torch.device:
        """Megatron's schedules ask a step's output for it."""
        return next(x for x in vars(self).values() if x is not None).device


# Stored files name the class by this module, and torch.load(weights_only=True) compares that name with this one.
LogProbs.__module__ = "logitless._result"

# This makes it a pytree. DDP and FSDP search a module's output for tensors, and hook their gradient reduction to those.
torch.export.register_dataclass(LogProbs, serialized_type_name="logitless.LogProbs")


_FIELDS = tuple(field.name for field in fields(LogProbs))


def map_fields(function: Callable[..., Tensor], *results: LogProbs) -> LogProbs:
    """A tree_map over the fields that are on, in a fraction of its time."""
    columns = zip(*[[getattr(result, name) for name in _FIELDS] for result in results], strict=True)
    return LogProbs(*[None if values[0] is None else function(*values) for values in columns])  # type: ignore[arg-type]


def unflatten(result: LogProbs, shape: torch.Size) -> LogProbs:
    return result if len(shape) == 1 else map_fields(lambda x: x.reshape(shape + x.shape[1:]), result)


def assemble(outputs: Outputs, call: Call) -> LogProbs:
    """The result for the flat tokens."""
    inputs, options, support_width = call.inputs, call.options, call.support_width
    log_probs = outputs.log_probs
    if (
        call.has_labels
        and inputs.ids is None
        and not (options.logsumexp or options.top_k or options.sum_p_squared or options.beta is not None)
    ):
        return LogProbs(log_probs, outputs.entropy, mean_logit=outputs.mean_logit)
    stats = TokenStats(*outputs.stats.unbind())

    def log_probs_of(logits: Tensor, log_sum: Tensor) -> Tensor:
        shifted = (logits - stats.maximum[:, None]) * inputs.inv_temperature[:, None]
        return (shifted - log_sum[:, None]).clamp(max=0)

    scores = top_ids = top_log_probs = logsumexp = None
    if options.logsumexp and outputs.log_sum is not None:  # an unscored token's temperature may be NaN
        scored = inputs.labels != options.ignore_index
        logsumexp = torch.where(scored, stats.maximum * inputs.inv_temperature, 0) + outputs.log_sum
    if outputs.top_ids is not None and outputs.top_logits is not None:
        scored = (inputs.labels != options.ignore_index)[:, None]
        top_ids = torch.where(scored, outputs.top_ids, 0).long()
        top_log_probs = torch.where(scored, log_probs_of(outputs.top_logits, stats.log_sum), 0)
    if inputs.ids is not None and outputs.picked is not None and outputs.log_sum is not None:
        support_ids, score_ids = inputs.ids[:, :support_width], inputs.ids[:, support_width:]
        if score_ids.shape[1]:
            scores = log_probs_of(outputs.picked[:, support_width:], outputs.log_sum)
            # The label's own log-prob keeps its relative accuracy near 0.
            scores = torch.where(score_ids == inputs.labels[:, None], log_probs[:, None], scores)
            scores = torch.where(score_ids >= 0, scores, 0)
        if support_width:
            log_probs = _renormalize(outputs.picked[:, :support_width], support_ids, inputs.inv_temperature)
    return LogProbs(
        log_probs=log_probs if call.has_labels else None,  # type: ignore[arg-type]  # only where the caller asked for that
        entropy=outputs.entropy,
        sum_p_squared=stats.sum_p_squared.clone() if options.sum_p_squared else None,
        scores=scores,
        top_ids=top_ids,
        top_log_probs=top_log_probs,
        logsumexp=logsumexp,
        mean_logit=outputs.mean_logit,
        divergence=outputs.divergence,
        teacher_log_probs=None
        if outputs.teacher_stats is None or not call.has_labels
        else TokenStats(*outputs.teacher_stats.unbind()).log_probs.clone(),
    )


def _renormalize(logits: Tensor, ids: Tensor, inv_temperature: Tensor) -> Tensor:
    """Column 0's log-probability among the columns that have an id."""
    label = logits[:, :1]
    rivals = (ids[:, 1:] >= 0) & (label != -torch.inf)
    gaps = torch.where(rivals, (logits[:, 1:] - label) * inv_temperature[:, None], ABSENT)
    top = gaps.detach().amax(1).clamp(min=0)
    others = sum_in_fixed_order((gaps - top[:, None]).exp())
    # A label without rivals has no gap through which a ban (-inf) or an overflow (NaN) would show.
    visible = torch.where(label == -torch.inf, label.detach(), label * 0)[:, 0]
    return visible - top - torch.log1p(others + torch.expm1(-top))
