"""verl's real Megatron engine, configs, batches and losses round a tiny model. Import it inside a rank only.

The engine runs its own constructor, `initialize` and `forward_backward_batch`. Only the two methods that need
Megatron-Bridge and a checkpoint are replaced.
"""

import contextlib
import io
import tempfile
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from megatron.core import parallel_state as mpu
from megatron.core.distributed import finalize_model_grads
from tensordict import TensorDict
from transformers import Qwen3Config
from verl.utils import tensordict_utils as tu
from verl.workers import config as configs
from verl.workers.engine.megatron import transformer_impl
from verl.workers.engine.megatron.transformer_impl import (
    MegatronEngineWithLMHead,
    MegatronEngineWithValueHead,
)
from verl.workers.utils import losses

from tests.megatron import models as megatron_models

VOCAB = 112  # a shard of it is as wide as nothing else in the model
TOP_K = 5
PROMPTS, RESPONSES = (5, 1, 12, 3), (6, 9, 1, 4)  # the third leaves one CP rank hardly any response


def model_config(vision=False, **settings):
    """Building it imports the adapter, as in a real job."""
    hf_config = Qwen3Config(architectures=["Qwen3ForCausalLM"], **({"vision_config": {}} if vision else {}))
    with tempfile.TemporaryDirectory() as folder:
        hf_config.save_pretrained(folder)
        config = configs.HFModelConfig(
            path=folder, load_tokenizer=False, external_lib="logitless.adapters.verl", **settings
        )
    config.tokenizer = SimpleNamespace(pad_token_id=0)
    return config


def build_engine(model, config, *, stock=False, value_model=False, thd=True, use_fused_kernels=False):
    class Engine(MegatronEngineWithValueHead if value_model else MegatronEngineWithLMHead):
        def _build_tf_config(self):
            self.tf_config, self.is_value_model = model.config, value_model

        def _build_megatron_module(self):
            return [megatron_models.wrap(model)]

    if stock and not value_model:
        Engine.forward_step = Engine.forward_step.__wrapped__
    if stock:
        Engine._maybe_enable_fused_kernels = Engine._maybe_enable_fused_kernels.__wrapped__
    engine_config = configs.McoreEngineConfig(
        forward_only=True,  # so that `initialize` builds no optimizer
        use_remove_padding=thd,
        use_fused_kernels=use_fused_kernels,
        tensor_model_parallel_size=mpu.get_tensor_model_parallel_world_size(),
        context_parallel_size=mpu.get_context_parallel_world_size(),
    )
    engine = Engine(config, engine_config, None, None)
    with (
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch.object(transformer_impl, "log_gpu_memory_usage"),
    ):
        engine.initialize()
    model.config.finalize_model_grads_func = finalize_model_grads
    return engine


def loss_function(name):
    actor = configs.ActorConfig(
        strategy="megatron", rollout_n=1, ppo_micro_batch_size_per_gpu=2, entropy_coeff=0.3, use_kl_loss=True
    )
    if name in ("distill", "distill-only"):
        from verl.trainer.distillation.losses import distillation_ppo_loss

        loss = configs.DistillationLossConfig(
            loss_mode="forward_kl_topk",
            topk=TOP_K,
            use_policy_gradient=False,
            use_task_rewards=name == "distill",
            log_prob_min_clamp=-5.0 if name == "distill" else None,
        )
        distillation = configs.DistillationConfig(distillation_loss=loss)
        return partial(distillation_ppo_loss, config=actor, distillation_config=distillation)
    return {
        "ppo": partial(losses.ppo_loss, config=actor),
        "sft": partial(losses.sft_loss, config=None),
        "own": lambda model_output, data, dp_group: (model_output["log_probs"].values().mean(), {}),
        None: None,
    }[name]


def make_batch(kind="padded", temperature=(0.7, 1.0, 1.6, 0.4), **flags):
    """As the PPO trainer sends it ("padded"), its TransferQueue successor ("nested") or the SFT trainer."""
    generator = torch.Generator().manual_seed(0)
    randn = partial(torch.randn, generator=generator)
    lengths = [p + r for p, r in zip(PROMPTS, RESPONSES, strict=True)]
    ids = [torch.randint(VOCAB, (n,), generator=generator) for n in lengths]
    teacher = [randn(n, VOCAB).mul(3).log_softmax(-1).topk(TOP_K) for n in lengths]
    fields = {
        "input_ids": _nested(ids),
        "teacher_ids": _nested([top.indices.int() for top in teacher]),
        "teacher_logprobs": _nested([top.values for top in teacher]),
    }
    masks = [torch.ones(r, dtype=torch.int64) for r in RESPONSES]
    masks[1][3:6] = 0  # a tool's output
    if kind == "sft":
        masks = [torch.cat([m.new_zeros(p), m]) for p, m in zip(PROMPTS, masks, strict=True)]
        masks[1][0] = 1  # verl's shift carries this to the end of the sample before
        fields["loss_mask"] = _nested(masks)
    else:
        join = _nested if kind == "nested" else _padded
        prompts = [x[:p] for x, p in zip(ids, PROMPTS, strict=True)]
        responses = [x[p:] for x, p in zip(ids, PROMPTS, strict=True)]
        present = [
            _padded([torch.ones_like(x) for x in prompts], "left"),
            _padded([torch.ones_like(x) for x in responses]),
        ]
        fields |= {
            "prompts": _nested(prompts) if kind == "nested" else _padded(prompts, "left"),
            "responses": join(responses),
            "attention_mask": torch.cat(present, 1),
            "response_mask": join(masks),
            "loss_mask": join(masks),
            "advantages": join([randn(r) for r in RESPONSES]),
            "old_log_probs": join([randn(r) - 6 for r in RESPONSES]),
            "ref_log_prob": join([randn(r) - 6 for r in RESPONSES]),
        }
    batch = TensorDict(fields, batch_size=len(ids))
    if isinstance(temperature, tuple):
        batch["temperature"] = torch.tensor(temperature)
    else:
        flags["temperature"] = temperature
    tu.assign_non_tensor(batch, use_dynamic_bsz=False, micro_batch_size_per_gpu=2, global_batch_size=len(ids), **flags)
    return batch


def _nested(rows):
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def _padded(rows, side="right"):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
