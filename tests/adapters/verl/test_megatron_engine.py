"""verl's Megatron engine with the adapter against verl without it: outputs, loss, metrics and gradients.

Only the ranks import verl, which is slow.
"""

import importlib
import subprocess
import sys
from functools import partial

import pytest
import torch

from tests.adapters.verl.versions import VERL, from_0_8, from_0_9, from_0_9_1, from_0_10, installed_version

if installed_version("megatron-core") >= (0, 20) and VERL <= (0, 9):
    pytest.skip("verl cannot import megatron-core 0.20 or later; install 0.19", allow_module_level=True)

from tests.megatron.checks import on_ranks  # noqa: E402
from tests.support.ranks import PRELOAD  # noqa: E402

PRELOAD += ["verl.workers.engine.megatron.transformer_impl", "verl.workers.utils.losses"]

has_mup = pytest.mark.skipif(installed_version("megatron-core") < (0, 17), reason="came with megatron-core 0.17")
layouts = pytest.mark.parametrize("thd", [True, False], ids=["thd", "bshd"])
ENTROPY = {"batch": {"calculate_entropy": True}, "outputs": ["log_probs", "entropy"]}
SP = {"sequence_parallel": True}


def _call(name, **kwargs):
    return getattr(importlib.import_module("tests.adapters.verl.megatron_checks"), name)(**kwargs)


def check(name, layout=None, interpret=False, **kwargs):
    return on_ranks(_call, name, interpret=interpret, **layout or {}, **kwargs)[0]


compare = partial(check, "compare")


@layouts
@pytest.mark.parametrize(
    ("layout", "model"),
    [({}, {}), ({"tp": 2}, {}), ({"tp": 2, "cp": 2}, SP), ({"tp": 2, "cp": 2}, {"tied": True})],
    ids=["alone", "tp2", "tp2-sp-cp2", "tp2-cp2-tied"],
)
def test_ppo_with_a_temperature_for_each_sample(layout, model, thd):
    if VERL < (0, 8) and not thd and "cp" in layout:
        pytest.skip("verl 0.7 has no CP for BSHD")
    numbers = compare(layout, interpret=model is SP, model=model, thd=thd, **ENTROPY)
    assert {"loss", "actor/pg_loss", "actor/ppo_kl"} <= set(numbers)


def test_pipeline():
    model = SP | {"tied": True, "variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall"}
    compare({"tp": 2, "pp": 2}, model=model, **ENTROPY)


def test_bf16_under_float16_module():
    compare({"tp": 2}, model=SP | {"dtype": torch.bfloat16, "init_method_std": 0.1}, **ENTROPY)


@has_mup
def test_mup():
    compare(model={"use_mup": True, "mup_output_mult": 0.3}, **ENTROPY)


@layouts
def test_use_fused_kernels_changes_nothing(thd):
    compare({"tp": 2}, use_fused_kernels=True, thd=thd)


@from_0_8
def test_nested_batch_with_one_temperature():
    compare({"cp": 2}, batch={"kind": "nested", "temperature": 0.8})


@from_0_8
def test_old_log_probs_with_sum_pi_squared():
    batch = {"calculate_entropy": True, "calculate_sum_pi_squared": True}
    outputs = ["log_probs", "entropy", "sum_pi_squared"]
    compare({"tp": 2, "cp": 2}, scored="all", loss=None, batch=batch, outputs=outputs, use_fused_kernels=True)


def test_sft_scores_only_the_loss_mask():
    compare({"tp": 2, "cp": 2}, loss="sft", batch={"kind": "sft"}, scored="loss_mask")


@pytest.mark.parametrize(
    "settings",
    [{"loss": "own"}, {"loss": None, "batch": {"kind": "sft"}}, {"options": {"score_prompts": True}}],
    ids=["own-loss", "no-responses", "score_prompts"],
)
def test_prompts_are_scored_where_they_may_be_read(settings):
    compare(scored="all", **settings)


@from_0_8
@layouts
def test_top_k_distillation(thd):
    if VERL < (0, 9) and not thd:
        pytest.skip("verl 0.8 cannot lay out the teacher's tensors for BSHD")
    batch = {"distillation_use_topk": True, "calculate_entropy": True}
    outputs = ["distillation_losses", "student_mass", "overlap_count", "log_probs"]
    compare({"tp": 2, "cp": 2}, model=SP, loss="distill", batch=batch, outputs=outputs, thd=thd)


@from_0_9
def test_distillation_alone_returns_no_log_probs():
    batch = {"distillation_use_topk": True, "distillation_only": True}
    compare(interpret=True, loss="distill-only", batch=batch, outputs=["distillation_losses"])


@from_0_8
@layouts
def test_mtp(thd):
    numbers = compare({"tp": 2}, model=SP | {"mtp_num_layers": 1}, thd=thd, **ENTROPY)
    assert any(name.startswith("mtp_losses/") for name in numbers)


@layouts
def test_vision_language_model(thd):
    compare(vision=True, thd=thd, **ENTROPY)


@from_0_8
def test_value_model_is_left_alone():
    check("compare_value_model")


def test_head_with_lora_runs_for_real():
    check("compare_low_rank_head")


@from_0_8
def test_own_distillation_loss_gets_logits():
    batch = {"distillation_use_topk": True}
    compare(loss="own-distill", batch=batch, scored="all", outputs=["first"], warning="takes the student's logits")


@from_0_9
@pytest.mark.parametrize("before_the_adapter", [False, True])
def test_own_logits_processor_is_kept(before_the_adapter):
    check("compare_own_processor", before_the_adapter=before_the_adapter)


def test_the_options_reach_the_op():
    check("takes_options")


def test_a_later_verl_keeps_the_skipping():
    check("compare_on_a_later_verl")


@from_0_9
@pytest.mark.parametrize("name", ["argument", "engine_setting"])
def test_what_is_unknown_goes_to_verls_own_processor(name):
    check(f"compare_unknown_{name}")


@from_0_10
def test_score_centering():
    settings = {"loss": "centred", "batch": {"score_centering": True}, "outputs": ["log_probs", "sc_correction"]}
    compare({"tp": 2}, model=SP, scored="all", **settings)
    compare({"cp": 2}, pad_to_length=True, pad_to_length_bucket=64, scored="all", **settings)


@from_0_10
def test_top_k_distillation_with_a_tail():
    settings = {"loss": "distill-tail", "batch": {"distillation_use_topk": True}, "outputs": ["tail_loss"]}
    compare({"tp": 2}, model=SP, **settings)
    compare({"cp": 2}, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(ENTROPY, id="ppo", marks=from_0_9_1),
        pytest.param({"loss": "distill", "batch": {"distillation_use_topk": True}}, id="top-k", marks=from_0_10),
    ],
)
def test_pad_to_length(settings):
    compare({"cp": 2}, pad_to_length=True, pad_to_length_bucket=64, **settings)


@pytest.mark.parametrize(
    "loss", ["ppo", pytest.param("distill", marks=from_0_8), pytest.param("own-distill", marks=from_0_8)]
)
def test_an_on_policy_ratio_is_exactly_1(loss):
    check("is_on_policy", {"tp": 2}, loss=loss, flags={"distillation_use_topk": loss != "ppo"})


def test_a_wrapper_of_verls_loss_gets_every_token():
    check("compare_wrapped_loss")


@pytest.mark.parametrize(("layout", "model"), [({}, {}), ({"tp": 2}, SP)], ids=["alone", "tp2-sp"])
def test_a_head_that_falls_back_keeps_verls_kernel(layout, model):
    check("compare_recorded_logits", layout, verls_kernel=True, model=model)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"use_fused_kernels": False}, id="not-asked-for"),
        pytest.param({"layout": {"tp": 2}}, id="tp2-without-sp"),
        pytest.param({"thd": False}, id="bshd"),
        pytest.param({"liger": True}, id="liger"),
        pytest.param({"batch": {}}, id="a-temperature-for-each-sample"),
        pytest.param({"batch": {"temperature": 0.7, "calculate_sum_pi_squared": True}}, id="sum", marks=from_0_8),
        pytest.param({"model": {"use_mup": True, "mup_output_mult": 0.3}}, id="mup", marks=has_mup),
    ],
)
def test_a_head_that_falls_back_makes_logits_where_verls_kernel_would_be_wrong(settings):
    check("compare_recorded_logits", verls_kernel=False, **settings)


def test_batch_invariant_mode_gets_logits_and_not_verls_kernel():
    check("compare_batch_invariant_mode")


def test_a_step_that_bypasses_the_seam_is_an_error():
    check("refuses_a_step_that_bypasses_the_seam")


@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_linear_cross_entropy_leaves_dh_to_its_caller(sequence_parallel):
    check("kernel_leaves_dh_partial", {"tp": 2}, sequence_parallel=sequence_parallel)


@pytest.mark.gpu
def test_linear_cross_entropy_matches_verls_kernel():
    check("matches_verls_kernel")


WORKER = """
import pickle, sys
pickle.loads(sys.stdin.buffer.read())
assert "logitless.adapters.verl" in sys.modules
assert "megatron.core" not in sys.modules, "a process that does not train must not pay for Megatron"

from verl.workers.engine.megatron import MegatronEngineWithLMHead
print(MegatronEngineWithLMHead.forward_step.__code__.co_filename)
"""


def test_a_worker_that_only_unpickles_its_config_gets_the_adapter():
    config = check("pickled_worker_config")
    worker = subprocess.run([sys.executable, "-c", WORKER], input=config, capture_output=True, timeout=300)
    assert worker.returncode == 0, worker.stderr.decode()
    assert worker.stdout.decode().strip().endswith("adapters/verl/_megatron.py")
