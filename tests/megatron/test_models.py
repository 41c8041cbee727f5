"""Fused equals stock, in outputs and in every gradient, through Megatron's own schedules and DDP."""

import pytest
import torch

pytest.importorskip("megatron.core")

from logitless.megatron import patch
from tests.megatron import checks, models

SP = {"sequence_parallel": True}
BF16 = {"dtype": torch.bfloat16}
MOE = {"num_moe_experts": 4, "moe_aux_loss_coeff": 0.1, "moe_token_dispatcher_type": "allgather"}
MUP = {"use_mup": True, "mup_base_hidden_size": 12}
OVERLAP = {"ddp": {"overlap_grad_reduce": True}}


def freeze_head(model):
    model.output_layer.weight.requires_grad_(False)


def keep_hidden_grad_partial(model):
    model.output_layer.disable_grad_reduce, model.output_layer.allreduce_dgrad = True, False


def add_bias(model):
    layer = model.output_layer
    layer.bias = torch.nn.Parameter(layer.weight.detach()[:, 0].clone())


# name: (parallel layout, model)
CASES = {
    "padded": ({}, {}),
    "packed": ({}, {"packed": True}),
    "tied": ({}, {"tied": True}),
    "tied, no accumulation fusion": ({}, {"tied": True, "gradient_accumulation_fusion": False}),
    "frozen head": ({}, {"prepare": freeze_head}),
    "mup": ({"interpret": True}, MUP),
    "bf16 tied": ({}, {"tied": True, **BF16}),
    "fp16": ({}, {"dtype": torch.float16}),
    "recompute": (
        {},
        {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    ),
    "hybrid": ({}, {"build": models.build_hybrid}),
    "tp": ({"tp": 2}, {}),
    "tp frozen head": ({"tp": 2}, {"prepare": freeze_head}),
    "tp bias": ({"tp": 2}, {"prepare": add_bias}),
    "tp disable_grad_reduce": ({"tp": 2}, {"prepare": keep_hidden_grad_partial}),
    "tp sp disable_grad_reduce": ({"tp": 2}, {"prepare": keep_hidden_grad_partial, **SP}),
    # Older versions round this loss's gradient to bf16, whatever the model's dtype.
    "tp cross_entropy_loss_fusion": ({"tp": 2}, {"cross_entropy_loss_fusion": True, **BF16}),
    "tp sp": ({"tp": 2}, SP),
    "tp sp packed tied": ({"tp": 2}, {"packed": True, "tied": True, **SP}),
    "tp sp bf16": ({"tp": 2, "interpret": True}, SP | BF16),
    "tp sp hybrid tied": ({"tp": 2}, {"build": models.build_hybrid, "tied": True, **SP}),
    "pp": ({"pp": 2}, {"deallocate_pipeline_outputs": True}),
    "pp tied": ({"pp": 2}, {"tied": True}),
    "virtual pp tied": (
        {"pp": 2, "vp": 2},
        {"tied": True, "overlap_p2p_comm": True, "batch_p2p_comm": False},
    ),
    "cp": ({"cp": 2}, {}),
    "cp packed": ({"cp": 2}, {"packed": True}),
    "dp overlap tied": ({"dp": 2}, {"tied": True, **OVERLAP}),
    "moe ep": ({"dp": 2, "ep": 2}, MOE),
    "tp sp pp tied": ({"tp": 2, "pp": 2}, {"tied": True, **SP}),
    "tp sp cp packed": ({"tp": 2, "cp": 2}, {"packed": True, **SP}),
}


def compare_with_stock(mode, packed=False, **settings):
    batches = [checks.make_batch(seed, packed) for seed in range(2)]
    expected = checks.schedule_step(checks.build_chunks(**settings), mode, False, batches)
    chunks = checks.build_chunks(**settings)
    if mode == "patch":
        statuses = [report.status for report in patch(chunks)]
        assert statuses == ["fused" if checks.is_last_stage(chunk) else "skipped" for chunk in chunks]
    with checks.no_logits():
        actual = checks.schedule_step(chunks, mode, True, batches)
    checks.assert_same(actual, expected, settings.get("dtype", torch.float32))


@pytest.mark.parametrize("mode", checks.MODES)
@pytest.mark.parametrize("case", CASES)
def test_equals_stock(case, mode):
    layout, settings = CASES[case]
    checks.skip_without(*settings.keys() & MUP.keys())
    checks.on_ranks(compare_with_stock, mode, **layout, **settings)
