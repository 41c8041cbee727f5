"""slime's Megatron actor, without logits.

    python train.py ... --custom-megatron-init-path logitless.adapters.slime.init

Each forward step runs under `defer_logits`, and slime's `get_log_probs_and_entropy` scores the stand-in.
"""

import functools
import inspect
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from slime.backends.megatron_utils import loss as slime_loss
from slime.backends.megatron_utils import model as slime_model
from torch import Tensor

from logitless._hosts.replaced import origin, replaced
from logitless._hosts.seams import Host
from logitless.adapters._obstacles import defaults_of, why_replaced, why_unknown
from logitless.adapters._options import PREFIX, job_options
from logitless.adapters._passes import Passes, real
from logitless.megatron import DeferredLogits, defer_logits

from ._score import score

__all__ = ["init"]

_SLIME = Host("slime", module="slime", advice="Use a version that docs/slime.md names, or run without the adapter")
_SCORER = "get_log_probs_and_entropy"
_SCORER_TAKES = inspect.signature(score).parameters.keys() - {"options"}
_LENGTHS = ("total_lengths", "response_lengths")
# slime's helpers that `score` calls, and the arguments that it gives them.
_HELPERS = {
    "_build_shifted_tokens": ("T", "device", "unconcat_tokens", *_LENGTHS, "allgather_cp"),
    "_extract_per_sample": ("log_prob_full", "entropy_full", *_LENGTHS, "allgather_cp"),
    "_allgather_cp_redistribute": ("res", "logits_local_len", *_LENGTHS),
}


def init(args: Namespace) -> None:
    """slime's init hook, which each training worker calls. `args.logitless_NAME` is the op's option NAME."""
    options = job_options(vars(args), PREFIX)
    _SLIME.require(slime_model, "get_forward_backward_func")
    _SLIME.require(slime_loss, _SCORER, "logits", "args", "unconcat_tokens", *_LENGTHS)
    for name, arguments in _HELPERS.items():
        _SLIME.require(slime_loss, name, *arguments)

    scorer = getattr(slime_loss, _SCORER)
    job = _Job(args, options, _unwrapped(scorer), _unwrapped(slime_model.get_forward_backward_func))
    ours = functools.update_wrapper(functools.partial(job.score), job.stock_score)
    for module in list(sys.modules.values()):  # the actor has imported it by name, and so may a custom loss
        if getattr(module, "__dict__", {}).get(_SCORER) is scorer:
            vars(module)[_SCORER] = ours
    slime_model.get_forward_backward_func = functools.update_wrapper(
        functools.partial(job.get_schedule), job.stock_get_schedule
    )


def _unwrapped(function: Any) -> Callable[..., Any]:
    """slime's function, without the wrapper from an earlier `init`."""
    return function.__wrapped__ if origin(function).startswith(f"{__name__}.") else function


@dataclass
class _Job:
    args: Namespace
    options: dict[str, Any]
    stock_score: Callable[..., Any]
    stock_get_schedule: Callable[..., Any]
    passes: Passes = field(default_factory=lambda: Passes("slime"))

    def get_schedule(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        schedule = self.stock_get_schedule(*args, **kwargs)

        def run(*, forward_step_func: Callable[..., Any], **kwargs: Any) -> Any:
            if not self.passes.defers(self.why_stock()):
                return schedule(forward_step_func=forward_step_func, **kwargs)
            with replaced(self.args, "recompute_loss_function", False):  # it would score the stand-in twice
                return schedule(forward_step_func=functools.partial(self.forward_step, forward_step_func), **kwargs)

        return run

    def why_stock(self) -> str | None:
        """A reason that holds for the log-prob passes and for the training step alike."""
        if getattr(self.args, "overlap_moe_expert_parallel_comm", False):
            return "--overlap-moe-expert-parallel-comm trains the model outside its forward"
        sglang_ops = sys.modules.get("sglang.srt.batch_invariant_ops")
        if sglang_ops is not None and sglang_ops.is_batch_invariant_mode_enabled():
            return "SGLang's batch-invariant kernels are on, to give the rollout's log-probs bit for bit"
        if not origin(self.stock_score).startswith("slime."):
            return f"{_SCORER} has been replaced"
        for name, arguments in _HELPERS.items():
            if unknown := inspect.signature(getattr(slime_loss, name)).parameters.keys() - arguments:
                return f"it does not know the {', '.join(sorted(unknown))} that {name} takes"
        return why_replaced("slime", slime_loss, "calculate_log_probs_and_entropy")

    def forward_step(self, stock: Callable[..., Any], data_iterator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        with defer_logits(model):
            output, stock_loss = stock(data_iterator, model, *args, **kwargs)

        def loss(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
            result = stock_loss(logits, *args, **kwargs)
            self.passes.note_reads(logits)
            return result

        return output, loss

    def score(self, logits: Tensor, **kwargs: Any) -> tuple[Tensor, dict[str, list[Tensor]]]:
        """Takes the place of slime's `get_log_probs_and_entropy`."""
        if not isinstance(logits, DeferredLogits):
            return self.stock_score(logits, **kwargs)
        unknown = why_unknown(_SCORER, kwargs, _SCORER_TAKES, defaults_of(self.stock_score))
        scored = self.passes.to_score(logits, unknown)
        if scored is None:
            return self.stock_score(real(logits), **kwargs)
        known = {name: value for name, value in kwargs.items() if name in _SCORER_TAKES}
        return torch.empty(0, device=logits.device), score(scored, self.options, **known)
