"""verl's two engines, from `forward_step` through `ppo_loss`, round a model that they did not load."""

from __future__ import annotations

import importlib
import inspect
import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._cases import Case
from .._results import OURS
from .batch import ENTROPY_BONUS, Batch
from .models import causal_lm, last_pipeline_stage
from .place import Place

if TYPE_CHECKING:
    from tensordict import TensorDict

# (batch, loss function or None) -> the loss, and verl's record of the micro-batch
ForwardStep = Callable[["TensorDict", Any], tuple[Tensor, dict[str, Any]]]


def ppo_batch(ids: Tensor, prompt: int, vocab: int, **settings: object) -> TensorDict:
    """Samples of one length, as verl's PPO trainer sends them. `settings` are the batch's further flags."""
    from tensordict import TensorDict
    from verl.utils.tensordict_utils import assign_non_tensor

    (samples, length), responses = ids.shape, ids[:, prompt:]
    positions = torch.arange(length, device=ids.device)
    fields = {
        "input_ids": torch.nested.as_nested_tensor(list(ids), layout=torch.jagged),
        "position_ids": torch.nested.as_nested_tensor([positions] * samples, layout=torch.jagged),
        "prompts": ids[:, :prompt],
        "responses": responses,
        "attention_mask": torch.ones_like(ids),
        "response_mask": torch.ones_like(responses),
        "loss_mask": torch.ones_like(responses),
        "advantages": torch.ones(responses.shape, device=ids.device),
        "old_log_probs": torch.full(responses.shape, -math.log(vocab), device=ids.device),
    }
    batch = TensorDict(fields, batch_size=samples)
    ranks = torch.distributed.get_world_size()
    assign_non_tensor(batch, calculate_entropy=True, global_batch_size=samples * ranks, **settings)
    assign_non_tensor(batch, batch_num_tokens=responses.numel() * ranks, dp_size=ranks)
    return batch


def ppo_loss(strategy: str) -> Callable[..., tuple[Tensor, dict[str, Any]]]:
    from verl.workers.config import ActorConfig
    from verl.workers.utils import losses

    actor = ActorConfig(strategy=strategy, rollout_n=1, use_dynamic_bsz=True, entropy_coeff=ENTROPY_BONUS)
    return partial(losses.ppo_loss, config=actor)


def fsdp_engine(contender: str, case: Case, batch: Batch, place: Place) -> tuple[nn.Module, Callable[[], Tensor]]:
    from verl.workers.config import FSDPEngineConfig
    from verl.workers.engine.fsdp import FSDPEngineWithLMHead

    place.start_group()
    config = FSDPEngineConfig(strategy="fsdp2")
    engine = FSDPEngineWithLMHead(_model_config(contender, batch), config, None, None)
    engine.module = causal_lm(batch, case.layers)
    forward_step = _method(contender, engine, "forward_step")
    return engine.module, _on_policy(lambda data, loss: forward_step(data, loss, loss is None), batch, "fsdp", prompt=1)


def megatron_engine(
    contender: str, case: Case, batch: Batch, place: Place, prompt: int = 1
) -> tuple[nn.Module, Callable[[], Tensor]]:
    """The contender "verl-fused" is verl with its own kernel."""
    from verl.workers.config import McoreEngineConfig
    from verl.workers.engine.megatron import MegatronEngineWithLMHead

    model, fused = last_pipeline_stage(batch, place, fused_cross_entropy=False), contender == "verl-fused"
    config = McoreEngineConfig(use_fused_kernels=fused)
    engine = MegatronEngineWithLMHead(_model_config(contender, batch), config, None, None)
    engine.module, engine.tf_config, engine.is_value_model = [model], model.config, False
    _method(contender, engine, "_maybe_enable_fused_kernels")()
    forward_step = _method(contender, engine, "forward_step")

    def forward(data: TensorDict, loss: Any) -> tuple[Tensor, dict[str, Any]]:
        postprocess = partial(engine.postprocess_micro_batch_func, forward_only=loss is None, loss_function=loss)
        output, finish = forward_step(iter([data]), model, loss, postprocess)
        return finish(output)

    return model, _on_policy(forward, batch, "megatron", prompt, use_fused_kernels=fused, num_micro_batch=1)


def _model_config(contender: str, batch: Batch) -> SimpleNamespace:
    """What the engines read of an HFModelConfig, which would need a checkpoint."""
    from verl.workers.config import MtpConfig

    if contender == OURS:
        importlib.import_module("logitless.adapters.verl")  # as external_lib does
    return SimpleNamespace(
        hf_config=SimpleNamespace(architectures=["Qwen3ForCausalLM"]),
        tokenizer=SimpleNamespace(pad_token_id=0),
        mtp=MtpConfig(),
        lora_rank=0,
        use_remove_padding=True,
        use_fused_kernels=False,
        use_liger=False,
        fused_kernel_options=batch.speed_options,
    )


def _method(contender: str, engine: object, name: str) -> Callable[..., Any]:
    """The adapter stays on once a process has imported it, so the others get the method that it wraps."""
    method = getattr(type(engine), name)
    return partial(method if contender == OURS else inspect.unwrap(method), engine)


def _on_policy(step: ForwardStep, batch: Batch, strategy: str, prompt: int, **flags: object) -> Callable[[], Tensor]:
    """With ratios and advantages of 1, PPO's loss has the gradient of the mean cross entropy and entropy bonus."""
    data, loss = ppo_batch(batch.ids, prompt, len(batch.weight), temperature=1.0, **flags), ppo_loss(strategy)
    with torch.no_grad():
        data["old_log_probs"] = step(data, None)[1]["model_output"]["log_probs"].values()[None, prompt - 1 : -1]
    return lambda: step(data, loss if torch.is_grad_enabled() else None)[0]
