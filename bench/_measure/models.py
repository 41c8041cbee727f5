"""The trainers' own model classes round a batch's head. Whatever goes in, the head sees the batch's hidden states."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

from .batch import Batch
from .place import Place

if TYPE_CHECKING:
    from megatron.core.transformer.module import Float16Module
    from transformers import PreTrainedModel

SAMPLE_LENGTH = 4096  # tokens that attend to each other, in a model with layers


def causal_lm(batch: Batch, layers: int) -> PreTrainedModel:
    """Qwen3 at the head's width, with random layers and tied embeddings, or with nothing under the head."""
    from transformers import AutoModelForCausalLM, Qwen3Config
    from transformers.modeling_outputs import BaseModelOutputWithPast

    (tokens, width), vocab = batch.hidden.shape, len(batch.weight)
    heads = max(1, width // 128)
    config = Qwen3Config(
        vocab_size=1,  # until the batch's weight is put in
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=128,
        use_cache=False,
    )
    with batch.weight.device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.config.vocab_size = model.vocab_size = model.lm_head.out_features = vocab
    model.lm_head.weight = batch.weight
    if layers:
        model.model.embed_tokens.weight = batch.weight
    run_layers, samples = model.model.forward, batch.ids.view(-1, tokens if tokens % SAMPLE_LENGTH else SAMPLE_LENGTH)

    def body(*args: object, **kwargs: object) -> BaseModelOutputWithPast:
        hidden = batch.hidden[None]
        if layers:  # they cost their time and memory and get the head's gradient, but their values cancel
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):  # cuDNN compiles each size
                own = run_layers(input_ids=samples).last_hidden_state.reshape(hidden.shape)
            hidden = hidden + (own - own.detach())
        return BaseModelOutputWithPast(last_hidden_state=hidden)

    model.model.forward = body
    return model.train()


def last_pipeline_stage(batch: Batch, place: Place, *, fused_cross_entropy: bool) -> Float16Module:
    """Megatron's GPTModel with no layers."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

    megatron_group(place)
    (tokens, width), vocab = batch.hidden.shape, len(batch.weight)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=width,
        num_attention_heads=1,
        bf16=True,
        params_dtype=torch.bfloat16,
        perform_initialization=False,
        cross_entropy_loss_fusion=fused_cross_entropy,
    )
    no_layers = TransformerBlockSubmodules([], layer_norm=None)
    model = GPTModel(config, no_layers, vocab, tokens, pre_process=False, position_embedding_type="none")
    model.output_layer.weight = batch.weight
    model.decoder.register_forward_pre_hook(lambda decoder, args: decoder.set_input_tensor(batch.hidden[:, None]))
    return Float16Module(config, model)


def megatron_group(place: Place) -> dist.ProcessGroup:
    from megatron.core import parallel_state

    compile_every_shape()
    place.start_group()
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(place.ranks, create_gloo_process_groups=False)
    group = parallel_state.get_tensor_model_parallel_group()
    dist.all_reduce(torch.zeros(1, device=place.device), group=group)  # connect while memory is free
    return group


def compile_every_shape() -> None:
    """By default torch.compile goes to slower dynamic code at a second shape, and eager at a ninth."""
    from torch._dynamo import config

    config.automatic_dynamic_shapes = False
    config.recompile_limit = config.accumulated_recompile_limit
