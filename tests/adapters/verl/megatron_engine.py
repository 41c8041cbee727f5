"""verl's real Megatron engine and configs round a tiny model. Import it inside a rank only.

The engine runs its own constructor, `initialize` and `forward_backward_batch`. Only the two methods that need
Megatron-Bridge and a checkpoint are replaced.
"""

import contextlib
import io
import tempfile
from types import SimpleNamespace
from unittest import mock

from megatron.core import parallel_state as mpu
from megatron.core.distributed import finalize_model_grads
from transformers import Qwen3Config
from verl.workers import config as configs
from verl.workers.engine.megatron import transformer_impl
from verl.workers.engine.megatron.transformer_impl import (
    MegatronEngineWithLMHead,
    MegatronEngineWithValueHead,
)

from tests.megatron import models as megatron_models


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


def build_engine(model, config, *, stock=False, value_model=False, thd=True, use_fused_kernels=False, **more):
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
        **more,
    )
    engine = Engine(config, engine_config, None, None)
    with (
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch.object(transformer_impl, "log_gpu_memory_usage"),
    ):
        engine.initialize()
    model.config.finalize_model_grads_func = finalize_model_grads
    return engine
