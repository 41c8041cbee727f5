"""Find the language model inside its wrappers, and its output layer."""

from typing import Any

from torch import nn

# Where wrappers keep the next module on the way to the language model. DDP and Float16Module use the last.
WRAPPER_ATTRIBUTES = ("language_model", "thinker", "llava_model", "module")


def language_model(model: nn.Module) -> Any:
    """The GPTModel, HybridModel or the like under DDP, Float16Module and multimodal wrappers.

    None on a pipeline stage that holds only an encoder. Any other wrapper is a TypeError.
    """
    from megatron.core.models.common.language_module.language_module import LanguageModule

    inner: Any = model
    while hasattr(inner, "language_model") or not isinstance(inner, LanguageModule):
        children = [child for name in WRAPPER_ATTRIBUTES if isinstance(child := getattr(inner, name, None), nn.Module)]
        if children:
            inner = children[0]
        elif hasattr(inner, "language_model"):
            return None
        else:
            raise TypeError(
                f"model is a {type(model).__name__}, with no Megatron language model inside; pass one "
                f"GPTModel, HybridModel or MambaModel, bare or under .{', .'.join(WRAPPER_ATTRIBUTES)}"
            )
    return inner


def find_language_model(model: nn.Module) -> tuple[Any, str | None]:
    """`language_model`, also under an unknown wrapper that holds just one; and then why it is not fused."""
    from megatron.core.models.common.language_module.language_module import LanguageModule

    try:
        return language_model(model), None
    except TypeError:
        modules = model.named_modules() if isinstance(model, nn.Module) else ()
        found = {name: module for name, module in modules if isinstance(module, LanguageModule)}
        if len(found) != 1:
            raise
        [(name, lm)] = found.items()
        return lm, f"it lies under .{name}, in a wrapper that logitless does not know; expose it as .language_model"


def holds_head(lm: Any) -> bool:
    return lm is not None and lm.post_process and getattr(lm, "output_layer", None) is not None


def has_value_head(lm: Any) -> bool:
    head = lm.output_layer
    return isinstance(head, nn.Linear) and head.out_features * tp_group(lm).size() < lm.vocab_size


def vocabulary_layers(lm: Any) -> list[Any]:
    """The output layer's matmuls over the vocabulary: its own, and then that of a low-rank adapter on it."""
    from megatron.core.tensor_parallel import ColumnParallelLinear

    head = lm.output_layer
    if isinstance(head, ColumnParallelLinear):
        return [head]
    layers = [x for x in head.modules() if isinstance(x, ColumnParallelLinear) and x.output_size >= lm.vocab_size]
    return sorted(layers, key=lambda layer: -layer.input_size) if len(layers) == 2 else []


def tp_group(lm: Any) -> Any:
    from megatron.core import parallel_state

    for owner in (*lm.output_layer.modules(), lm):  # an adapter keeps the real layer as a child
        if getattr(owner, "tp_group", None) is not None:
            return owner.tp_group
    return parallel_state.get_tensor_model_parallel_group()
