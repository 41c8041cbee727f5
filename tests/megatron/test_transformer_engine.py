"""Fused equals stock with Transformer Engine's layers. These run wherever there is a GPU and it is installed."""

import pytest
import torch

pytest.importorskip("megatron.core")
pytest.importorskip("transformer_engine.pytorch")

from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec, get_gpt_mtp_block_spec

from logitless.megatron import patch
from tests.megatron import checks, models, test_models, test_mtp

pytestmark = pytest.mark.gpu

SP = {"sequence_parallel": True}
PACKED = {"packed": True}
MOE = {"num_moe_experts": 4, "moe_aux_loss_coeff": 0.1, "moe_token_dispatcher_type": "alltoall"}

# name: (parallel layout, model). Gradient accumulation is fused unless a case turns it off.
CASES = {
    "padded": ({}, {}),
    "packed": ({}, PACKED),
    "tied": ({}, {"tied": True}),
    "no accumulation fusion": ({}, {"gradient_accumulation_fusion": False}),
    "tp sp padded": ({"tp": 2}, SP),
    "tp sp packed tied": ({"tp": 2}, {"tied": True, **SP, **PACKED}),
    "cp padded": ({"cp": 2}, {}),
    "cp packed": ({"cp": 2}, PACKED),
    "moe": ({}, MOE),
    "moe ep": ({"dp": 2, "ep": 2}, MOE),
    "its cross entropy": ({"tp": 2}, {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te", **SP}),
}


def build(*, tied=False, vp_stage=None, **config):
    if models.has_option("transformer_impl"):
        config["transformer_impl"] = "transformer_engine"
    sizes = {"hidden_size": 128, "ffn_hidden_size": 128, "init_method_std": 0.1}  # its attention needs wider heads
    config = models.make_config(**sizes | config)
    spec = get_gpt_layer_with_transformer_engine_spec(num_experts=config.num_moe_experts, moe_grouped_gemm=False)
    torch.manual_seed(models.mpu.get_pipeline_model_parallel_rank())
    models.tensor_parallel.model_parallel_cuda_manual_seed(0)  # so that two calls give the same weights
    model = GPTModel(
        config,
        spec,
        models.VOCAB,
        models.MAX_LENGTH,
        share_embeddings_and_output_weights=tied,
        position_embedding_type="rope",
        mtp_block_spec=get_gpt_mtp_block_spec(config, spec, True) if config.mtp_num_layers else None,
        **models.stage(vp_stage),
    )
    return model.cuda()


@pytest.mark.parametrize("mode", checks.MODES)
@pytest.mark.parametrize("case", CASES)
def test_equals_stock(case, mode):
    layout, settings = CASES[case]
    checks.on_ranks(test_models.compare_with_stock, mode, build=build, dtype=torch.bfloat16, **layout, **settings)


@pytest.mark.parametrize("mode", checks.MODES)
@pytest.mark.parametrize(
    "settings", [{}, {"tp": 2, "tied": True, **SP}, {"pp": 2, "tied": True}], ids=["tp 1", "tp sp tied", "pp tied"]
)
def test_multi_token_prediction(settings, mode):
    checks.on_ranks(test_mtp.compare_with_stock, mode, build=build, dtype=torch.bfloat16, mtp_num_layers=1, **settings)


def compare_fp8_layers(mode):
    """An fp8 backward turns any last bit into a step of 25%. Below the head, the yardstick is thus fp8's own error."""
    batches, fp8 = [checks.make_batch(seed) for seed in range(2)], {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
    bf16, stock, fused = (checks.build_chunks(build, dtype=torch.bfloat16, **config) for config in ({}, fp8, fp8))
    in_bf16, expected = (checks.schedule_step(chunks, mode, False, batches) for chunks in (bf16, stock))
    assert patch(fused)[0].status == "fused"
    with checks.no_logits():
        actual = checks.schedule_step(fused, mode, True, batches)
    below = [name for name in expected if ".decoder.layers." in name or ".embedding." in name]
    for name in below:
        assert (actual.pop(name) - expected[name]).norm() < (in_bf16[name] - expected.pop(name)).norm(), name
    assert below and any("output_layer" in name for name in expected) and any("final_" in name for name in expected)
    checks.assert_same(actual, expected, torch.bfloat16)


@pytest.mark.parametrize("mode", checks.MODES)
def test_fp8_layers(mode):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("fp8 needs an Ada or Hopper GPU")
    checks.on_ranks(compare_fp8_layers, mode)


def compare_fp8_output_head():
    config = {"dtype": torch.bfloat16, "fp8": "e4m3", "fp8_recipe": "mxfp8", "fp8_output_proj": True}
    batches = [checks.make_batch(packed=True)]
    expected = checks.schedule_step(checks.build_chunks(build, **config), "patch", False, batches)
    chunks = checks.build_chunks(build, **config)
    assert patch(chunks)[0].status == "unfused"
    with pytest.warns(UserWarning, match="computes its own logits"):
        checks.assert_same(checks.schedule_step(chunks, "patch", True, batches), expected, torch.bfloat16)


def test_the_fp8_output_head_takes_the_fallback():
    checks.skip_without("fp8_output_proj")
    if torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("MXFP8 needs a Blackwell GPU")
    checks.on_ranks(compare_fp8_output_head)
