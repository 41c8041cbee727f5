"""slime is not on PyPI: these run when its source is importable, with the Megatron-LM that it pins and patches."""

import functools
import importlib.util
import logging
import sys
from argparse import Namespace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

if importlib.util.find_spec("slime") is None:
    pytest.skip("needs slime", allow_module_level=True)

from slime.backends.megatron_utils.model_provider import LinearForLastLayer
from slime.utils import reloadable_process_group

from logitless.adapters import slime as adapter
from logitless.adapters.slime import _score, _top_p
from logitless.megatron import DeferredLogits
from tests.adapters.later import rewritten
from tests.adapters.slime import steps
from tests.megatron import checks, models
from tests.support.ranks import rank_device

OPTIONS = {"skip_mass": 0.01, "tolerance": 0.02, "memory_budget": 0}
TOP_P = {"rollout_top_p": 0.9}
MTP = {"enable_mtp_training": True}


def custom_loss(name):
    return {"loss_type": "custom_loss", "custom_loss_function_path": f"{steps.__name__}.{name}"}


# name: (slime's arguments, the parallel layout and the model)
FUSED = {
    "grpo": ({}, {}),
    "bf16 tied": ({}, {"dtype": torch.bfloat16, "tied": True}),
    "entropy as a metric": ({"entropy_coef": 0.0, "use_rollout_entropy": False}, {}),
    "sft": ({"loss_type": "sft_loss", "calculate_per_token_loss": True}, {}),
    "recomputed loss": ({"recompute_loss_function": True}, {}),
    "custom loss": (custom_loss("loss_of_log_probs"), {}),
    "recomputed custom loss": (custom_loss("loss_of_log_probs") | {"recompute_loss_function": True}, {}),
    "top-p": (TOP_P, {}),
    "top-p without entropy": (TOP_P | {"use_rollout_entropy": False}, {}),
    "mtp": (MTP, {"mtp_num_layers": 1}),
    "tp sp top-p": (TOP_P, {"tp": 2, "sequence_parallel": True}),
    "tp mtp tied": (MTP, {"tp": 2, "mtp_num_layers": 2, "tied": True}),
    "cp gspo": ({"advantage_estimator": "gspo"}, {"cp": 2}),
    "cp sft": ({"loss_type": "sft_loss"}, {"cp": 2}),
    # Megatron's MTP loss is 0 / 0 on a rank without response tokens.
    "cp top-p mtp": (TOP_P | MTP, {"cp": 2, "mtp_num_layers": 1, "micro_batches": [[0, 1, 3], [2, 4]]}),
    "allgather cp top-p": (TOP_P | {"allgather_cp": True}, {"cp": 2}),
    "pp tied": ({}, {"pp": 2, "tied": True}),
    "tp sp cp": (TOP_P, {"tp": 2, "cp": 2, "sequence_parallel": True}),
}


@pytest.mark.parametrize("case", FUSED)
def test_equals_stock_without_logits(case):
    args, settings = FUSED[case]
    assert all(found == (0, []) for found in checks.on_ranks(steps.compare, args, **settings))


def compare_with_narrow_calls():
    with mock.patch.object(_top_p, "MAX_IDS", 5):
        return steps.compare(TOP_P)


def test_a_nucleus_wider_than_one_call_takes_stays_fused():
    assert checks.on_ranks(compare_with_narrow_calls) == [(0, [])]


def compare_with_reloadable_groups():
    def wrap_group(model):
        group = model.output_layer.tp_group
        model.output_layer.tp_group = reloadable_process_group.ReloadableProcessGroup(group, [0, 1])

    enough_memory = mock.patch.object(reloadable_process_group, "available_memory", lambda: {"free_GB": 80})
    with mock.patch.dict(vars(dist)), mock.patch.dict(reloadable_process_group.old_new_group_dict), enough_memory:
        reloadable_process_group.monkey_patch_torch_dist()
        return steps.compare(prepare=wrap_group, sequence_parallel=True)


def test_slimes_reloadable_process_groups():
    assert checks.on_ranks(compare_with_reloadable_groups, tp=2) == [(0, [])] * 2


def hook_the_head(model):
    model.output_layer.register_forward_hook(lambda layer, args, output: (output[0].sin(), None))


@pytest.mark.parametrize(
    ("args", "config", "head_calls", "reason"),
    [
        (custom_loss("loss_of_logits"), {}, 3, "reads or changes them"),
        (custom_loss("loss_of_logits") | {"recompute_loss_function": True}, {}, 3, "reads or changes them"),
        ({"overlap_moe_expert_parallel_comm": True}, {}, 6, "--overlap-moe-expert-parallel-comm"),
        (TOP_P, {"prepare": hook_the_head}, 6, "hooks"),
    ],
)
def test_steps_that_need_logits_get_them(args, config, head_calls, reason):
    [(calls, [warning])] = checks.on_ranks(steps.compare, args, **config)
    assert calls == head_calls and reason in warning


POLICY_LOSS = {
    "loss_type": "custom_loss",
    "custom_loss_function_path": f"{steps.slime_loss.__name__}.policy_loss_function",
}


@pytest.mark.parametrize(
    ("args", "head_calls"),
    [
        pytest.param({}, (0, 0), id="gspo"),
        pytest.param(TOP_P, (0, 0), id="top-p"),
        pytest.param(POLICY_LOSS | {"recompute_loss_function": True}, (0, 0), id="recomputed-custom-loss"),
        pytest.param({"overlap_moe_expert_parallel_comm": True}, (6, 6), id="overlapped-moe"),
        pytest.param(custom_loss("policy_loss_before_reading_logits"), (3, 6), id="reads-logits-last"),
        pytest.param(custom_loss("policy_loss_after_reading_logits"), (3, 6), id="reads-logits-first"),
    ],
)
def test_an_on_policy_ratio_is_exactly_1(args, head_calls):
    """Once the training step has made logits, the next rollout's passes both run slime's own code."""
    found = checks.on_ranks(steps.on_policy_steps, args, interpret=not any(head_calls))
    assert found == [[(0, 0, 0, calls) for calls in head_calls]]


def compare_under_a_patched_helper():
    stock = steps.slime_loss.calculate_log_probs_and_entropy
    sharpened = functools.wraps(stock)(lambda logits, *args, **kwargs: stock(logits * 2, *args, **kwargs))
    with mock.patch.object(steps.slime_loss, "calculate_log_probs_and_entropy", sharpened):
        return steps.compare()


def compare_under_another_patch():
    stock = steps.slime_loss.get_log_probs_and_entropy
    sharpened = functools.wraps(stock)(lambda logits, **kwargs: stock(logits * 2, **kwargs))
    with (
        mock.patch.object(steps.slime_loss, "get_log_probs_and_entropy", sharpened),
        mock.patch.object(steps, "get_log_probs_and_entropy", sharpened),
    ):
        return steps.compare()


@pytest.mark.parametrize("compare", [compare_under_another_patch, compare_under_a_patched_helper])
def test_someone_elses_patch_of_a_scoring_function_is_kept(compare):
    [(calls, [warning])] = checks.on_ranks(compare)
    assert calls == 6 and "log_probs_and_entropy has been replaced" in warning


def compare_with_a_new_argument(scale):
    """A later slime passes its scoring function a scale, which is 1 by default."""
    scorer, first = steps.slime_loss.get_log_probs_and_entropy, "with_entropy: bool = False,"
    with (
        rewritten(scorer, {first: f"{first} scale=1.0,", "logits.squeeze(0)": "logits.squeeze(0) * scale"}),
        rewritten(steps.slime_loss.policy_loss_function, {"with_entropy=True,": f"with_entropy=True, scale={scale},"}),
    ):
        return steps.compare()


def test_a_call_with_an_unknown_argument_goes_to_slimes_own_code():
    assert checks.on_ranks(compare_with_a_new_argument, 1.0) == [(0, [])]
    [(calls, [warning, *_])] = checks.on_ranks(compare_with_a_new_argument, 2.0)
    assert calls == 3 and "it does not know the scale" in warning


def compare_in_sglangs_batch_invariant_mode():
    sglang_ops = SimpleNamespace(is_batch_invariant_mode_enabled=lambda: True)
    with mock.patch.dict(sys.modules, {"sglang.srt.batch_invariant_ops": sglang_ops}):
        return steps.compare()


def test_bitwise_alignment_with_the_rollout_is_kept():
    [(calls, [warning])] = checks.on_ranks(compare_in_sglangs_batch_invariant_mode)
    assert calls == 6 and "batch-invariant" in warning


def values_of_a_critic():
    def value_head(model):
        model.output_layer = LinearForLastLayer(models.HIDDEN, 1, config=model.config).to(rank_device())

    steps.no_gpu.install()
    args = Namespace(**steps.ARGS)
    model = steps.build(args, prepare=value_head)
    expected = steps.score(args, model, steps.make_rollout(), steps.slime_loss.get_values)
    with steps.adapter(args):
        actual = steps.score(args, model, steps.make_rollout(), steps.slime_loss.get_values)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_a_critic_is_left_alone():
    checks.on_ranks(values_of_a_critic)


def log_lines_and_options():
    steps.no_gpu.install()
    args = Namespace(**steps.ARGS, **{f"logitless_{name}": value for name, value in OPTIONS.items()})
    model = steps.build(args)
    _score._announce.cache_clear()
    spy = mock.patch.object(DeferredLogits, "logprobs", autospec=True, side_effect=DeferredLogits.logprobs)
    with mock.patch.object(logging.getLogger(adapter.__name__), "info") as info, steps.adapter(args), spy as calls:
        assert not info.called, "nothing has been scored yet"
        steps.score(args, model, steps.make_rollout())
    return info.call_count, {tuple(map(call.kwargs.get, OPTIONS)) for call in calls.call_args_list}


def test_it_logs_one_line_and_takes_the_options():
    assert checks.on_ranks(log_lines_and_options) == [(1, {(0.01, 0.02, 0)})]


@pytest.mark.parametrize(
    ("changes", "args", "error", "message"),
    [
        ({"_extract_per_sample": None}, {}, RuntimeError, "does not fit slime.*_extract_per_sample"),
        ({}, {"logitless_skipmass": 0.1}, TypeError, "no option logitless_skipmass here. Use logitless_skip_mass"),
        ({}, {"logitless_skip_mass": 1.5}, ValueError, "skip_mass"),
    ],
)
def test_a_refusal_changes_nothing(changes, args, error, message):
    schedule = steps.slime_model.get_forward_backward_func
    with mock.patch.dict(vars(steps.slime_loss), changes), pytest.raises(error, match=message):
        adapter.init(Namespace(**steps.ARGS, **args))
    assert steps.slime_model.get_forward_backward_func is schedule
