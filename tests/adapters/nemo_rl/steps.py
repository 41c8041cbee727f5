"""NeMo-RL's own micro-batching, schedule, post-processors and losses on a tiny model. For `run_ranks`."""

import contextlib
import warnings
from unittest import mock

import torch
from megatron.core import parallel_state as mpu
from nemo_rl.algorithms.logits_sampling_utils import TrainingSamplingParams
from nemo_rl.algorithms.loss import loss_functions as losses
from nemo_rl.algorithms.loss.interfaces import LossInputType, LossType
from nemo_rl.distributed.batched_data_dict import BatchedDataDict
from nemo_rl.distributed.model_utils import _get_tokens_on_this_cp_rank
from nemo_rl.models.megatron import train
from nemo_rl.models.megatron.data import make_processed_microbatch_iterator

from logitless.adapters.nemo_rl import _step
from logitless.ops.warn import warn_once
from tests.megatron import models
from tests.support.ranks import rank_device

LENGTHS, PROMPTS, WIDTH = [13, 6, 16, 9], [9, 2, 3, 4], 16  # two micro-batches of two sequences


class SelfPacking(models.GPTModel):
    """Takes [B, S] ids and a mask, and packs and CP-splits them itself, as Bridge's vision models do."""

    def forward(self, input_ids, position_ids, attention_mask, **kwargs):
        cp = mpu.get_context_parallel_group()
        rows = [ids[keep] for ids, keep in zip(input_ids, attention_mask, strict=True)]
        packed = torch.cat([_get_tokens_on_this_cp_rank(row, cp.rank(), cp.size(), 0) for row in rows])
        return super().forward(packed[None], None, None, **kwargs)


class Wrapper(torch.nn.Module):
    """Keeps the language model under `name`, as Qwen Omni does under `thinker`."""

    def __init__(self, name, model):
        super().__init__()
        self.name, self.config, self.model_type = name, model.config, model.model_type
        setattr(self, name, model)

    def set_input_tensor(self, tensor):
        getattr(self, self.name).set_input_tensor(tensor)

    def forward(self, **kwargs):
        return getattr(self, self.name)(**kwargs)


class WholeSequenceLoss:
    """A user's loss that reads the prompt too."""

    input_type, loss_type = LossInputType.LOGPROB, LossType.TOKEN_LEVEL

    def __call__(self, next_token_logprobs, data, global_valid_seqs, global_valid_toks):
        position = torch.arange(1, 1 + next_token_logprobs.shape[1], device=next_token_logprobs.device)
        loss = -(next_token_logprobs * (position < data["input_lengths"][:, None])).sum() / global_valid_toks
        return loss, {"loss": loss.item()}


class LogitLoss(WholeSequenceLoss):
    input_type = LossInputType.LOGIT

    def __call__(self, logits, data, global_valid_seqs, global_valid_toks):
        loss = logits.square().mean()
        return loss, {"loss": loss.item()}


LOSSES = {
    "grpo": lambda: losses.ClippedPGLossFn(losses.ClippedPGLossConfig(reference_policy_kl_penalty=0.1)),
    "gspo": lambda: losses.ClippedPGLossFn(
        losses.ClippedPGLossConfig(token_level_loss=False, sequence_level_importance_ratios=True)
    ),
    "sft": losses.NLLLossFn,
    "dpo": lambda: losses.DPOLossFn(losses.DPOLossConfig(sft_loss_weight=0.5)),
    "custom": WholeSequenceLoss,
    "logit": LogitLoss,
}


def make_data():
    torch.manual_seed(1)
    position, lengths = torch.arange(WIDTH), torch.tensor(LENGTHS)
    real = position < lengths[:, None]
    data = {
        "input_ids": torch.where(real, torch.randint(models.VOCAB, real.shape), 7),
        "input_lengths": lengths,
        "token_mask": (real & (position >= torch.tensor(PROMPTS)[:, None])).float(),
        "sample_mask": torch.ones(len(lengths)),
        "advantages": torch.randn(real.shape),
        "generation_logprobs": -5 * torch.rand(real.shape),
        "reference_policy_logprobs": -5 * torch.rand(real.shape),
    }
    return BatchedDataDict(data).to(rank_device()), real.to(rank_device())


def run(model, data, packing, sampling, loss_fn=None, chunk_size=None):
    """One pass over the data, as the worker's get_logprobs or train makes it. `packing` is a mode or None."""
    config = {
        "sequence_packing": {"enabled": packing is not None, "fuse_loss": packing == "fuse_loss"},
        "logprob_chunk_size": chunk_size,
    }
    length = 2 * WIDTH if packing else WIDTH
    batches = make_processed_microbatch_iterator(
        data.make_microbatch_iterator(2),
        config,
        seq_length_key="input_lengths",
        pad_individual_seqs_to_multiple_of=2 * mpu.get_tensor_and_context_parallel_world_size(),
        pad_packed_seq_to_multiple_of=1,
        straggler_timer=None,
        pad_full_seq_to=length if mpu.get_pipeline_model_parallel_world_size() > 1 else None,
        delegate_pack_to_model=packing == "delegated",
    )
    if loss_fn is None:
        processor = train.LogprobsPostProcessor(config, sampling)
    else:
        processor = train.LossPostProcessor(loss_fn, config, 2, sampling_params=sampling)
    with torch.set_grad_enabled(loss_fn is not None):
        outputs = train.megatron_forward_backward(
            model=model,
            data_iterator=batches,
            num_microbatches=2,
            seq_length=length,
            mbs=1 if packing else 2,
            post_processing_fn=processor,
            forward_only=loss_fn is None,
            global_valid_seqs=data["sample_mask"].sum(),
            global_valid_toks=data["token_mask"].sum(),
            sampling_params=sampling,
        )
    return outputs if loss_fn or not outputs else torch.cat([output["logprobs"] for output in outputs])


@contextlib.contextmanager
def adapter(config=None, **options):
    """`config` has entries of the policy's config."""
    with mock.patch.object(train, "forward_with_post_processing_fn", train.forward_with_post_processing_fn):
        warn_once.cache_clear()
        _step.activate({"megatron_cfg": {}})
        megatron_cfg = {f"logitless_{name}": value for name, value in options.items()}
        _step.activate({"megatron_cfg": megatron_cfg} | (config or {}))  # replaces the first
        yield


@contextlib.contextmanager
def stock():
    """Less one fault: NeMo-RL also applies the temperature to the hidden states between pipeline stages."""
    scale = train.apply_temperature_scaling if mpu.is_pipeline_last_stage() else lambda *_: None
    with mock.patch.object(train, "apply_temperature_scaling", scale):
        yield


def compare(layout=None, packing=None, loss="grpo", sampling=None, chunk_size=None, prepare=None, **config):
    """Asserts that the adapter gives stock's log-probs, metrics and gradients. Returns what fell back."""
    models.init_parallel(**layout or {})
    sampling = TrainingSamplingParams(**{"temperature": 0.7} | (sampling or {}))
    cls = SelfPacking if packing == "delegated" else models.GPTModel
    seen = []
    for mode in (stock, adapter):
        model = models.build_gpt(cls=cls, gradient_accumulation_fusion=True, **config)
        model = models.wrap(prepare(model) if prepare else model)
        data, real = make_data()
        with mode(), models.real_head_calls() as calls, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            log_probs = run(model, data, packing, sampling, chunk_size=chunk_size)
            log_probs = log_probs * real if mpu.is_pipeline_last_stage() else data["advantages"]
            # Some ratios are clipped and some are not.
            data["prev_logprobs"] = (seen[0][0] if seen else log_probs) + 0.2 * torch.randn_like(log_probs)
            metrics = run(model, data, packing, sampling, LOSSES[loss](), chunk_size)
        seen.append((log_probs, metrics, models.gradients(model)))
        assert mode is adapter or len(calls) == 4 * mpu.is_pipeline_last_stage()

    (want_log_probs, want_metrics, want_grads), (log_probs, metrics, grads) = seen
    torch.testing.assert_close(log_probs, want_log_probs, atol=2e-5, rtol=0)
    torch.testing.assert_close(metrics, want_metrics, atol=1e-5, rtol=1e-4)
    for name, grad in want_grads.items():
        assert grad.norm() > 0 and (grads[name] - grad).norm() <= 1e-4 * grad.norm(), name
    return len(calls), [str(w.message) for w in caught if "logitless" in str(w.message)]
