"""verl's FSDP engine on two ranks, with the adapter against without it: outputs, loss, metrics and gradients.

Only the ranks import verl. They are this file's own, since verl patches Transformers, and they have no Megatron.
"""

import contextlib
import importlib
import sys
from functools import partial
from unittest import mock

import pytest
import torch

from logitless.ops import plan
from tests.adapters.verl.versions import VERL, from_0_8, from_0_9, from_0_9_1, from_0_10
from tests.support.no_gpu import verl as no_gpu
from tests.support.ranks import own_ranks

strategies = pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
layouts = pytest.mark.parametrize(
    "layout", [{}, {"use_remove_padding": False}, {"ulysses": 2}], ids=["packed", "padded", "ulysses"]
)
TOP_K, CENTRED = {"distillation_use_topk": True}, {"score_centering": True}
PAD_TO_LENGTH = {"pad_to_length": True, "pad_to_length_bucket": 64}


def _call(name, interpret=False, **kwargs):
    """A GPU runs the kernels; the CPU only with the slow `interpret`."""
    sys.modules["megatron"] = None
    no_gpu.install()
    with contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():
            from tests.support import interpreter_setup  # noqa: F401

            if not interpret:
                stack.enter_context(mock.patch.object(plan, "obstacle", lambda device: "not asked for"))
        if VERL < (0, 8) and kwargs.get("dtype") != "bf16":  # it autocasts an fp32 model to bf16 too
            stack.enter_context(mock.patch("torch.autocast", lambda *args, **kwargs: contextlib.nullcontext()))
        return getattr(importlib.import_module("tests.adapters.verl.fsdp_checks"), name)(**kwargs)


@pytest.fixture(scope="module")
def check():
    with own_ranks(2) as run:
        yield partial(run, _call)


@pytest.fixture
def compare(check):
    return partial(check, "compare")


@layouts
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@strategies
def test_ppo_with_a_temperature_for_each_sample(compare, strategy, tied, layout):
    for numbers in compare(strategy=strategy, tied=tied, **layout):
        assert {"loss", "actor/pg_loss", "actor/ppo_kl"} <= set(numbers)


@strategies
def test_the_kernels_read_the_weight_that_fsdp_gathers(compare, strategy):
    compare(strategy=strategy, ulysses=2, interpret=True)


@strategies
def test_bf16_under_autocast(compare, strategy):
    compare(strategy=strategy, dtype="bf16", batch={"temperature": 0.5})


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_use_fused_kernels_changes_nothing(compare, backend):
    compare(model="softcap", use_fused_kernels=True, fused_kernel_options={"impl_backend": backend})


@pytest.mark.parametrize(
    ("model", "tied"), [("softcap", True), ("scale", False), pytest.param("bias", False, marks=from_0_9)]
)
@strategies
def test_what_the_model_does_to_its_logits(compare, strategy, model, tied):
    compare(strategy=strategy, model=model, tied=tied)


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param({"use_no_sync_for_gradient_accumulation": False}, id="sync-each-micro-batch", marks=from_0_9_1),
        pytest.param({"reshard_after_forward": False, "use_orig_params": True}, id="zero2"),
        pytest.param({"wrap_policy": {"min_num_params": 1000}, "forward_prefetch": True}, id="head-wrapped-alone"),
    ],
)
@strategies
def test_ways_to_shard(compare, strategy, engine):
    compare(strategy=strategy, model="scale", engine=engine)


@strategies
def test_several_steps(check, strategy):
    check("trains_like_stock", strategy=strategy, model="softcap")


@from_0_8
@layouts
def test_vision_language_model(compare, layout):
    compare(model="vision", use_fused_kernels=True, **layout)


@strategies
def test_lora(check, strategy):
    check("compare_lora", strategy=strategy)


def test_lora_on_the_head_is_fused(check):
    """Under FSDP1, since verl itself cannot wrap such a head in FSDP2."""
    check("compare_lora", strategy="fsdp", target_modules=["q_proj", "lm_head"])


def test_a_hook_that_changes_the_logits_gets_them(check):
    check("compare_changed_logits")


@from_0_8
@layouts
def test_old_log_probs_with_sum_pi_squared(compare, layout):
    batch = {"calculate_sum_pi_squared": True}
    compare(scored="all", loss=None, batch=batch, outputs=["log_probs", "sum_pi_squared"], **layout)


def test_old_log_probs_skip_the_prompts_when_told_to(compare):
    compare(loss=None, fused_kernel_options={"score_prompts": False})


@strategies
def test_reference_model_offloaded_to_the_cpu(compare, strategy):
    batch = {"calculate_entropy": False, "temperature": 1.0}
    compare(
        strategy=strategy, loss=None, engine={"forward_only": True}, batch=batch, outputs=["log_probs"], scored="all"
    )


@from_0_8
def test_nested_batch_in_micro_batches_of_a_token_budget(compare):
    compare(batch={"kind": "nested", "use_dynamic_bsz": True, "max_token_len_per_gpu": 20})


@pytest.mark.parametrize("ulysses", [1, 2])
@from_0_9
def test_pad_to_length(compare, ulysses):
    """With 64 tokens a row, the second Ulysses rank has nothing but padding."""
    compare(ulysses=ulysses, engine=PAD_TO_LENGTH)


@layouts
def test_sft_scores_only_the_loss_mask(compare, layout):
    compare(scored="loss_mask", loss="sft", batch={"kind": "sft"}, **layout)


@pytest.mark.parametrize(
    "settings",
    [{"loss": "own"}, {"loss": None, "batch": {"kind": "sft"}}, {"fused_kernel_options": {"score_prompts": True}}],
    ids=["own-loss", "no-responses", "score_prompts"],
)
def test_prompts_are_scored_where_they_may_be_read(compare, settings):
    compare(scored="all", use_remove_padding=False, **settings)


@from_0_8
@layouts
def test_top_k_distillation(compare, layout):
    outputs = ["distillation_losses", "student_mass", "overlap_count", "log_probs"]
    compare(loss="distill", batch=TOP_K, outputs=outputs, **layout)


@from_0_9
def test_distillation_alone_returns_no_log_probs(compare):
    compare(loss="distill-only", batch=TOP_K | {"distillation_only": True}, outputs=["distillation_losses"])


@from_0_8
def test_own_distillation_loss_gets_logits(compare):
    compare(loss="own-distill", batch=TOP_K, scored="all", warning="takes the student's logits", fused=False)


@from_0_8
@pytest.mark.parametrize("name", ["replaced_top_k_loss", "registered_distillation_mode"])
def test_a_distillation_loss_that_is_not_verls(check, name):
    check(f"compare_{name}")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scored": "loss_mask", "loss": "sft", "batch": {"kind": "sft"}},
        pytest.param({"loss": "distill", "batch": TOP_K}, marks=from_0_8),
    ],
    ids=["ppo", "sft", "distillation"],
)
def test_a_later_verl_keeps_the_skipping(check, settings):
    check("compare_on_a_later_verl", **settings)


@pytest.mark.parametrize(
    "addition",
    [
        "policy_loss = policy_loss + model_output['log_probs'].values().mean()",
        "x = model_output['log_probs'].values().mean(); policy_loss = policy_loss + (x - x.detach())",
        "metrics['everywhere'] = model_output['entropy'].values().mean().item()",
    ],
    ids=["loss", "gradient", "metric"],
)
def test_a_loss_of_the_same_name_that_reads_prompts_gets_them(check, addition):
    check("compare_loss_that_reads_prompts", addition=addition)


@from_0_9
def test_a_tinker_client_gets_every_token(check):
    pytest.importorskip("uvicorn")  # verl's workers import it, and fastapi
    check("compare_tinker_worker")


OFFLOAD = {"model": "deep", "enable_activation_offload": True}


@from_0_9_1
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"enable_gradient_checkpointing": False},
        {"strategy": "fsdp", "engine": {"wrap_policy": {"min_num_params": 1000}}},
    ],
    ids=["fsdp2", "without-checkpointing", "fsdp"],
)
def test_activation_offload_with_a_head_that_is_sharded_alone(compare, settings):
    compare(**OFFLOAD, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"interpret": True}, id="kernels"),
        pytest.param(OFFLOAD, id="activation-offload"),
        pytest.param({"loss": "distill", "flags": TOP_K, "interpret": True}, id="top-k", marks=from_0_8),
        pytest.param({"loss": "own-distill", "flags": TOP_K}, id="own-top-k-loss", marks=from_0_8),
        pytest.param({"prepare": "log_logits_in_training"}, id="logits-read-in-training"),
    ],
)
def test_an_on_policy_ratio_is_exactly_1(check, settings):
    check("is_on_policy", **settings)


def test_a_model_that_names_no_output_layer_gets_logits(check):
    check("compare_without_output_embeddings")


@from_0_8
def test_with_tolerance_top_k_distillation_stays_on_policy(check):
    check("distils_with_tolerance", interpret=True)


def test_the_options_reach_the_op(check):
    check("takes_options")


@from_0_8
def test_value_model_is_left_alone(check):
    check("compare_value_model")


@pytest.mark.parametrize("method", ["prepare_model_outputs", "forward_step"])
def test_an_engine_with_its_own_method_keeps_verls_fused_option(check, method):
    check("leaves_an_engine_with_its_own", method=method)


@from_0_9_1
def test_another_engine_gets_a_warning_and_keeps_verls_fused_option(check):
    check("leaves_another_engine")


@pytest.mark.parametrize("name", ["unknown_setting", "unknown_engine_setting", "replaced_helper"])
def test_what_a_fused_step_would_ignore_goes_to_verls_own_code(check, name):
    check(f"compare_{name}")


@from_0_10
def test_batch_invariant_keeps_the_samplers_bits(check):
    check("has_the_samplers_bits")


@from_0_10
@layouts
def test_top_k_distillation_with_a_tail(compare, layout):
    compare(loss="distill-tail", batch=TOP_K, outputs=["distillation_losses", "tail_loss", "overlap_count"], **layout)


@from_0_10
@pytest.mark.parametrize(
    "layout",
    [{}, {"use_remove_padding": False}, {"ulysses": 2}, {"ulysses": 2, "engine": PAD_TO_LENGTH}],
    ids=["packed", "padded", "ulysses", "pad-to-length"],
)
def test_score_centering(compare, layout):
    compare(loss="centred", batch=CENTRED, scored="all", outputs=["log_probs", "sc_correction"], **layout)


@from_0_10
def test_the_speed_options_leave_a_tail_exact(check):
    check("has_an_exact_tail", loss="distill-tail", flags=TOP_K, output="tail_loss", interpret=True)
    check("has_an_exact_tail", loss="centred", flags=CENTRED, output="sc_correction", interpret=True)


@from_0_10
def test_a_patch_of_score_centering_gets_logits(check):
    check("compare_replaced_centering_helper")


@from_0_10
def test_own_score_centering_loss_gets_logits(compare):
    compare(loss="own-distill", batch=CENTRED, scored="all", warning="takes the logits", fused=False)


def test_nothing_outlives_a_step(check):
    check("holds_nothing_after_a_step")
