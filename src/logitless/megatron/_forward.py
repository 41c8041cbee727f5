"""A model's forward that ends in log-probs, in the user's loss, or in a `Teacher`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from logitless.ops.logprobs import OPTION_DEFAULTS

from ._model import find_language_model, has_value_head, holds_head
from ._seam import DeferredLogits, defer_logits


def forward_logprobs(model: nn.Module, *args: Any, labels: Tensor | None, **kwargs: Any) -> Any:
    """Call `model(*args, **kwargs)` and score `labels`: `LogProbs` in [b, s], without logits.

    Keywords that name an option of `linear_logprobs` go to it, with tensors as [b, s] or [b, s, K]; the rest
    go to the model. A pipeline stage without the output layer returns its usual output. No `patch` is needed.
    """
    output, options = _forward(model, args, labels, kwargs)
    return output.logprobs(labels, **options) if isinstance(output, DeferredLogits) else output


def forward_token_loss(
    model: nn.Module,
    *args: Any,
    labels: Tensor | None,
    loss_fn: Callable[..., Tensor],
    per_token: Sequence[Tensor] = (),
    **kwargs: Any,
) -> Any:
    """Like `forward_logprobs`, through `linear_token_loss`: the last stage returns `(loss, LogProbs)`.

    `loss_fn` gets a chunk of `LogProbs` and the same chunk of each [b, s, ...] tensor in `per_token`.
    """
    if isinstance(per_token, Tensor):
        raise TypeError("per_token is one tensor; pass a tuple of them, such as per_token=(advantages,)")
    output, options = _forward(model, args, labels, kwargs)
    if isinstance(output, DeferredLogits):
        return output.token_loss(labels, loss_fn, *per_token, **options)
    return output


@torch.no_grad()
def forward_teacher(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call `model(*args, **kwargs)` without gradients or logits: its `Teacher`, for a student's `teacher=`.

    `hidden` is [b, s, H], laid out like the student's labels, and `weight` is this rank's rows of the model's own
    weight: using the teacher after that has changed is an error.
    A pipeline stage without the output layer returns its usual output.
    """
    lm, _ = find_language_model(model)
    if not holds_head(lm):
        return model(*args, **kwargs)
    return _deferred_logits(model, lm, args, kwargs).as_teacher()


def _forward(model: nn.Module, args: tuple, labels: Tensor | None, kwargs: dict[str, Any]) -> tuple[Any, dict]:
    """The model's output, deferred on the last stage, and those of `kwargs` that are the op's."""
    options = {name: kwargs.pop(name) for name in OPTION_DEFAULTS if name in kwargs}
    lm, _ = find_language_model(model)
    if lm is not None and lm.config.mtp_num_layers:
        kwargs["labels"] = labels
    if not holds_head(lm):
        return model(*args, **kwargs), options
    if not isinstance(labels, Tensor | None):
        raise TypeError(f"labels is a {type(labels).__name__}; pass a [batch, sequence] tensor, or None")
    return _deferred_logits(model, lm, args, kwargs), options


def _deferred_logits(model: nn.Module, lm: Any, args: tuple, kwargs: dict[str, Any]) -> DeferredLogits:
    if has_value_head(lm):
        raise ValueError("model has a value head, which gives no log-probs; call the model itself")
    with defer_logits(model):
        output = model(*args, **kwargs)
    logits = output[0] if isinstance(output, tuple | list) else output
    if not isinstance(logits, DeferredLogits):
        raise TypeError(
            f"model returned a {type(logits).__name__} that does not hold its [batch, sequence, vocabulary] "
            "logits; pass a model that returns them, alone or first in a tuple"
        )
    return logits
