"""Makes a causal LM compute its own loss without logits, and undoes that.

No forward is copied. For the length of a call with labels, the head returns a stand-in and the model's
`loss_function` is one that scores it, so whatever the model adds to that loss, such as its router's, stays.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn

from logitless._hosts.linear_head import DATA_PARALLEL, warn_unfused
from logitless._hosts.replaced import origin, replaced
from logitless.ops import checks
from logitless.ops.grad_sink import WeightAndGradSink
from logitless.ops.logprobs import logprobs_with_sink

from ._losses import FusedLoss, check_seams, fuse_label_smoother, why_own_loss
from ._model import causal_lm

_OPTIONS = ("skip_mass", "vocab_size", "logit_dtype", "backend")
_STATE = "_logitless_patch"


@dataclass
class _Patch:
    """Kept on the model, so that a deep copy of the model gets its own."""

    options: dict[str, Any] | None  # None after an `unpatch` that found our forward wrapped by someone else's
    previous_forward: Callable[..., Any] | None  # the instance's own forward, if it had one


def patch(model: nn.Module, **options: Any) -> None:
    """Makes `model(**batch, labels=labels).loss` need no logits. A call without labels is left as it is.

    The output's `logits` are then computed only if some code reads them. Patching again replaces the options.

    Args:
        model: A causal LM, bare or inside PEFT, DDP, FSDP or DeepSpeed. It may also be wrapped afterwards.
        options: `skip_mass`, `vocab_size`, `logit_dtype` and `backend`, as in `linear_logprobs`.
    """
    lm = causal_lm(model)
    check_seams()
    _check_options(lm, options)
    fuse_label_smoother()
    has_plain_forward = getattr(lm.forward, "__func__", None) is type(lm).forward
    if _STATE in vars(lm) and not has_plain_forward:
        getattr(lm, _STATE).options = options
        return

    def forward(lm: Any, *args: Any, **kwargs: Any) -> Any:
        return _forward(lm, args, kwargs)

    # The Trainer picks a batch's columns by this signature. With `__wrapped__`, Accelerate would unwrap us.
    vars(forward).update(__signature__=inspect.signature(type(lm).forward))
    setattr(lm, _STATE, _Patch(options, None if has_plain_forward else lm.forward))
    lm.forward = MethodType(forward, lm)
    lm._replicate_for_data_parallel = MethodType(_replicate_for_data_parallel, lm)


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. A model that is not patched stays as it is."""
    _remove(causal_lm(model))


def _remove(lm: Any) -> None:
    attributes = vars(lm)
    if _STATE not in attributes:
        return
    if origin(attributes.get("forward")) != f"{__name__}.forward":
        attributes[_STATE] = _Patch(None, attributes[_STATE].previous_forward)
        return
    previous_forward = attributes.pop(_STATE).previous_forward
    del attributes["forward"], attributes["_replicate_for_data_parallel"]
    if previous_forward is not None:
        lm.forward = previous_forward


def _forward(lm: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    state = getattr(lm, _STATE)
    stock = state.previous_forward or MethodType(type(lm).forward, lm)
    given = inspect.signature(stock).bind_partial(*args).arguments | kwargs if args else kwargs
    # A Trainer that smooths labels keeps them from the model, but still passes the number of them.
    wants_loss = given.get("labels") is not None or given.get("num_items_in_batch") is not None
    if state.options is None or not wants_loss:
        return stock(*args, **kwargs)
    if reason := why_own_loss(lm):
        warn_unfused(type(lm).__name__, reason)
        return stock(*args, **kwargs)
    loss = FusedLoss(lm, given, state.options)
    with loss.head_call, replaced(lm, "_loss_function", loss):
        return stock(*args, **kwargs)


def _replicate_for_data_parallel(lm: Any) -> nn.Module:
    """A replica copies the model's attributes, and our `forward` would have it run the original's weights."""
    warn_unfused(type(lm).__name__, DATA_PARALLEL)
    replica = type(lm)._replicate_for_data_parallel(lm)
    _remove(replica)
    return replica


def _check_options(lm: Any, options: dict[str, Any]) -> None:
    for name in options.keys() - set(_OPTIONS):
        raise TypeError(
            f"{name}={options[name]!r} was passed, but patch keeps the model's own loss and takes only "
            f"{', '.join(_OPTIONS)}. Use causal_lm_logprobs for the other options"
        )
    checks.check_choice("backend", options.get("backend", "auto"), checks.BACKENDS)
    # The op checks the rest, on no tokens.
    weight = torch.zeros(1, device="cpu").expand(lm.config.get_text_config().vocab_size, 1)
    logprobs_with_sink(weight[:0], WeightAndGradSink(weight), weight[:0, 0].long(), **options | {"backend": "unfused"})
