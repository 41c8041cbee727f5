"""Multi-token prediction: every head is fused, with stock's loss, metrics and gradients."""

import re

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core import __version__
from megatron.core.models.gpt import GPTModel

from logitless.megatron import patch, unpatch
from logitless.ops.warn import warn_once
from tests.megatron import checks, models

ACCEPTANCE = "accept|correct|total"  # how the names of that metric begin
COMMON_IDS = (0, 50)  # one in each half of the vocabulary

# What each launcher sets that bears on the head or its gradient. All three fuse gradient accumulation.
MEGATRON_LM = {"dtype": torch.bfloat16, "deallocate_pipeline_outputs": True}
BRIDGE = MEGATRON_LM | {
    "cross_entropy_loss_fusion": True,
    "ddp": {"use_distributed_optimizer": True, "overlap_grad_reduce": True},
}
VERL = {"dtype": torch.bfloat16, "variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall"}


def favor_common_ids(model):
    """Gives them large, opposite rows. One of them then wins often, so that the acceptance metric is not 0."""
    tied = model.share_embeddings_and_output_weights
    weight = model.shared_embedding_or_output_weight() if tied else model.output_layer.weight
    first = models.mpu.get_tensor_model_parallel_rank() * len(weight)
    row = 12 * model.config.init_method_std * torch.randn(weight.shape[1], generator=torch.Generator().manual_seed(0))
    for i, sign in zip(COMMON_IDS, (1, -1), strict=True):
        if 0 <= i - first < len(weight):
            weight.data[i - first] = sign * row


def return_main_logits(model, labels):
    """Stock cannot give both its logits and the MTP loss, so let its main loss be the logits."""
    real = model.compute_language_model_loss
    model.compute_language_model_loss = lambda given, logits: (
        logits.transpose(0, 1) if given is labels else real(given, logits)
    )


def compare_with_stock(mode, reason=None, linear_loss=False, **config):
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
    if linear_loss:  # the dev branch's kernel for it needs a Blackwell GPU, so stock keeps the plain cross entropy
        config |= {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "linear"}
    fused = checks.build_chunks(prepare=favor_common_ids, **config)
    checks.take_mtp_metrics()
    with_labels = type(batch)(**vars(batch) | {"kwargs": batch.kwargs | {"labels": batch.labels}})
    expected = checks.schedule_step(stock, mode, False, [batch if mode == "patch" else with_labels] * 2)
    expected |= checks.take_mtp_metrics()
    zeros = [name for name, x in expected.items() if ("correct" in name or ".mtp." in name) and not x.any()]
    assert not zeros, zeros
    patch(fused)
    with checks.no_logits() if reason is None else pytest.warns(UserWarning, match=reason):
        actual = checks.schedule_step(fused, mode, True, [batch] * 2) | checks.take_mtp_metrics()
    if linear_loss:  # with which Megatron counts no accepted tokens
        actual, expected = ({k: x for k, x in d.items() if not re.match(ACCEPTANCE, k)} for d in (actual, expected))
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
    if launcher is BRIDGE and __version__.startswith("0.13"):
        pytest.skip("on 0.13, stock cannot overlap the gradient reduction of this model")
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


class ReadsItsMTPLogits(GPTModel):
    """Passes a copy of the labels, as an MTP head does, and then reads the logits as Megatron's metric would."""

    def forward(self, *args, labels):
        self.config.mtp_num_layers, layers = None, self.config.mtp_num_layers
        logits = super().forward(*args).transpose(0, 1).contiguous()
        self.config.mtp_num_layers = layers
        loss = self.compute_language_model_loss(labels.clone(), logits)
        return loss, self.read(logits)


def read_after_the_loss():
    # In fp32, Megatron's loss would overwrite its logits.
    model, batch = models.build_gpt(cls=ReadsItsMTPLogits, dtype=torch.float16), checks.make_batch()
    model.config.mtp_num_layers = 1
    for model.read in (lambda logits: tuple(logits.max(dim=-1)), lambda logits: torch.argmax(logits, dim=-1)):
        unpatch(model)
        _, expected = model(*batch.args, labels=batch.labels)
        patch(model)
        warn_once.cache_clear()
        with pytest.warns(UserWarning, match="reads or changes them"):
            _, actual = model(*batch.args, labels=batch.labels)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_the_largest_logit_of_an_mtp_head_is_real():
    checks.on_ranks(read_after_the_loss, tp=2)
