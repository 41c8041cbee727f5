"""Make a model's own loss fused, and undo that."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from logitless._hosts.options import PatchReport, checked_options

from ._call import FusedMethod
from ._model import find_language_model, has_value_head, holds_head
from ._options import PATCH_OPTIONS
from ._reasons import why_own_logits, why_own_loss, why_unfused

_ENTRIES = ("forward", "_postprocess")  # the schedule that overlaps 1F1B calls only the second


def patch(
    model: nn.Module | Sequence[nn.Module],
    *,
    vocab_size: int | None = None,
    logit_dtype: torch.dtype | None = None,
    backend: str = "auto",
    skip_mass: float = 0.0,
    tolerance: float = 0.0,
    memory_budget: int | None = None,
) -> list[PatchReport]:
    """Make `model(..., labels=labels)` compute its [b, s] loss without logits; one report for each chunk.

    The keywords are `linear_logprobs`'s, and become this model's defaults. Patching again replaces them.
    """
    options = checked_options(
        vocab_size=vocab_size,
        logit_dtype=logit_dtype,
        backend=backend,
        skip_mass=skip_mass,
        tolerance=tolerance,
        memory_budget=memory_budget,
    )
    found = _language_models(model)
    for lm, _ in found:
        if vocab_size is not None and lm is not None and vocab_size > lm.vocab_size:
            raise ValueError(f"vocab_size is {vocab_size}, but the model has {lm.vocab_size} ids; pass at most that")
    return [_patch_chunk(lm, unknown_wrapper, options) for lm, unknown_wrapper in found]


def unpatch(model: nn.Module | Sequence[nn.Module]) -> None:
    """Undo `patch`. A model that is not patched stays as it is."""
    for lm, _ in _language_models(model):
        attributes = {} if lm is None else vars(lm)
        attributes.pop(PATCH_OPTIONS, None)  # also disarms a method that someone else has wrapped since
        for name in _ENTRIES:
            if isinstance(method := attributes.get(name), FusedMethod):
                del attributes[name]
                if method.shadowed:
                    attributes[name] = method.__wrapped__


def _patch_chunk(lm: Any, unknown_wrapper: str | None, options: dict[str, Any]) -> PatchReport:
    if not holds_head(lm):
        return PatchReport("skipped", "this chunk has no output layer")
    if has_value_head(lm):
        return PatchReport("skipped", "the output layer is a value head")
    setattr(lm, PATCH_OPTIONS, options)
    for name in _ENTRIES:
        if isinstance(method := getattr(lm, name, None), FusedMethod):
            method.unknown_wrapper = unknown_wrapper
        elif method is not None:
            setattr(lm, name, FusedMethod(lm, name, unknown_wrapper=unknown_wrapper))
    reason = unknown_wrapper or why_unfused(lm) or why_own_logits(lm) or why_own_loss(lm)
    return PatchReport("unfused" if reason else "fused", reason)


def _language_models(model: nn.Module | Sequence[nn.Module]) -> list[tuple[Any, str | None]]:
    chunks: Any = model if isinstance(model, list | tuple | nn.ModuleList) else [model]
    return [find_language_model(chunk) for chunk in chunks]
