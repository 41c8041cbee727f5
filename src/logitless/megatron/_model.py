"""Find the language model inside its wrappers, and decide whether the kernels can stand for its head."""

import sys
from typing import Any

import torch
from torch import nn

from logitless._hosts.replaced import origin
from logitless.ops.warn import warn_once


def language_model(model: nn.Module) -> Any:
    """The GPTModel, HybridModel or the like under DDP, Float16Module and vision wrappers.

    None on a pipeline stage that holds only a vision encoder.
    """
    from megatron.core.models.common.language_module.language_module import LanguageModule

    inner: Any = model
    while True:
        if hasattr(inner, "language_model"):
            inner = inner.language_model
        elif inner is None and model is not None or isinstance(inner, LanguageModule):
            return inner
        elif isinstance(getattr(inner, "module", None), nn.Module):
            inner = inner.module
        else:
            raise TypeError(
                f"model is a {type(model).__name__}, with no Megatron language model inside; pass one "
                "GPTModel, HybridModel or MambaModel, bare or under .module or .language_model"
            )


def holds_head(lm: Any) -> bool:
    return lm is not None and lm.post_process and getattr(lm, "output_layer", None) is not None


def has_value_head(lm: Any) -> bool:
    head = lm.output_layer
    return isinstance(head, nn.Linear) and head.out_features * tp_group(lm).size() < lm.vocab_size


def tp_group(lm: Any) -> Any:
    from megatron.core import parallel_state

    for owner in (*lm.output_layer.modules(), lm):  # an adapter keeps the real layer as a child
        if getattr(owner, "tp_group", None) is not None:
            return owner.tp_group
    return parallel_state.get_tensor_model_parallel_group()


def why_unfused(lm: Any) -> str | None:
    """Why the real output layer has to run, or None when it is a plain matmul that nobody watches."""
    from megatron.core.tensor_parallel import ColumnParallelLinear

    head, config = lm.output_layer, lm.config
    if not isinstance(head, ColumnParallelLinear) or any(
        getattr(type(head), name, None) is not getattr(ColumnParallelLinear, name, None)
        for name in ("forward", "_forward_impl")
    ):
        return f"the output layer is a {type(head).__name__}, which computes its own logits"
    # Up to 0.15 the layer itself keeps one of Megatron's functions in _forward_impl.
    if _overridden(head, "forward") or _is_foreign(getattr(head, "_forward_impl", None)):
        return "the output layer's forward has been replaced"
    if head._forward_hooks or head._backward_hooks or head._backward_pre_hooks:
        return "the output layer has hooks that see its logits or their gradient"
    if config.defer_embedding_wgrad_compute:
        return "defer_embedding_wgrad_compute keeps the gradient of the logits"
    weight = lm.shared_embedding_or_output_weight() if head.weight is None else head.weight
    if type(weight) not in (torch.Tensor, nn.Parameter):
        return f"the output weight is a {type(weight).__name__}, not a plain tensor"
    if hasattr(weight, "__fsdp_param__") or getattr(head, "gtp_remat_size", 1) > 1:
        return "the output weight is sharded beyond tensor parallelism"
    if getattr(config, "mtp_kl_loss_weight", 0) > 0:
        return "mtp_kl_loss_weight distils from the full logits"
    if config.config_logger_dir or _logits_observed():
        return "Megatron is recording the logits"
    return None


def why_own_loss(lm: Any) -> str | None:
    """Why the model's loss method has to run, or None when it is Megatron's cross entropy."""
    from megatron.core import tensor_parallel
    from megatron.core.models.common.language_module import language_module

    name = "compute_language_model_loss"
    if getattr(type(lm), name) is not getattr(language_module.LanguageModule, name) or _overridden(lm, name):
        return f"the model has its own {name}"
    for owner, name in (  # what that method calls
        (lm, "vocab_parallel_cross_entropy"),  # these two in 0.21
        (sys.modules.get("megatron.core.ops.loss.cross_entropy"), "vocab_parallel_cross_entropy"),
        (tensor_parallel, "vocab_parallel_cross_entropy"),
        (language_module, "fused_vocab_parallel_cross_entropy"),
        (language_module, "te_parallel_cross_entropy"),
    ):
        function = getattr(owner, name, None)
        if _is_foreign(function) or getattr(function, "keywords", {}).get("label_smoothing"):
            return f"the model has its own {name}"
    return None


def warn_unfused(lm: nn.Module, reason: str) -> None:
    warn_once(f"logitless computes the full logits of this {type(lm).__name__}: {reason}")


def _overridden(module: nn.Module, name: str) -> bool:
    """On the instance, or in Megatron's class itself."""
    function = getattr(type(module), name)
    return getattr(getattr(module, name), "__func__", None) is not function or _is_foreign(function)


def _is_foreign(function: Any) -> bool:
    return function is not None and not origin(function).startswith("megatron.core.")


def _logits_observed() -> bool:
    from megatron import core

    observation = getattr(core, "tensor_observation", None)  # from 0.20 on
    return observation is not None and any(map(observation.is_observing_tensor, ("output_logits", "mtp_logits")))
