"""One fused call of a language model. No forward is copied: for the length of the call, and in this thread only,
the output layer's matmul gives a `DeferredLogits`, and `compute_language_model_loss` scores it.

The layer is still called as a module, so DDP's hooks fire and its parameters are gathered in time.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from logitless._hosts.logits import DeferredLogits
from logitless._hosts.per_thread import current, redirected

from ._head import deferring_head
from ._model import has_value_head, tp_group
from ._options import PATCH_OPTIONS, patch_options
from ._reasons import warn_unfused, why_own_loss, why_unfused

_WANT_LOGITS = ("inference_context", "inference_params", "output_processor")
_LOSS = "compute_language_model_loss"
# The head of Megatron's dev branch calls this of its own when cross_entropy_fusion_impl is "linear".
_LINEAR_LOSS = "_compute_linear_and_cross_entropy_loss"
_MTP_METRIC = "_compute_mtp_acceptance_counts"  # from 0.19 on


class FusedMethod:
    """Stands for a model's `forward` or `_postprocess`. An object, so that a deep copy follows the model.

    With `defer`, the call returns a stand-in for the main head's logits. Without, it returns the loss.
    `unknown_wrapper` is a reason from `find_language_model` to run the real head.
    """

    def __init__(self, lm: Any, name: str, defer: bool = False, unknown_wrapper: str | None = None) -> None:
        self.lm, self.defer, self.unknown_wrapper = lm, defer, unknown_wrapper
        self.shadowed = name in vars(lm)
        self.__wrapped__ = current(getattr(lm, name))  # the name that inspect.signature follows

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        lm, method = self.lm, self.__wrapped__
        if isinstance(getattr(current(getattr(lm, _LOSS)), "__self__", None), _Call):  # `_postprocess` in `forward`
            return method(*args, **kwargs)
        given = inspect.signature(method).bind_partial(*args).arguments | kwargs
        wants_loss = given.get("labels") is not None and all(given.get(n) is None for n in _WANT_LOGITS)
        if not (self.defer or wants_loss and PATCH_OPTIONS in vars(lm)) or has_value_head(lm):
            return method(*args, **kwargs)

        with _Call(lm, given.get("labels"), self.defer, self.unknown_wrapper).running():
            output = method(*args, **kwargs)
        return output if self.defer or type(output) is Tensor else tree_map_only(DeferredLogits, _real, output)


def to_deferred(lm: Any, logits: Tensor) -> DeferredLogits:
    """The stand-in for [..., V/tp] logits, computed or not."""
    if isinstance(logits, DeferredLogits) and logits.fused:
        return logits
    real, group = _real(logits), tp_group(lm)
    width = real.shape[-1]
    if group.size() > 1 and lm.vocab_size not in (width, width * group.size()):
        raise ValueError(
            f"model returned logits {width} wide, neither its vocabulary of {lm.vocab_size} nor one rank's "
            "share of it; leave them uncut, and pass vocab_size= to drop the padding"
        )
    return DeferredLogits.of_real(real, None if width == lm.vocab_size else group, patch_options(lm))


def _is_pending(logits: Tensor) -> bool:
    return isinstance(logits, DeferredLogits) and not logits.computed


def _real(logits: Tensor) -> Tensor:
    return logits.materialize() if isinstance(logits, DeferredLogits) else logits


class _Call:
    """The losses of one call, those of the MTP heads first and then the main head's.

    In a compiled model these methods run eagerly: the compiler would misjudge the checks, and read the stand-in.
    """

    @torch.compiler.disable
    def __init__(self, lm: Any, labels: Tensor | None, defer: bool, unknown_wrapper: str | None) -> None:
        from megatron.core.transformer import multi_token_prediction

        self.lm, self.main_labels, self.defer = lm, labels, defer
        self.mtp_losses_left = lm.config.mtp_num_layers or 0
        self.own_loss = why_own_loss(lm)
        self.why_unfused = unknown_wrapper or why_unfused(lm) or (None if defer else self.own_loss)
        self.real_loss = current(getattr(lm, _LOSS))
        self.real_linear_loss = current(getattr(lm.output_layer, _LINEAR_LOSS, None))
        self.mtp_module = multi_token_prediction
        self.real_mtp_metric = current(getattr(multi_token_prediction, _MTP_METRIC, None))
        self.predicted_logits: Tensor | None = None  # the last MTP head's stand-in, and its most probable ids as [s, b]
        self.predictions: Tensor | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.why_unfused:
                warn_unfused(self.lm, self.why_unfused)
            else:
                stack.enter_context(deferring_head(self.lm, defer_gathered=self.defer))
            stack.enter_context(redirected(self.lm, _LOSS, self.loss))
            if self.real_linear_loss:
                stack.enter_context(redirected(self.lm.output_layer, _LINEAR_LOSS, self.linear_loss))
            if self.real_mtp_metric and self.mtp_losses_left:
                stack.enter_context(redirected(self.mtp_module, _MTP_METRIC, self.mtp_metric))
            yield

    @torch.compiler.disable
    def loss(self, labels: Tensor, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        """[b, s] labels and [s, b, V/tp] logits to the [b, s] loss."""
        is_main = labels is self.main_labels  # an MTP head gets a rolled copy
        if self.defer and is_main:
            return logits.transpose(0, 1)
        is_mtp = not is_main and self.mtp_losses_left > 0
        self.mtp_losses_left -= is_mtp
        pending = _is_pending(logits)
        if labels.shape != logits.shape[1::-1]:
            raise ValueError(f"labels has shape {list(labels.shape)}; pass [batch, sequence], {[*logits.shape[1::-1]]}")
        if self.own_loss or not (pending or patch_options(self.lm).get("vocab_size")):
            return self.real_loss(labels, _real(logits), *args, **kwargs)

        returns_argmax = any(args) or kwargs.get("return_argmax", False)  # from 0.21 on
        predicts = returns_argmax or pending and is_mtp and self.lm.training and self.real_mtp_metric is not None
        # Megatron's loss takes any negative label, and leaves it to the loss mask.
        out = to_deferred(self.lm, logits).logprobs(
            labels.T.clamp(min=-1), ignore_index=-1, entropy=False, top_k=1 if predicts else None
        )
        loss = -out.log_probs.T.contiguous()
        if out.top_ids is not None:
            self.predicted_logits, self.predictions = logits, out.top_ids[..., 0]
        return (loss, self.predictions) if returns_argmax else loss

    @torch.compiler.disable
    def linear_loss(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, reduction: str = "none", ignore_index: int = -100
    ) -> Tensor:
        """The [b, s] loss straight from [s, b, H] hidden states. Like Megatron's kernel, it leaves out muP's scale."""
        layer = self.lm.output_layer
        if self.defer and labels is self.main_labels:  # what the model returns without labels
            logits, _ = layer.forward(hidden, weight)
            return getattr(self.lm, "_scale_logits", lambda x: x)(logits).transpose(0, 1)
        if self.why_unfused or reduction != "none":  # Megatron's kernel makes no logits either
            return self.real_linear_loss(hidden, weight, labels, reduction, ignore_index)
        logits, _ = layer.forward(hidden, weight, False)
        deferred = to_deferred(self.lm, logits.transpose(0, 1))
        return -deferred.logprobs(labels, entropy=False, ignore_index=ignore_index).log_probs

    @torch.compiler.disable
    def mtp_metric(self, mtp_logits: Tensor, mtp_labels: Tensor, loss_mask: Tensor, *args: Any, **kwargs: Any) -> Any:
        """How many tokens an MTP head predicted rightly, and out of how many. Megatron's would read the logits."""
        if mtp_logits is not self.predicted_logits or self.predictions is None or not _is_pending(mtp_logits):
            return self.real_mtp_metric(mtp_logits, mtp_labels, loss_mask, *args, **kwargs)
        counted = loss_mask.bool()
        return ((mtp_labels == self.predictions.T) & counted).sum().float(), counted.sum().float()
