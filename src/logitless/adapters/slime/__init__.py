"""slime's Megatron actor, without logits.

    python train.py ... --custom-megatron-init-path logitless.adapters.slime.init

Each forward step runs under `defer_logits`, and slime's `get_log_probs_and_entropy` scores the stand-in.
"""

import functools
import inspect
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from slime.backends.megatron_utils import loss as slime_loss
from slime.backends.megatron_utils import model as slime_model

from logitless._hosts.options import checked_options
from logitless._hosts.seams import Host
from logitless.megatron import defer_logits
from logitless.ops.warn import warn_once

from ._score import get_log_probs_and_entropy, score

__all__ = ["init"]

_SLIME = Host("slime", module="slime", advice="Use a version that docs/slime.md names, or run without the adapter")


def init(args: Namespace) -> None:
    """slime's init hook, which each training worker calls. `args.logitless_skip_mass` is the op's `skip_mass`."""
    options = checked_options(skip_mass=getattr(args, "logitless_skip_mass", 0.0))
    _check_seams()
    if args.loss_type != "custom_loss":  # it only saves tensors the size of the logits, and would score twice
        args.recompute_loss_function = False

    scorer = slime_loss.get_log_probs_and_entropy
    ours = _wrap(scorer, get_log_probs_and_entropy, options)
    for module in list(sys.modules.values()):  # the actor has imported it by name, and so may a custom loss
        if getattr(module, "__dict__", {}).get("get_log_probs_and_entropy") is scorer:
            vars(module)["get_log_probs_and_entropy"] = ours
    slime_model.get_forward_backward_func = _wrap(slime_model.get_forward_backward_func, _get_schedule, args)


def _check_seams() -> None:
    _SLIME.require(slime_model, "get_forward_backward_func")
    lengths = ("total_lengths", "response_lengths")
    _SLIME.require(slime_loss, "_build_shifted_tokens", "T", "device", "unconcat_tokens", *lengths, "allgather_cp")
    _SLIME.require(slime_loss, "_extract_per_sample", "log_prob_full", "entropy_full", *lengths, "allgather_cp")
    _SLIME.require(slime_loss, "_allgather_cp_redistribute", "res", "logits_local_len", *lengths)
    _SLIME.require(slime_loss, "get_log_probs_and_entropy", "logits", "args", "unconcat_tokens", *lengths)
    known = inspect.signature(score).parameters.keys()
    if unknown := inspect.signature(slime_loss.get_log_probs_and_entropy).parameters.keys() - known:
        raise _SLIME.unsupported(f"get_log_probs_and_entropy takes {sorted(unknown)}, which it would ignore")


def _wrap(current: Any, wrapper: Callable[..., Any], settings: Any) -> Callable[..., Any]:
    """`wrapper` around slime's own function, in place of the one from an earlier `init`."""
    stock = current.__wrapped__ if getattr(current, "func", None) is wrapper else current
    return functools.update_wrapper(functools.partial(wrapper, stock, settings), stock)


def _get_schedule(stock: Callable[..., Any], args: Namespace, *rest: Any, **kwargs: Any) -> Callable[..., Any]:
    schedule = stock(*rest, **kwargs)

    def run(*, forward_step_func: Callable[..., Any], forward_only: bool, **kwargs: Any) -> Any:
        def forward_step(data_iterator: Any, model: Any, *rest: Any, **step_kwargs: Any) -> Any:
            if reason := _why_stock(args, forward_only, step_kwargs.get("return_schedule_plan", False)):
                warn_once(f"logitless leaves this slime step its full logits: {reason}")
                return forward_step_func(data_iterator, model, *rest, **step_kwargs)
            with defer_logits(model):
                return forward_step_func(data_iterator, model, *rest, **step_kwargs)

        return schedule(forward_step_func=forward_step, forward_only=forward_only, **kwargs)

    return run


def _why_stock(args: Namespace, forward_only: bool, builds_schedule_plan: bool) -> str | None:
    if builds_schedule_plan:
        return "--overlap-moe-expert-parallel-comm runs the model outside its forward"
    if args.recompute_loss_function and not forward_only:
        return "--recompute-loss-function with a custom loss keeps them; drop the flag if the loss needs only log-probs"
    sglang_ops = sys.modules.get("sglang.srt.batch_invariant_ops")
    if sglang_ops is not None and sglang_ops.is_batch_invariant_mode_enabled():
        return "SGLang's batch-invariant kernels are on, to give the rollout's log-probs bit for bit"
    return None
