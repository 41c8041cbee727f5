"""TRL's trainers, without logits: call `enable()` in the training script."""

from types import ModuleType
from typing import Any

from logitless._hosts.seams import Host
from logitless.adapters._options import job_options

from ._functions import DivergenceFunction, LogProbFunction

__all__ = ["enable"]

_TRL = Host("TRL", module="trl", advice="Use a version that docs/trl.md names, or run without enable()")


def enable(**options: Any) -> None:
    """From now on, TRL's trainers in this process compute their log-probs and divergences with logitless.

    The options are `linear_logprobs`'s `skip_mass`, `tolerance`, `memory_budget`, `backend` and `logit_dtype`. A second
    call replaces those of the first. Trainers that exist already are reached too.
    """
    options = job_options(options)

    from trl.trainer import utils

    _TRL.require(utils, "add_fused_lm_head")  # a TRL without it may lack the next module
    from trl.trainer import distillation_trainer

    log_probs = _stock(utils, "_ChunkedLogProbFunction")
    divergence = _stock(distillation_trainer, "ChunkedDivergenceFunction")
    # TRL looks both names up on every call.
    utils._ChunkedLogProbFunction = LogProbFunction(log_probs, options)
    distillation_trainer.ChunkedDivergenceFunction = DivergenceFunction(divergence, options)


def _stock(module: ModuleType, name: str) -> Any:
    """TRL's own autograd Function of that name."""
    _TRL.require(module, name)
    function = getattr(module, name)
    return getattr(function, "stock", function)
