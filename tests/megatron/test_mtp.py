"""Multi-token prediction: every head is fused, with stock's loss, metrics and gradients."""

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

from logitless.megatron import patch
from tests.megatron import checks as checks
from tests.megatron import models as models

COMMON_IDS = (0, 50)  # one in each half of the vocabulary

# What each launcher sets that bears on the head or its gradient. All three fuse gradient accumulation.
MEGATRON_LM = {"dtype": torch.bfloat16, "deallocate_pipeline_outputs": True}
BRIDGE = MEGATRON_LM | {
    "cross_entropy_loss_fusion": True,
    "ddp": {"use_distributed_optimizer": True, "overlap_grad_reduce": True},
}
VERL = {"dtype": torch.bfloat16, "variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall"}


def take_metrics():
    found = {name: x.clone() for name, x in MTPLossLoggingHelper.tracker.items() if torch.is_tensor(x)}
    MTPLossLoggingHelper.tracker.clear()
    return found


def favor_common_ids(model):
    """Makes them win often, so that the acceptance metric is not 0."""
    weight = model.output_layer.weight
    weight = model.shared_embedding_or_output_weight() if weight is None else weight
    first = models.mpu.get_tensor_model_parallel_rank() * len(weight)
    weight.data[[i - first for i in COMMON_IDS if 0 <= i - first < len(weight)]] *= 8


def return_main_logits(model, labels):
    """Stock cannot give both its logits and the MTP loss, so let its main loss be the logits."""
    real = model.compute_language_model_loss
    model.compute_language_model_loss = lambda given, logits: (
        logits.transpose(0, 1) if given is labels else real(given, logits)
    )


def compare_with_stock(mode, reason=None, **config):
    config = {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 0.5} | config
    batch = checks.make_batch()
    batch.kwargs["loss_mask"] = batch.mask.float()
    batch.labels = batch.labels % 2 * COMMON_IDS[1]

    def prepare_stock(model):
        favor_common_ids(model)
        if mode != "patch":
            return_main_logits(model, batch.labels)

    # With the fusion, stock up to 0.19 loses the gradient that MTP gives a tied embedding on a later pipeline stage.
    stock = checks.build_chunks(prepare=prepare_stock, **config | {"gradient_accumulation_fusion": False})
    fused = checks.build_chunks(prepare=favor_common_ids, **config)
    take_metrics()
    with_labels = type(batch)(**vars(batch) | {"kwargs": batch.kwargs | {"labels": batch.labels}})
    expected = checks.schedule_step(stock, mode, False, [batch if mode == "patch" else with_labels] * 2)
    expected |= take_metrics()
    assert all(x.any() for name, x in expected.items() if "correct" in name or ".mtp." in name)
    patch(fused)
    with checks.no_logits() if reason is None else pytest.warns(UserWarning, match=reason):
        actual = checks.schedule_step(fused, mode, True, [batch] * 2) | take_metrics()
    checks.assert_same(actual, expected, config.get("dtype", torch.float32))


@pytest.mark.parametrize("mode", checks.MODES)
@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_accumulation_fusion": False},
        {"tp": 2, "sequence_parallel": True, "tied": True},
        {"pp": 2, "tied": True, "mtp_num_layers": 1},  # the head and MTP's embedding both add into one main_grad
    ],
    ids=["tp 1", "tp sp tied", "pp tied"],
)
def test_equals_stock(settings, mode):
    checks.on_ranks(compare_with_stock, mode, **settings)


@pytest.mark.parametrize(
    ("launcher", "mode"),
    [(MEGATRON_LM, "patch"), (BRIDGE, "patch"), (VERL, "logprobs")],
    ids=["Megatron-LM", "Megatron-Bridge", "verl"],
)
def test_a_tied_pipeline_as_each_launcher_configures_it(launcher, mode):
    checks.on_ranks(compare_with_stock, mode, pp=2, tied=True, mtp_num_layers=1, **launcher)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"use_mup": True, "mup_base_hidden_size": 12}, None),
        ({"mtp_detach_heads": True}, None),
        ({"mtp_loss_early_backward": True}, None),
        ({"mtp_kl_loss_weight": 0.5}, "mtp_kl_loss_weight"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_variants(config, reason):
    checks.skip_without(*config)
    for mode in checks.MODES[:2]:
        checks.on_ranks(compare_with_stock, mode, reason, **config)
