"""Finds the causal LM inside its wrappers."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel


def causal_lm(model: nn.Module) -> Any:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a Transformers causal LM")
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.get_output_embeddings() is not None:
            if module.can_generate() and not module.config.is_encoder_decoder:
                return module
            break
    raise TypeError(
        f"model is a {type(model).__name__}, which holds no decoder-only LM with an output layer. Load it "
        "with AutoModelForCausalLM, or call linear_logprobs on its hidden states"
    )
