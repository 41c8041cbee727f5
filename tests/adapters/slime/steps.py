"""slime's own batching, log-prob pass, training step and losses on a tiny model. For `run_ranks`."""

import contextlib
import itertools
import warnings
from argparse import Namespace
from unittest import mock

import torch
from megatron.core import parallel_state as mpu
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.training import global_vars
from slime.backends.megatron_utils import loss as slime_loss
from slime.backends.megatron_utils import model as slime_model
from slime.backends.megatron_utils.cp_utils import slice_log_prob_with_cp
from slime.backends.megatron_utils.data import get_data_iterator
from slime.backends.megatron_utils.loss import get_log_probs_and_entropy  # by name and early, as slime's actor does
from slime.utils.misc import load_function

from logitless.ops.warn import warn_once
from tests.megatron import checks, models
from tests.support.no_gpu import slime as no_gpu
from tests.support.ranks import rank_device

LENGTHS, RESPONSES = [13, 6, 16, 9, 12], [4, 4, 13, 5, 1]
MICRO_BATCHES = [[0, 1], [2, 3], [4]]  # under context parallelism, one rank has no response token of the last

ARGS = {
    "loss_type": "policy_loss",
    "advantage_estimator": "grpo",
    "rollout_temperature": 0.7,
    "rollout_top_p": 1.0,
    "use_rollout_entropy": True,
    "entropy_coef": 0.1,
    "eps_clip": 0.2,
    "eps_clip_high": 0.28,
    "use_kl_loss": True,
    "kl_loss_coef": 0.1,
    "kl_loss_type": "low_var_kl",
    "log_probs_chunk_size": -1,
    "data_pad_size_multiplier": 4,
    "seq_length": 32,
    "micro_batch_size": 1,
    "use_dynamic_batch_size": True,
    **dict.fromkeys(["allgather_cp", "calculate_per_token_loss", "recompute_loss_function", "ci_test"], False),
    **dict.fromkeys(["use_rollout_logprobs", "use_opsm", "use_tis", "use_unbiased_kl", "get_mismatch_metrics"], False),
    **dict.fromkeys(["custom_megatron_before_log_prob_hook_path", "custom_megatron_before_train_step_hook_path"]),
    **dict.fromkeys(["eps_clip_c", "decoder_seq_length", "save_debug_train_data", "enable_mtp_training"]),
}


def loss_of_log_probs(args, batch, logits, sum_of_sample_mean):
    lengths = {name: batch[name] for name in ("unconcat_tokens", "total_lengths", "response_lengths")}
    _, results = get_log_probs_and_entropy(logits, args=args, **lengths)
    loss = sum_of_sample_mean(torch.cat(results["log_probs"]).square()) + 0 * logits.sum()
    return loss, {"loss": loss.detach()}


def loss_of_logits(args, batch, logits, sum_of_sample_mean):
    loss = loss_of_log_probs(args, batch, logits, sum_of_sample_mean)[0] + 0.01 * logits.sum()
    return loss, {"loss": loss.detach()}


def policy_loss_after_reading_logits(args, batch, logits, sum_of_sample_mean):
    z_loss = logits.square().mean()
    loss, metrics = slime_loss.policy_loss_function(args, batch, logits, sum_of_sample_mean)
    return loss + 1e-4 * z_loss, metrics


def policy_loss_before_reading_logits(args, batch, logits, sum_of_sample_mean):
    loss, metrics = slime_loss.policy_loss_function(args, batch, logits, sum_of_sample_mean)
    return loss + 1e-4 * logits.square().mean(), metrics


def make_rollout(micro_batches=MICRO_BATCHES):
    generator = torch.Generator().manual_seed(1)
    device = rank_device()

    def per_response_token(scale):
        whole = [scale * torch.randn(n, generator=generator).to(device) for n in RESPONSES]
        return list(map(slice_log_prob_with_cp, whole, LENGTHS, RESPONSES))

    masks = [(torch.arange(n, device=device) != 2).int() for n in RESPONSES]
    # Nuclei of 0 to 12 ids, which mostly lack the label. The last two tokens of one sample have no record.
    sizes = [torch.randint(13, (n - 2 * (n == 13),), generator=generator).tolist() for n in RESPONSES]
    nuclei = [[torch.randperm(models.VOCAB, generator=generator)[:size] for size in sample] for sample in sizes]
    return {
        "tokens": [torch.randint(models.VOCAB, (n,), generator=generator).to(device) for n in LENGTHS],
        "total_lengths": LENGTHS,
        "response_lengths": RESPONSES,
        "loss_masks": masks,
        "rollout_mask_sums": [mask.sum() for mask in masks],
        "rollout_top_p_token_ids": [torch.cat(sample).int() for sample in nuclei],
        "rollout_top_p_token_offsets": [[0, *itertools.accumulate(sample)] for sample in sizes],
        "advantages": per_response_token(1.0),
        "drift": per_response_token(0.2),
        "micro_batch_indices": micro_batches,
    }


def score(args, model, rollout, function=None):
    """As the actor's `compute_log_prob`."""
    batches = get_data_iterator(rollout), [len(rollout["micro_batch_indices"])]
    function = function or get_log_probs_and_entropy
    with mock.patch.object(slime_model, "_disable_tqdm_for_non_main_rank", lambda: True):
        return slime_model.forward_only(function, args, [model], *batches, use_rollout_top_p_replay=True)


def train(args, model, rollout):
    """The metrics of one training step, and the gradients that its optimizer saw."""
    model.config.finalize_model_grads_func, model.config.no_sync_func = finalize_model_grads, model.no_sync
    settings = OptimizerConfig(lr=0.0, use_distributed_optimizer=True, bf16=model.config.bf16)
    optimizer = get_megatron_optimizer(settings, [model])
    gradients, real_step = {}, optimizer.step
    optimizer.step = lambda: gradients.update(models.gradients(model)) or real_step()
    counts = len(rollout["micro_batch_indices"]), len(LENGTHS)
    with mock.patch.object(global_vars, "_GLOBAL_ARGS", args):
        metrics, norm = slime_model.train_one_step(
            args, 0, 0, get_data_iterator(rollout), [model], optimizer, mock.Mock(), *counts
        )
    return metrics | {"grad_norm": float(norm)}, gradients


@contextlib.contextmanager
def adapter(args):
    """Calls the hook as slime does, and undoes it afterwards."""
    warn_once.cache_clear()
    with mock.patch.dict(vars(slime_model)), mock.patch.dict(vars(slime_loss)), mock.patch.dict(globals()):
        for _ in range(2):  # the second call changes nothing
            load_function("logitless.adapters.slime.init")(args)
        yield


def build(args, prepare=None, **config):
    # slime's settings. A contiguous split needs a model without Megatron's rotary embedding, as DeepSeek's is.
    config |= {"variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall"}
    config["calculate_per_token_loss"] = args.calculate_per_token_loss
    config["model_args"] = {"position_embedding_type": "none" if args.allgather_cp else "rope"}
    ddp = {"use_distributed_optimizer": True, "overlap_grad_reduce": True}
    return checks.build_chunks(prepare=prepare, ddp=ddp, **config)[0]


def contiguous_rows(bounds, cp_size, cp_rank):
    return torch.arange(bounds[-1]).chunk(cp_size)[cp_rank]


def compare(args=None, micro_batches=MICRO_BATCHES, **config):
    """Asserts that the adapter gives stock's results. Returns how often it made logits, and what it warned of."""
    no_gpu.install()
    dtype, seen = config.get("dtype", torch.float32), []
    for mode in (contextlib.nullcontext, adapter):
        settings = Namespace(**ARGS | (args or {}))
        model, rollout = build(settings, **config), make_rollout(micro_batches)
        split = contiguous_rows if settings.allgather_cp else models.zigzag_rows
        with (
            mock.patch.object(models, "zigzag_rows", split),
            mode(settings),
            models.real_head_calls() as calls,
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            scored = score(settings, model, rollout)
            if mpu.is_pipeline_last_stage():  # some ratios are clipped and some are not
                old = seen[0]["old"] if seen else [x.detach() for x in scored["log_probs"]]
                rollout["log_probs"] = [x + drift for x, drift in zip(old, rollout["drift"], strict=True)]
                rollout["ref_log_probs"] = [x - drift for x, drift in zip(old, rollout["drift"], strict=True)]
            checks.take_mtp_metrics()
            metrics, gradients = train(settings, model, rollout)
        tensors = gradients | checks.take_mtp_metrics() | {name: torch.cat(x).detach() for name, x in scored.items()}
        seen.append({"old": old if scored else None, "metrics": metrics, "tensors": tensors})
        assert mode is adapter or len(calls) >= 2 * len(micro_batches) * mpu.is_pipeline_last_stage()

    stock, ours = seen
    assert all(gradient.any() for gradient in gradients.values())
    checks.assert_same(ours["tensors"], stock["tensors"], dtype)
    tolerance = checks.TOLERANCES[dtype]
    torch.testing.assert_close(ours["metrics"], stock["metrics"], atol=tolerance, rtol=tolerance)
    return len(calls), [str(warning.message) for warning in caught if "logitless" in str(warning.message)]


def on_policy_steps(args, **config):
    """Two rollouts of GSPO without an update: each step's metrics, and how often the output layer ran for real."""
    no_gpu.install()
    gspo = {"advantage_estimator": "gspo", "eps_clip": 3e-4, "eps_clip_high": 4e-4, "use_rollout_entropy": False}
    settings, found = Namespace(**ARGS | gspo | args), []
    model = build(settings, dtype=torch.bfloat16, **config)
    with adapter(settings):
        for _ in range(2):
            rollout = make_rollout()
            with models.real_head_calls() as calls:
                rollout["log_probs"] = rollout["ref_log_probs"] = score(settings, model, rollout)["log_probs"]
                metrics, _ = train(settings, model, rollout)
            found.append((metrics["ppo_kl"], metrics["pg_clipfrac"], metrics["kl_loss"], len(calls)))
    assert settings.recompute_loss_function == args.get("recompute_loss_function", False)
    return found
