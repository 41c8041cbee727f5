"""A causal LM's two stock losses, computed from a stand-in: the model's own, and the Trainer's smoothed one."""

import functools
import inspect
import logging
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import trainer_pt_utils
from transformers.loss import loss_utils

from logitless import LogProbs
from logitless._hosts.linear_head import HeadCall
from logitless._hosts.logits import DeferredLogits
from logitless._hosts.replaced import origin
from logitless._hosts.seams import Host

_TRANSFORMERS = Host("Transformers", "transformers", "Use a version that docs/precision.md names, or leave out patch")
# Under Transformers' own logger, which has a handler.
_logger = logging.getLogger("transformers.logitless")
_logger.setLevel(logging.INFO)


def check_seams() -> None:
    _TRANSFORMERS.require(transformers.PreTrainedModel, "loss_function")
    _TRANSFORMERS.require(loss_utils, "ForCausalLMLoss", "logits", "labels", "num_items_in_batch", "shift_labels")
    _TRANSFORMERS.require(loss_utils, "fixed_cross_entropy")
    _TRANSFORMERS.require(trainer_pt_utils, "LabelSmoother")
    for stock, ours in (
        (loss_utils.ForCausalLMLoss, FusedLoss.__call__),
        (trainer_pt_utils.LabelSmoother.__call__, _smoothed_loss),
    ):
        if unknown := inspect.signature(stock).parameters.keys() - inspect.signature(ours).parameters.keys():
            raise _TRANSFORMERS.unsupported(f"it would ignore {stock.__qualname__}'s {', '.join(sorted(unknown))}")


def why_own_loss(lm: Any) -> str | None:
    """Why the model's loss function has to run, or None when it is Transformers' cross entropy."""
    for function, name in (
        (lm.loss_function, "ForCausalLMLoss"),
        (loss_utils.fixed_cross_entropy, "fixed_cross_entropy"),
    ):
        if origin(function) != f"{loss_utils.__name__}.{name}" or isinstance(function, functools.partial):
            return f"its loss is computed by {origin(function)}"
    return None


class FusedLoss:
    """Stands for `ForCausalLMLoss` during one forward of `lm`, whose arguments are `given`."""

    def __init__(self, lm: Any, given: dict[str, Any], options: dict[str, Any]) -> None:
        self.stock = lm.loss_function
        # What the model is expected to pass on to its loss. Under FSDP the head is scored before it does.
        self.labels, self.shift_labels = given.get("labels"), given.get("shift_labels")
        self.ignore_index = given.get("ignore_index", -100)
        score = functools.partial(
            _score, _targets(self.labels, self.shift_labels, self.ignore_index), self.ignore_index
        )
        self.head_call = HeadCall(lm, score, options)

    @torch.compiler.disable
    def __call__(
        self,
        logits: Tensor,
        labels: Tensor | None,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        targets, out = _targets(labels, shift_labels, ignore_index), None
        if logits.shape[-1] == vocab_size:
            expected = labels is self.labels and shift_labels is self.shift_labels and ignore_index == self.ignore_index
            out = self.head_call.result(logits, None if expected else functools.partial(_score, targets, ignore_index))
        if out is None or targets is None:  # the shapes do not fit, which the stock loss reports in its own words
            return self.stock(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
        if self.head_call.fused:
            announce("the model's loss")
        return _mean(-out.log_probs, targets != ignore_index, num_items_in_batch)


def fuse_label_smoother() -> None:
    """The Trainer's `LabelSmoother` now scores a stand-in. With real logits it runs as before."""
    stock = trainer_pt_utils.LabelSmoother.__call__
    if origin(stock) == f"{__name__}.smooth":
        return

    @functools.wraps(stock)
    def smooth(self: Any, model_output: Any, *args: Any, **kwargs: Any) -> Tensor:
        logits = _logits_of(model_output)
        fused = isinstance(logits, DeferredLogits) and not logits.computed and is_transformers_own
        return (_smoothed_loss if fused else stock)(self, model_output, *args, **kwargs)

    is_transformers_own = origin(stock) == f"{trainer_pt_utils.__name__}.__call__"
    trainer_pt_utils.LabelSmoother.__call__ = smooth


def _smoothed_loss(
    self: Any, model_output: Any, labels: Tensor, shift_labels: bool = False, num_items_in_batch: Any = None
) -> Tensor:
    """`LabelSmoother.__call__`, with its parameters' names."""
    logits = _logits_of(model_output)
    targets = (_shifted(labels, self.ignore_index) if shift_labels else labels).to(logits.device)
    out = logits.logprobs(targets, ignore_index=self.ignore_index, entropy=False, logsumexp=True, mean_logit=True)
    uniform_loss = out.logsumexp - out.mean_logit  # the mean of -log p over the vocabulary
    announce("the label-smoothed loss")
    losses = (1 - self.epsilon) * -out.log_probs + self.epsilon * uniform_loss
    return _mean(losses, targets != self.ignore_index, num_items_in_batch)


@functools.cache
def announce(what: str) -> None:
    _logger.info("logitless computes %s without logits", what)


def _logits_of(model_output: Any) -> Any:
    return model_output["logits"] if isinstance(model_output, dict) else model_output[0]


def _targets(labels: Tensor | None, shift_labels: Tensor | None, ignore_index: int) -> Tensor | None:
    return shift_labels if shift_labels is not None or labels is None else _shifted(labels, ignore_index)


def _shifted(labels: Tensor, ignore_index: int) -> Tensor:
    return nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)


def _score(targets: Tensor | None, ignore_index: int, logits: DeferredLogits) -> LogProbs | None:
    """None unless there is one target for each row of logits."""
    if targets is None or targets.numel() != logits.shape[:-1].numel():
        return None
    labels = targets.to(logits.device).reshape(logits.shape[:-1])
    return logits.logprobs(labels, ignore_index=ignore_index, entropy=False)


def _mean(losses: Tensor, scored: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
    """Over this batch's scored tokens, or over the Trainer's count of them in all the batches of a step."""
    count = scored.sum() if num_items_in_batch is None else num_items_in_batch
    return losses.sum() / (count.to(losses.device) if isinstance(count, Tensor) else count)
