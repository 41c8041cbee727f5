"""One fused call of a language model. No forward is copied: for the length of the call, two instance
attributes are replaced, `output_layer.forward` and `compute_language_model_loss`.

The layer is still called as a module, so DDP's hooks fire and its parameters are gathered in time.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from logitless._hosts.graph import inside_function
from logitless._hosts.head import HeadInputs
from logitless._hosts.logits import DeferredLogits
from logitless._hosts.replaced import replaced

from ._head import MegatronHead
from ._model import has_value_head, tp_group, warn_unfused, why_own_loss, why_unfused
from ._predictions import answer_from_predictions

PATCH_OPTIONS = "_logitless_options"  # the attribute that marks a model as patched
_WANT_LOGITS = ("inference_context", "inference_params", "output_processor")
_LOGITS_USED = "code between its output layer and its loss reads or changes them"
_IN_FUNCTION = "its output layer runs inside a torch.autograd.Function, such as a reentrant checkpoint"


class FusedMethod:
    """Stands for a model's `forward` or `_postprocess`. An object, so that a deep copy follows the model."""

    def __init__(self, lm: Any, name: str, defer: bool = False) -> None:
        self.lm, self.defer = lm, defer
        # A deferred call is scored where the method is made; any other, where it is called.
        self.made_with_grad = torch.is_grad_enabled()
        self.shadowed = name in vars(lm)
        self.__wrapped__ = getattr(lm, name)  # the name that inspect.signature follows

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        lm, method = self.lm, self.__wrapped__
        given = inspect.signature(method).bind_partial(*args).arguments | kwargs
        wants_loss = given.get("labels") is not None and all(given.get(n) is None for n in _WANT_LOGITS)
        nested = isinstance(getattr(lm.compute_language_model_loss, "__self__", None), _Call)
        if nested or not (self.defer or wants_loss and PATCH_OPTIONS in vars(lm)) or has_value_head(lm):
            return method(*args, **kwargs)

        scored_with_grad = self.made_with_grad if self.defer else torch.is_grad_enabled()
        call = _Call(lm, given.get("labels"), self.defer, scored_with_grad)
        with ExitStack() as stack:
            if reason := why_unfused(lm) or (None if self.defer else call.own_loss):
                warn_unfused(lm, reason)
            else:
                stack.enter_context(replaced(lm.output_layer, "forward", call.head))
            stack.enter_context(replaced(lm, "compute_language_model_loss", call.loss))
            output = method(*args, **kwargs)
        return output if self.defer else tree_map_only(DeferredLogits, _real, output)


def to_deferred(lm: Any, logits: Tensor) -> DeferredLogits:
    """The stand-in for [b, s, V/tp] logits, computed or not."""
    if isinstance(logits, DeferredLogits) and not logits.computed:
        return logits
    real, group = _real(logits), tp_group(lm)
    width = real.shape[-1]
    if group.size() > 1 and lm.vocab_size not in (width, width * group.size()):
        raise ValueError(
            f"model returned logits {width} wide, neither its vocabulary of {lm.vocab_size} nor one rank's "
            "share of it; leave them uncut, and pass vocab_size= to drop the padding"
        )
    split = None if width == lm.vocab_size else group
    options = vars(lm).get(PATCH_OPTIONS, {})
    return DeferredLogits.of_real(real, split, options)


def _real(logits: Tensor) -> Tensor:
    return logits.materialize() if isinstance(logits, DeferredLogits) else logits


class _Call:
    def __init__(self, lm: Any, labels: Tensor | None, defer: bool, scored_with_grad: bool) -> None:
        self.lm, self.labels, self.defer, self.scored_with_grad = lm, labels, defer, scored_with_grad
        self.mtp_losses_left = lm.config.mtp_num_layers or 0  # they come before the main head's
        self.options = vars(lm).get(PATCH_OPTIONS, {})
        self.own_loss = why_own_loss(lm)
        self.real_head: Callable[..., Any] = lm.output_layer.forward
        self.real_loss: Callable[..., Any] = lm.compute_language_model_loss

    def head(
        self,
        input_: Tensor,
        weight: Tensor | None = None,
        runtime_gather_output: bool | None = None,
        **extra: Any,
    ) -> Any:
        layer = self.lm.output_layer
        weight = layer.weight if weight is None else weight
        run = partial(self.real_head, weight=weight, runtime_gather_output=runtime_gather_output, **extra)
        group = tp_group(self.lm)
        gather = layer.gather_output if runtime_gather_output is None else runtime_gather_output
        gathered = bool(gather) and group.size() > 1
        if weight is None or input_.ndim != 3 or gathered and not self.defer:
            return run(input_)
        if self.scored_with_grad and inside_function():  # only a tensor can carry a gradient out of it
            warn_unfused(self.lm, _IN_FUNCTION)
            return run(input_)
        inputs = MegatronHead(
            input_,
            weight,
            bias=None if layer.skip_bias_add else layer.bias,
            group=group if group.size() > 1 else None,
            gathered=gathered,
            sequence_parallel=layer.sequence_parallel and group.size() > 1,
            reduce_hidden_grad=layer.sequence_parallel or layer.allreduce_dgrad or not layer.disable_grad_reduce,
            into_main_grad=layer.gradient_accumulation_fusion,
            defaults=self.options,
        )

        def run_layer(given: HeadInputs) -> Tensor:
            return run(given.hidden)[0]

        logits = DeferredLogits.of_head(inputs, run_layer, lambda _: warn_unfused(self.lm, _LOGITS_USED))
        return logits, layer.bias if layer.skip_bias_add else None

    def loss(self, labels: Tensor, logits: Any, return_argmax: bool = False) -> Any:
        """[b, s] labels and [s, b, V/tp] logits to the [b, s] loss, for the main head and each MTP head."""
        is_main = labels is self.labels  # an MTP head gets a rolled copy
        lazy = isinstance(logits, DeferredLogits) and not logits.computed
        if self.defer and is_main:
            return logits.transpose(0, 1)
        if self.own_loss or not (lazy or self.options.get("vocab_size")):
            if not return_argmax:
                return self.real_loss(labels, _real(logits))
            if "return_argmax" in inspect.signature(self.real_loss).parameters:
                return self.real_loss(labels, _real(logits), return_argmax=True)
            return self.real_loss(labels, _real(logits)), None

        is_mtp = not is_main and self.mtp_losses_left > 0
        self.mtp_losses_left -= is_mtp
        predict = return_argmax or lazy and is_mtp and self.lm.training and _mtp_counts_hits()
        # Megatron's loss takes any negative label, and leaves it to the loss mask.
        out = to_deferred(self.lm, logits.transpose(0, 1)).logprobs(
            labels, mask=labels >= 0, entropy=False, **({"top_k": 1} if predict else {})
        )
        # Megatron all-gathers what it derives from these, and NCCL takes only contiguous tensors.
        predictions = None if out.top_ids is None else out.top_ids[..., 0].transpose(0, 1).contiguous()
        if return_argmax:
            return -out.log_probs, predictions
        if lazy and predictions is not None:
            logits.shortcut = partial(answer_from_predictions, predictions, logits.shape[-1], tp_group(self.lm).rank())
        return -out.log_probs


def _mtp_counts_hits() -> bool:
    from megatron.core.transformer import multi_token_prediction

    return hasattr(multi_token_prediction, "_compute_mtp_acceptance_counts")  # from 0.19 on
