"""Each trainer equals stock on two ranks too."""

import contextlib
import os
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

pytest.importorskip("trl")

from transformers.integrations.deepspeed import unset_hf_deepspeed_config  # noqa: E402

from tests.adapters.trl.trainers import ON_GPU, assert_equals_stock  # noqa: E402
from tests.support import ranks  # noqa: E402
from tests.support.no_gpu import accelerate as no_gpu  # noqa: E402

ranks.PRELOAD.append("tests.adapters.trl.trainers")

FSDP = {"fsdp": "full_shard auto_wrap"}
SHARDING = {
    "fsdp1": FSDP | {"fsdp_config": {"version": 1, "sync_module_states": ON_GPU}},
    "fsdp2": FSDP | {"fsdp_config": {"version": 2}},
    "zero3": {
        "deepspeed": {
            "zero_optimization": {
                "stage": 3,
                "param_persistence_threshold": 0,  # or parameters as small as these would stay gathered
                "prefetch_bucket_size": 0,
                "reduce_bucket_size": 10_000,  # the default takes 2 GB
            },
            "zero_allow_untested_optimizer": True,
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
        }
    },
}


def on_a_rank(kind, family, sharding=None):
    with (
        no_gpu.installed() if sharding else contextlib.nullcontext(),
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2"),  # as torchrun sets it
    ):
        settings = SHARDING[sharding] | {"use_cpu": False} if sharding else {}
        gradients = assert_equals_stock(kind, family=family, **settings).gradients
    unset_hf_deepspeed_config()
    return gradients


@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO", "GRPO", "RLOO", "Distillation"])
def test_ddp(kind):
    torch.testing.assert_close(*ranks.run_ranks(2, on_a_rank, kind, "llama"), atol=0, rtol=0)


@pytest.mark.parametrize(
    "sharding, kind, family",
    [
        ("fsdp1", "DPO", "phi"),
        ("fsdp2", "GRPO", "qwen3"),
        ("fsdp2", "Distillation", "phi"),
        ("zero3", "SFT", "phi"),
        ("zero3", "DPO", "qwen3"),
        ("zero3", "Distillation", "phi"),
    ],
)
def test_sharded(sharding, kind, family):
    """phi's head has a weight and a bias of its own, and qwen3's is tied."""
    if sharding == "zero3" and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    ranks.run_ranks(2, on_a_rank, kind, family, sharding)
