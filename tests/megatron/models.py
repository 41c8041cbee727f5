"""Tiny real Megatron models that need neither Transformer Engine nor Apex. Use them inside `run_ranks`.

init_parallel(tp=2)
model = build_gpt(sequence_parallel=True, tied=True)   # any other keyword goes to TransformerConfig
twin = build_gpt(sequence_parallel=True, tied=True)    # the same weights
"""

import contextlib
import dataclasses
import importlib.util
import logging
import warnings
from unittest import mock

import torch
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
from megatron.core.transformer import ModuleSpec, TransformerConfig, multi_token_prediction
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

from logitless.megatron import _reasons
from tests.support.no_gpu import megatron as no_gpu
from tests.support.ranks import rank_device

VOCAB, HIDDEN, MAX_LENGTH = 96, 32, 128
DEV_BRANCH = importlib.util.find_spec("megatron.core.transformer.linear_cross_entropy") is not None
_layout = None
_groups = {}


def _shared_group(ranks=None, backend=None, **options):
    """One group for each set of ranks. Megatron makes dozens, each with threads and buffers of its own."""
    key = tuple(ranks or ()), backend or torch.distributed.get_backend()
    if key not in _groups:
        _groups[key] = torch.distributed.distributed_c10d.new_group(ranks, backend=backend)
    return _groups[key]


def init_parallel(tp=1, pp=1, cp=1, vp=None, ep=1):
    """Install the shim and make Megatron's process groups; what is left of the world is data parallel."""
    global _layout
    no_gpu.install()
    logging.getLogger("megatron").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="megatron")
    if _layout != (tp, pp, cp, vp, ep) or not mpu.is_initialized():
        with mock.patch.object(torch.distributed, "destroy_process_group"):  # they are used again
            mpu.destroy_model_parallel()
        with mock.patch.object(torch.distributed, "new_group", _shared_group):
            mpu.initialize_model_parallel(tp, pp, vp, context_parallel_size=cp, expert_model_parallel_size=ep)
        _layout = (tp, pp, cp, vp, ep)
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def has_option(name):
    """Whether this megatron-core's TransformerConfig has the field."""
    return name in {field.name for field in dataclasses.fields(TransformerConfig)}


class Norm(torch.nn.RMSNorm):
    """Megatron's own torch norm refuses sequence parallelism."""

    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel


class Attention(torch.nn.Module):
    """Causal attention over BSHD or THD rows, zigzag-split or not. It ignores the attention mask."""

    def __init__(self, config, **_):
        super().__init__()

    def forward(self, query, key, value, attention_mask=None, *, packed_seq_params=None, **_):
        if packed_seq_params is None:
            bounds = [0, len(query) * mpu.get_context_parallel_world_size()]
        else:
            padded = packed_seq_params.cu_seqlens_q_padded
            bounds = (packed_seq_params.cu_seqlens_q if padded is None else padded).tolist()
            query, key, value = (x.unsqueeze(1) for x in (query, key, value))
        group = mpu.get_context_parallel_group()
        key, value = (
            tensor_parallel.gather_from_sequence_parallel_region(x.contiguous(), group=group) for x in (key, value)
        )
        rows = [zigzag_rows(bounds, group.size(), rank) for rank in range(group.size())]
        ours, theirs = rows[group.rank()], torch.cat(rows)
        starts = torch.tensor(bounds)[torch.bucketize(ours, torch.tensor(bounds), right=True) - 1]
        visible = (theirs <= ours[:, None]) & (theirs >= starts[:, None])
        query, key, value = (x.permute(1, 2, 0, 3) for x in (query, key, value))  # [b, heads, s, d]
        scores = query @ key.mT * query.shape[-1] ** -0.5
        context = scores.masked_fill(~visible.to(scores.device), -torch.inf).softmax(-1) @ value
        context = context.permute(2, 0, 1, 3).flatten(2)
        return context if packed_seq_params is None else context.squeeze(1)


def zigzag_rows(bounds, cp_size, cp_rank):
    """The places, in the whole stream, of the rows that one context-parallel rank holds."""
    if cp_size == 1:
        return torch.arange(bounds[-1])
    pieces = [torch.arange(a, b).view(2 * cp_size, -1) for a, b in zip(bounds, bounds[1:], strict=False)]
    return torch.cat([piece[i] for piece in pieces for i in (cp_rank, -1 - cp_rank)])


def make_config(dtype=torch.float32, **overrides):
    pp, vp = mpu.get_pipeline_model_parallel_world_size(), _layout[3]
    settings = {
        "num_layers": pp * (vp or 1),
        "hidden_size": HIDDEN,
        "ffn_hidden_size": HIDDEN,
        "num_attention_heads": 4,
        "normalization": "RMSNorm",
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.3,  # logits far from uniform, where most faults hide
        "use_cpu_initialization": True,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "tensor_model_parallel_size": mpu.get_tensor_model_parallel_world_size(),
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vp,
        "context_parallel_size": mpu.get_context_parallel_world_size(),
        "expert_model_parallel_size": mpu.get_expert_model_parallel_world_size(),
    }
    if has_option("transformer_impl"):
        settings["transformer_impl"] = "local"
    return TransformerConfig(**settings | overrides)


def layer_spec(config):
    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts, moe_grouped_gemm=False)
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = Norm
    spec.submodules.self_attention.submodules.core_attention = Attention
    return spec


def stage(vp_stage=None):
    """The constructor arguments that place a chunk in the pipeline."""
    where = {"ignore_virtual": False, "vp_stage": vp_stage}
    return {
        "pre_process": mpu.is_pipeline_first_stage(**where),
        "post_process": mpu.is_pipeline_last_stage(**where),
    }


def build_gpt(*, tied=False, vocab=VOCAB, cls=GPTModel, vp_stage=None, seed=0, model_args=None, **config):
    """One bare chunk. `dtype=torch.bfloat16` and `mtp_num_layers=1` are among the config's keywords."""
    config = make_config(**config)
    spec = layer_spec(config)
    vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16 leaves it undefined without Transformer Engine
    mtp = None
    if config.mtp_num_layers and (mtp := get_gpt_mtp_block_spec(config, spec, False, vp_stage=vp_stage)):
        # From 0.20 on, this question raises without Transformer Engine. The answer here is no.
        multi_token_prediction.is_inference_column_parallel_linear = lambda module: False
        for layer in mtp.layer_specs:
            layer.submodules.enorm = layer.submodules.hnorm = layer.submodules.layer_norm = Norm
    torch.manual_seed(seed + mpu.get_pipeline_model_parallel_rank() + 10 * (vp_stage or 0))
    model = cls(
        config,
        TransformerBlockSubmodules([spec] * get_num_layers_to_build(config, vp_stage), layer_norm=Norm),
        vocab_size=vocab,
        max_sequence_length=MAX_LENGTH,
        share_embeddings_and_output_weights=tied,
        mtp_block_spec=mtp,
        vp_stage=vp_stage,
        **stage(vp_stage),
        **{"position_embedding_type": "rope"} | (model_args or {}),
    )
    return model.to(rank_device())


def build_hybrid(*, tied=False, vp_stage=None, seed=0, **config):
    """A HybridModel, or before 0.18 a MambaModel, of attention layers: Mamba's own need mamba-ssm."""
    if importlib.util.find_spec("megatron.core.models.hybrid"):
        from megatron.core.models.hybrid import hybrid_block as block
        from megatron.core.models.hybrid.hybrid_model import HybridModel as Model

        stack, parts, pattern = block.HybridStack, block.HybridStackSubmodules, "hybrid_layer_pattern"
    else:
        from megatron.core.models.mamba import MambaModel as Model
        from megatron.core.ssm import mamba_block as block

        stack, parts, pattern = block.MambaStack, block.MambaStackSubmodules, "hybrid_override_pattern"
    config = make_config(num_layers=2, **config)
    submodules = parts(attention_layer=layer_spec(config))
    submodules.final_norm = block.TENorm = Norm
    torch.manual_seed(seed)
    model = Model(
        config,
        ModuleSpec(stack, submodules=submodules),
        vocab_size=VOCAB,
        max_sequence_length=MAX_LENGTH,
        share_embeddings_and_output_weights=tied,
        **{pattern: "**"},
    )
    return model.to(rank_device())


def wrap(model, **ddp):
    """Wrap a chunk as a trainer does: Float16Module for half precision, then DDP with these settings."""
    config = model.config
    if config.bf16 or config.fp16:
        model = Float16Module(config, model)
    ddp_config = DistributedDataParallelConfig(**{"grad_reduce_in_fp32": True} | ddp)
    return DistributedDataParallel(config, ddp_config, model)


@contextlib.contextmanager
def watch_linear_layers(watch):
    """Shows `watch` the arguments of every real ColumnParallelLinear forward. logitless takes it for Megatron's."""
    real, is_foreign = tensor_parallel.ColumnParallelLinear.forward, _reasons._is_foreign

    def watched(*args, **kwargs):
        watch(*args, **kwargs)
        return real(*args, **kwargs)

    with (
        mock.patch.object(tensor_parallel.ColumnParallelLinear, "forward", watched),
        mock.patch.object(
            _reasons, "_is_foreign", lambda function: is_foreign(real if function is watched else function)
        ),
    ):
        yield


@contextlib.contextmanager
def real_head_calls():
    """Lists the calls of real output layers, each of which makes logits. No other layer is given a weight."""
    calls = []

    def watch(layer, *args, **kwargs):
        if "weight" in kwargs or len(args) > 1:
            calls.append(layer)

    with watch_linear_layers(watch):
        yield calls


def gradients(model):
    """Every gradient by parameter name, from `main_grad` under DDP."""
    found = {name: getattr(p, "main_grad", p.grad) for name, p in model.named_parameters()}
    return {name: grad.detach().float().clone() for name, grad in found.items() if grad is not None}
