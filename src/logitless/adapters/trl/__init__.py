"""TRL's trainers, without logits: call `enable()` in the training script."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from logitless._hosts.options import checked_options
from logitless._hosts.seams import Host

from ._functions import DivergenceFunction, LogProbFunction

__all__ = ["enable"]

_TRL = Host("TRL", module="trl", advice="Use TRL 1.17.1 or 1.20, or run without enable()")


def enable(*, skip_mass: float = 0.0, backend: str = "auto", logit_dtype: torch.dtype | None = None) -> None:
    """From now on, TRL's trainers in this process compute their log-probs and divergences with logitless.

    The options are those of `linear_logprobs` that TRL does not decide. A second call replaces those of the first.
    Trainers that exist already are reached too.
    """
    options = checked_options(skip_mass=skip_mass, backend=backend, logit_dtype=logit_dtype)

    from trl.trainer import utils

    _TRL.require(utils, "add_fused_lm_head")  # a TRL without it may lack the next module
    from trl.trainer import distillation_trainer

    log_probs = _stock(utils, "_ChunkedLogProbFunction", LogProbFunction.apply)
    divergence = _stock(distillation_trainer, "ChunkedDivergenceFunction", DivergenceFunction.apply)
    # TRL looks both names up on every call.
    utils._ChunkedLogProbFunction = LogProbFunction(log_probs, options)
    distillation_trainer.ChunkedDivergenceFunction = DivergenceFunction(divergence, options)


def _stock(module: ModuleType, name: str, replacement: Callable[..., Any]) -> Any:
    """TRL's own autograd Function of that name. TRL passes arguments by position, so their order must be ours."""
    _TRL.require(module, name)
    function = getattr(module, name)
    function = getattr(function, "stock", function)
    theirs, ours = (", ".join(list(inspect.signature(f).parameters)[1:]) for f in (function.forward, replacement))
    if theirs != ours:
        raise _TRL.unsupported(f"it needs {module.__name__}.{name} to take ({ours}), not ({theirs})")
    return function
