"""Why a model's real output layer, or its real loss, has to run."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from logitless._hosts.head import HeadInputs
from logitless._hosts.logits import DeferredLogits, HeadOutputs
from logitless._hosts.obstacles import why_module_needs_logits
from logitless._hosts.per_thread import current, redirected
from logitless._hosts.replaced import origin
from logitless.ops.warn import warn_fallback

from ._model import vocabulary_layers


def why_unfused(lm: Any) -> str | None:
    """Why the real output layer has to run, or None when it is built on a plain matmul that nobody watches."""
    from megatron.core.tensor_parallel import ColumnParallelLinear

    head, config, layers = lm.output_layer, lm.config, vocabulary_layers(lm)
    if not layers or any(_overrides(layer, ColumnParallelLinear, "_forward_impl") for layer in layers):
        return own_logits(head)
    # Up to 0.15 the layer itself keeps one of Megatron's functions in _forward_impl.
    matmuls = current(ColumnParallelLinear.forward), *(getattr(layer, "_forward_impl", None) for layer in layers)
    if _set_on_instance(head, "forward") or any(map(_is_foreign, matmuls)):
        return "the output layer's forward has been replaced"
    if head._forward_hooks:
        return "the output layer has hooks that see its logits"
    if nn.modules.module._global_forward_hooks:
        return "global module hooks see the logits"
    if reason := why_module_needs_logits(head):
        return reason
    if config.defer_embedding_wgrad_compute:
        return "defer_embedding_wgrad_compute keeps the gradient of the logits"
    weight = _weight(lm)
    if type(weight) not in (Tensor, nn.Parameter):
        return f"the output weight is a {type(weight).__name__}, not a plain tensor"
    if hasattr(weight, "__fsdp_param__") or getattr(layers[0], "gtp_remat_size", 1) > 1:
        return "the output weight is sharded beyond tensor parallelism"
    if getattr(config, "mtp_kl_loss_weight", 0) > 0:
        return "mtp_kl_loss_weight distils from the full logits"
    if is_batch_invariant(config):
        return "batch_invariant_mode asks for the very bits that Megatron's inference gives"
    if config.config_logger_dir or _logits_observed():
        return "Megatron is recording the logits"
    return None


def why_own_logits(lm: Any) -> str | None:
    """Tries a subclassed output layer on one token: does its forward do more than scale or cap the matmul?

    This is for `patch`'s report; a real call finds out as it goes. The trial's tensors are zeros on the CPU, since a
    trainer may have offloaded the weight.
    """
    from megatron.core.tensor_parallel import ColumnParallelLinear

    head = lm.output_layer
    if not isinstance(head, ColumnParallelLinear) or not _overrides(head, ColumnParallelLinear, "forward"):
        return None
    weight = _weight(lm).new_zeros((), dtype=torch.float32, device="cpu").expand(_weight(lm).shape)

    def matmul(layer: Any, input_: Tensor, *args: Any, **kwargs: Any) -> Any:
        return HeadOutputs(lambda _: None).add(HeadInputs(input_, weight), lambda given: given.hidden @ weight.T), None

    try:
        with torch.no_grad(), redirected(ColumnParallelLinear, "forward", matmul):
            logits, _ = type(head).forward(head, weight.new_zeros(1, 1, weight.shape[1]), weight=weight)
    except Exception:  # it mixes in tensors of its own, say
        return own_logits(head)
    return None if isinstance(logits, DeferredLogits) and not logits.computed else own_logits(head)


def own_logits(head: nn.Module) -> str:
    """Names the class that defines the forward, since Megatron-Bridge's mix-ins hide under their base class's name."""
    owner = next(cls for cls in type(head).__mro__ if {"forward", "_forward_impl"} & vars(cls).keys())
    return f"the output layer is a {owner.__name__}, which computes its own logits"


def why_own_loss(lm: Any) -> str | None:
    """Why the model's loss method has to run, or None when it is Megatron's cross entropy."""
    from megatron.core import tensor_parallel
    from megatron.core.models.common.language_module import language_module

    base, name = language_module.LanguageModule, "compute_language_model_loss"
    if _overrides(lm, base, name) or _set_on_instance(lm, name) or _is_foreign(getattr(base, name)):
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
    warn_fallback(f"logitless computes the full logits of this {type(lm).__name__}: {reason}")


def _weight(lm: Any) -> Tensor:
    weight = vocabulary_layers(lm)[0].weight
    return lm.shared_embedding_or_output_weight() if weight is None else weight


def _overrides(module: nn.Module, base: type, name: str) -> bool:
    return getattr(type(module), name, None) is not getattr(base, name, None)


def _set_on_instance(module: nn.Module, name: str) -> bool:
    function = getattr(current(getattr(module, name)), "__func__", None)
    return current(function) is not current(getattr(type(module), name))


def is_batch_invariant(config: Any) -> bool:
    return getattr(config, "batch_invariant_mode", False) or _batch_invariant_kernels_enabled()


def _batch_invariant_kernels_enabled() -> bool:
    kernels = sys.modules.get("megatron.core.transformer.custom_layers.batch_invariant_kernels")
    return kernels is not None and kernels.is_batch_invariant_mode_enabled()


def _is_foreign(function: Any) -> bool:
    return function is not None and not origin(function).startswith("megatron.core.")


def _logits_observed() -> bool:
    from megatron import core

    observation = getattr(core, "tensor_observation", None)  # from 0.20 on
    return observation is not None and any(map(observation.is_observing_tensor, ("output_logits", "mtp_logits")))
