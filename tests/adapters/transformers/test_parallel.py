"""Under DDP and FSDP2, two ranks with different batches get the mean of the gradients from real logits."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from tests.support.ranks import rank_device, run_ranks

pytest.importorskip("transformers")

from logitless.adapters.transformers import causal_lm_logprobs  # noqa: E402
from tests.adapters.transformers.models import (  # noqa: E402
    assert_same_gradients,
    from_logits,
    gradients,
    objective,
    padded_batch,
    tiny_model,
)


def shard(model, head_unit=None, **options):
    mesh = init_device_mesh(rank_device().type, (dist.get_world_size(),))
    for unit in [*model.model.layers, *([head_unit(model)] if head_unit else []), model]:
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, **options)
    return model


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp_find_unused": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    "ddp_static_graph": lambda model: DistributedDataParallel(model, static_graph=True),
    "fsdp_tied": shard,
    "fsdp_head_alone": lambda model: shard(model, lambda m: m.lm_head),
    "fsdp_head_with_norm": lambda model: shard(model, lambda m: [m.model.norm, m.lm_head]),
}


def compare(wrapper, falls_back):
    device = rank_device()
    model, reference = (tiny_model("gemma2", device, tie_word_embeddings="tied" in wrapper) for _ in range(2))
    if falls_back:
        for lm in (model, reference):
            lm.lm_head.register_forward_hook(lambda _, __, x: x.clamp(max=1))
    wrapped = WRAPPERS[wrapper](model)
    backend = "fused" if device.type == "cuda" else "unfused"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(3):
            batches = [padded_batch(device, seed=2 * step + rank) for rank in range(2)]
            out = causal_lm_logprobs(wrapped, batches[dist.get_rank()], backend=backend)
            got = gradients(model, objective(out.log_probs, out.entropy))
            got = {name: g.full_tensor() if isinstance(g, DTensor) else g for name, g in got.items()}
            wanted = [from_logits(reference, batch)[:2] for batch in batches]
            torch.testing.assert_close(out.log_probs.double(), wanted[dist.get_rank()][0], atol=3e-5, rtol=0)
            assert_same_gradients(got, gradients(reference, sum(objective(*each) for each in wanted) / 2))
    return sum("full logits" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_fused(wrapper):
    assert run_ranks(2, compare, wrapper, falls_back=False) == [0, 0]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp_head_alone"])
def test_fallback(wrapper):
    assert run_ranks(2, compare, wrapper, falls_back=True) == [1, 1]


def compare_mixed_precision():
    device = rank_device()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, output_dtype=torch.bfloat16)
    model = shard(tiny_model("granite", device), lambda m: m.lm_head, mp_policy=policy)
    reference, batch = tiny_model("granite", device), padded_batch(device)
    for parameter in reference.parameters():  # FSDP leaves buffers in fp32
        parameter.data = parameter.data.bfloat16()
    got, wanted = (causal_lm_logprobs(lm, batch, backend="unfused").log_probs for lm in (model, reference))
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=0)
    grads = {name: g.full_tensor() for name, g in gradients(model, got.sum()).items()}
    assert_same_gradients(grads, {name: g.float() for name, g in gradients(reference, wanted.sum()).items()})
    return got.dtype


def test_fsdp_output_dtype_does_not_round_the_result():
    assert run_ranks(2, compare_mixed_precision) == [torch.float32] * 2
