"""NeMo-RL is not on PyPI: these run when its source is importable, with what its Megatron worker needs."""

import dataclasses
import functools
import importlib.util
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tests.support.ranks import run_ranks

if importlib.util.find_spec("nemo_rl") is None:
    pytest.skip("needs NeMo-RL", allow_module_level=True)

from nemo_rl.distributed import model_utils

from logitless.adapters.nemo_rl import _step
from logitless.megatron import DeferredLogits
from tests.adapters.later import rewritten
from tests.adapters.nemo_rl import steps
from tests.megatron import models

OPTIONS = {"skip_mass": 0.01, "tolerance": 0.02, "memory_budget": 0}
TP, CP = {"tp": 2}, {"cp": 2}
FUSED = {
    "padded": (1, {}),
    "padded_chunked_tied": (1, {"chunk_size": 4, "tied": True}),
    "packed": (1, {"packing": "loop"}),
    "sft": (1, {"packing": "fuse_loss", "loss": "sft"}),
    "gspo": (1, {"packing": "loop", "loss": "gspo"}),
    "dpo": (1, {"loss": "dpo"}),
    "loss_that_reads_prompts": (1, {"packing": "loop", "loss": "custom"}),
    "top_k": (1, {"sampling": {"top_k": 40}}),
    "top_k_and_top_p": (1, {"packing": "loop", "sampling": {"top_k": 60, "top_p": 0.98}, "chunk_size": 4}),
    "omni_wrapper": (1, {"prepare": functools.partial(steps.Wrapper, "thinker")}),
    "tp": (2, {"layout": TP}),
    "tp_sp_packed": (2, {"layout": TP, "sequence_parallel": True, "packing": "loop"}),
    "tp_top_k": (2, {"layout": TP, "packing": "fuse_loss", "sampling": {"top_k": 60, "top_p": 0.98}}),
    "cp": (2, {"layout": CP, "packing": "loop"}),
    "cp_fuse_loss": (2, {"layout": CP, "packing": "fuse_loss"}),
    "cp_delegated": (2, {"layout": CP, "packing": "delegated"}),
    "pp": (2, {"layout": {"pp": 2}, "packing": "loop"}),
    "tp_sp_cp": (4, {"layout": TP | CP, "sequence_parallel": True, "packing": "loop", "tied": True}),
}


@pytest.mark.parametrize("case", FUSED)
def test_equals_stock_without_logits(case):
    ranks, options = FUSED[case]
    assert run_ranks(ranks, steps.compare, **options) == [(0, [])] * ranks


@pytest.mark.parametrize(
    "options, head_calls, reason",
    [
        ({"sampling": {"top_p": 0.98}}, 4, "top_p=0.98 with top_k=None"),
        ({"loss": "logit"}, 2, "LogitLoss"),
        ({"prepare": functools.partial(steps.Wrapper, "text_tower")}, 4, "text_tower"),
    ],
)
def test_steps_that_need_logits_get_them(options, head_calls, reason):
    [(calls, [warning])] = run_ranks(1, steps.compare, **options)
    assert calls == head_calls and reason in warning


def test_a_step_that_falls_back_divides_only_the_logits_by_the_temperature():
    """As the fused log-prob pass before it does. Stock also divides the hidden states between pipeline stages."""
    found = run_ranks(2, steps.compare, layout={"pp": 2}, loss="logit")
    assert [calls for calls, _ in found] == [0, 2]


def on_policy_passes(sampling, draft):
    """The reference's log-probs, the old ones and a training step, from the same weights."""
    models.init_parallel()
    model, (data, _) = models.wrap(models.build_gpt(dtype=torch.bfloat16)), steps.make_data()
    config = {"generation": sampling, "draft": {"enabled": draft}}
    plain, sampling = (steps.TrainingSamplingParams(temperature=0.7, **given) for given in ({}, sampling))
    with steps.adapter(config), models.real_head_calls() as calls:
        data["reference_policy_logprobs"] = steps.run(model, data, "loop", plain)
        data["prev_logprobs"] = steps.run(model, data, "loop", sampling)
        metrics = steps.run(model, data, "loop", sampling, steps.LOSSES["grpo"]())
    return {(x["probs_ratio_min"], x["probs_ratio_max"], x["kl_penalty"]) for x in metrics}, len(calls)


@pytest.mark.parametrize(
    "sampling, draft, head_calls",
    [({}, False, 0), ({"top_k": 60, "top_p": 0.98}, False, 0), ({"top_p": 0.98}, False, 6), ({}, True, 6)],
    ids=["plain", "top-k", "top-p", "draft"],
)
def test_an_on_policy_ratio_is_exactly_1(sampling, draft, head_calls):
    assert run_ranks(1, on_policy_passes, sampling, draft) == [({(1, 1, 0)}, head_calls)]


@dataclasses.dataclass
class LaterSampling(steps.TrainingSamplingParams):
    min_p: float = 0.0


def compare_on_a_later_release(min_p=0.0, new_parameter=False):
    last = "inference_only: bool = False,"
    with (
        mock.patch.object(steps, "TrainingSamplingParams", LaterSampling),
        rewritten(model_utils.DistributedLogprob.forward, {last: last + " softcap=None," * new_parameter}),
    ):
        return steps.compare(sampling={"min_p": min_p})


def test_an_unknown_argument_goes_to_nemo_rls_own_code():
    assert run_ranks(1, compare_on_a_later_release) == [(0, [])]
    for change, name in (({"min_p": 0.1}, "min_p"), ({"new_parameter": True}, "softcap")):
        [(calls, [warning])] = run_ranks(1, compare_on_a_later_release, **change)
        assert calls == 4 and f"it does not know the {name}" in warning


def train_with_overlapped_gather():
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    models.init_parallel()
    weights = []
    for mode in (steps.stock, steps.adapter):
        overlap = {
            "use_distributed_optimizer": True,
            "overlap_grad_reduce": True,
            "overlap_param_gather": True,
        }
        model = models.wrap(models.build_gpt(), bucket_size=1, **overlap)  # the head has its own bucket
        model.config.no_sync_func = model.no_sync
        config = OptimizerConfig(lr=0.05, adam_eps=1e-3, use_distributed_optimizer=True, overlap_param_gather=True)
        optimizer = get_megatron_optimizer(config, [model])
        with mode():
            for _ in range(3):
                model.zero_grad_buffer()
                optimizer.zero_grad()
                steps.run(model, steps.make_data()[0], "loop", None, steps.LOSSES["sft"]())
                model.finish_grad_sync()
                optimizer.step()
        model.disable_forward_pre_hook()
        weights.append([parameter.detach().clone() for parameter in model.parameters()])
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    return (weights[0][-1] - models.build_gpt().output_layer.weight).abs().max().item()


def test_overlap_param_gather():
    assert min(run_ranks(2, train_with_overlapped_gather)) > 0.05  # the head did move


def loss_at_a_low_temperature():
    models.init_parallel()
    model, (data, _) = models.wrap(models.build_gpt()), steps.make_data()
    sampling = steps.TrainingSamplingParams(temperature=0.02)
    with steps.adapter():
        data["prev_logprobs"] = data["reference_policy_logprobs"] = steps.run(model, data, None, sampling)
        metrics = steps.run(model, data, None, sampling, steps.LOSSES["grpo"]())
    assert (data["prev_logprobs"] * (1 - data["token_mask"])).min() < -100
    return torch.stack([grad.sum() for grad in models.gradients(model).values()]).sum() + metrics[0]["loss"]


def test_skipped_prompt_tokens_do_not_overflow_the_ratio():
    assert run_ranks(1, loss_at_a_low_temperature)[0].isfinite()


def log_lines_and_options(config=None):
    models.init_parallel()
    model, (data, _) = models.wrap(models.build_gpt()), steps.make_data()
    _step._announce.cache_clear()
    spy = mock.patch.object(DeferredLogits, "logprobs", autospec=True, side_effect=DeferredLogits.logprobs)
    with mock.patch.object(_step._logger, "info") as info, steps.adapter(config, **OPTIONS), spy as calls:
        assert not info.called, "nothing has been scored yet"
        steps.run(model, data, None, None, steps.LOSSES["sft"]())
    return info.call_count, {tuple(map(call.kwargs.get, OPTIONS)) for call in calls.call_args_list}


def test_it_logs_one_line_and_takes_the_options():
    assert run_ranks(1, log_lines_and_options) == [(1, {(0.01, 0.02, 0)})]


def test_a_job_that_samples_with_top_k_is_exact_in_the_passes_without_it_too():
    assert run_ranks(1, log_lines_and_options, {"generation": {"top_k": 40}}) == [(1, {(0.01, None, 0)})]


def test_skip_mass_travels_from_enable_to_the_worker(monkeypatch):
    from logitless.adapters import nemo_rl as adapter
    from logitless.adapters.nemo_rl import _worker as worker

    monkeypatch.setattr(adapter.lm_policy, "resolve_policy_worker_cls", adapter.lm_policy.resolve_policy_worker_cls)
    monkeypatch.setattr(worker.MegatronPolicyWorkerImpl, "__init__", lambda *_, **__: None)
    monkeypatch.setattr(worker, "activate", activate := mock.Mock())
    with pytest.raises(ValueError, match="skip_mass"):
        adapter.enable(skip_mass=1.0)
    adapter.enable(skip_mass=0.01)
    config = {"megatron_cfg": {}}
    assert adapter.lm_policy.resolve_policy_worker_cls(adapter._STOCK_WORKER, config) == adapter.WORKER
    worker.LogitlessPolicyWorkerImpl(config)
    activate.assert_called_once_with({"megatron_cfg": {"logitless_skip_mass": 0.01}})


def score_with_a_changed_nemo_rl(change):
    models.init_parallel()
    model, (data, _) = models.build_gpt(), steps.make_data()
    real = steps.train.from_parallel_logits_to_logprobs
    changed = {
        "targets differ": lambda logits, target, **kwargs: real(logits, target.roll(1, 1), **kwargs),
        "through none of": lambda logits, **_: logits.log_softmax(-1)[:, 1:, 0],
    }[change]
    refused = pytest.raises(RuntimeError, match=f"does not fit NeMo-RL.*{change}")
    with (
        steps.adapter(),
        mock.patch.object(steps.train, "from_parallel_logits_to_logprobs", changed),
        refused,
    ):
        steps.run(model, data, None, None)
    return issubclass(model_utils.DistributedLogprob, torch.autograd.Function)


@pytest.mark.parametrize("change", ["targets differ", "through none of"])
def test_a_changed_convention_is_an_error(change):
    if change == "targets differ" and torch.cuda.is_available():
        pytest.skip("a device assertion ends the process")
    assert run_ranks(1, score_with_a_changed_nemo_rl, change) == [True]


def test_a_missing_seam_is_an_error_at_once(monkeypatch):
    monkeypatch.delattr(model_utils, "ChunkedDistributedLogprob")
    with pytest.raises(RuntimeError, match="it needs .*model_utils.ChunkedDistributedLogprob"):
        _step.activate({"megatron_cfg": {}})


def test_the_worker_activates_the_adapter_and_refuses_the_builtin_fused_path(monkeypatch):
    from logitless.adapters.nemo_rl import WORKER
    from logitless.adapters.nemo_rl import _worker as worker

    module, name = WORKER.rsplit(".", 1)
    assert hasattr(getattr(sys.modules[module], name), "configure_worker")  # as NeMo-RL's builder looks it up
    step = steps.train.forward_with_post_processing_fn
    monkeypatch.setattr(steps.train, "forward_with_post_processing_fn", step)
    monkeypatch.setattr(worker.MegatronPolicyWorkerImpl, "__init__", lambda *_, **__: None)
    with pytest.raises(ValueError, match="use_fused_linear_logprobs is true"):
        worker.LogitlessPolicyWorkerImpl({"megatron_cfg": {"use_fused_linear_logprobs": True}})
    worker.LogitlessPolicyWorkerImpl({"megatron_cfg": {}}, tokenizer=None)
    assert steps.train.forward_with_post_processing_fn.__wrapped__ is step


SCRIPT = """
import sys
from unittest import mock
from nemo_rl.distributed.ray_actor_environment_registry import get_actor_python_env
from nemo_rl.models.policy import lm_policy

def builder(worker, *args, **kwargs):
    print("chose", worker, "--extra mcore" in get_actor_python_env(worker), sys.argv[1:])
    sys.exit()

lm_policy.RayWorkerBuilder, lm_policy.RayQueue = builder, mock.Mock()
sizes = {f"{kind}_parallel_size": 1 for kind in ("tensor_model", "pipeline_model", "context")}
cluster = mock.Mock(world_size=lambda: 1)
lm_policy.Policy(cluster, {"megatron_cfg": {"enabled": True, **sizes}}, tokenizer=None)
"""


def test_the_launcher_makes_policy_choose_the_worker(tmp_path, monkeypatch):
    (tmp_path / "run.py").write_text(SCRIPT)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.delenv("NEMO_RL_PY_EXECUTABLES_SYSTEM", raising=False)
    command = [sys.executable, "-m", "logitless.adapters.nemo_rl", tmp_path / "run.py", "--config", "x"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "LogitlessPolicyWorker True ['--config', 'x']" in done.stdout, done.stderr
