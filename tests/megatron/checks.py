"""What the Megatron tests share: batches, the stock way to each result, and a step of the schedule."""

import contextlib
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

from logitless import LogProbs
from logitless.megatron import TokenLayout, forward_logprobs, forward_token_loss, patch
from logitless.ops import plan
from tests.megatron import models
from tests.support.ranks import rank_device, run_ranks

MODES = ("patch", "logprobs", "token_loss")
LENGTHS = (11, 6, 3)
# Stock rounds its logits and their gradient to the model's dtype, which sets the relative tolerance.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def on_ranks(fn, *args, tp=1, pp=1, cp=1, dp=1, vp=None, ep=1, interpret=False, **kwargs):
    """Run `fn` in a parallel layout. A GPU runs the kernels; the CPU only with the slow `interpret`."""
    world_size = tp * pp * cp * dp
    if world_size > 2 and torch.cuda.is_available():
        pytest.skip("more than two ranks run over gloo only")
    return run_ranks(world_size, _in_layout, (tp, pp, cp, vp, ep), interpret, fn, args, kwargs)


def _in_layout(layout, interpret, fn, args, kwargs):
    models.init_parallel(*layout)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Megatron compiles its helpers, slowly
        if torch.cuda.is_available():
            assert plan.use_fused("auto", torch.device("cuda", 0))
        elif interpret:
            from tests.support import interpreter_setup  # noqa: F401
        else:
            stack.enter_context(mock.patch.object(plan, "obstacle", lambda device: "not asked for"))
        return fn(*args, **kwargs)


def skip_without(*options):
    if missing := [name for name in options if not models.has_option(name)]:
        pytest.skip(f"this megatron-core has no {missing[0]}")
    if models.DEV_BRANCH and "use_mup" in options:
        pytest.skip("on Megatron-LM's dev branch, stock fails under muP once it is given labels")


def make_batch(seed=0, packed=False):
    """Three sequences with prompts. Temperature is per sample, or per token when they are packed."""
    generator = torch.Generator().manual_seed(seed + 100 * mpu.get_data_parallel_rank())
    shape = (len(LENGTHS), max(LENGTHS))
    ids = torch.randint(models.VOCAB, shape, generator=generator).to(rank_device())
    noise = torch.rand(shape, generator=generator).to(ids.device)
    build = TokenLayout.packed if packed else TokenLayout.padded
    layout = build(ids, lengths=LENGTHS, multiple_of=8, cp_group=mpu.get_context_parallel_group())
    per_sample = torch.tensor([[0.5], [1.0], [1.7]], device=ids.device)
    return SimpleNamespace(
        args=(layout.input_ids, layout.position_ids, None),
        kwargs={"packed_seq_params": layout.packed_seq_params()} if packed else {},
        labels=layout.labels,
        mask=layout.mask & (layout.position_ids >= 1),
        temperature=layout.shard(0.5 + noise, fill=1) if packed else per_sample,
        advantages=layout.shard(2 * noise - 1, shift=True),
    )


def whole_logits(logits, temperature=1.0):
    """[b, s, V] in fp64 from this rank's real logits."""
    if logits.shape[-1] < models.VOCAB:
        logits = tensor_parallel.gather_from_tensor_model_parallel_region(logits)
    temperature = torch.as_tensor(temperature, device=logits.device)
    return logits.double() / temperature[..., None]


def stock_logprobs(logits, batch):
    log_p = whole_logits(logits, batch.temperature).log_softmax(-1)
    log_probs, entropy = log_p.gather(-1, batch.labels[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)
    return LogProbs(log_probs.float() * batch.mask, entropy.float() * batch.mask)


def fields(out):
    return {name: value for name, value in vars(out).items() if value is not None}


def policy_loss(out, advantages):
    return -advantages * out.log_probs - 0.1 * out.entropy


def forward(model, batch, mode, fused):
    """`(loss, per-token results)` on the last stage, else the stage's output."""
    args, kwargs = batch.args, batch.kwargs
    options = {"labels": batch.labels, "temperature": batch.temperature, "mask": batch.mask}
    if mode == "patch":
        output = model(*args, labels=batch.labels, **kwargs)
    elif not fused:
        output = model(*args, **kwargs)
    elif mode == "logprobs":
        output = forward_logprobs(model, *args, **options, **kwargs)
    else:
        per_token = (batch.advantages,)
        output = forward_token_loss(model, *args, loss_fn=policy_loss, per_token=per_token, **options, **kwargs)
    if not is_last_stage(model):
        return output
    if mode == "patch":
        return (output * batch.mask).sum(), {
            "loss": output.detach() * batch.mask,
            "unmasked": output.detach(),
        }
    if mode == "token_loss" and fused:
        loss, out = output
    else:
        out = output if fused else stock_logprobs(output, batch)
        loss = policy_loss(out, batch.advantages).sum()
    # Compared token by token, since the terms have both signs and their sum may be near 0.
    losses = policy_loss(out, batch.advantages).detach()
    assert (loss - losses.sum()).abs() <= 1e-6 * losses.abs().sum()
    return loss, {
        "loss": losses,
        "log_probs": out.log_probs.detach(),
        "entropy": out.entropy.detach(),
    }


def is_last_stage(model):
    return next(module.post_process for module in model.modules() if hasattr(module, "post_process"))


def results(model, mode, fused, batch=None):
    """Outputs and gradients of one forward and backward, without a schedule."""
    model.zero_grad()
    if fused and mode == "patch":
        patch(model)
    loss, values = forward(model, batch or make_batch(), mode, fused)
    loss.backward()
    return values | models.gradients(model)


def schedule_step(chunks, mode, fused, batches):
    """Outputs and gradients of Megatron's own forward-backward schedule over DDP-wrapped chunks."""

    def forward_step(batches, model):
        output = forward(model, next(batches), mode, fused)
        if not is_last_stage(model):
            return output, None
        return output[0], lambda loss: (loss, output[1])

    return run_schedule(chunks, forward_step, batches)


def run_schedule(chunks, forward_step, batches):
    for chunk in chunks:
        chunk.zero_grad_buffer()
    config = chunks[0].config
    config.finalize_model_grads_func = finalize_model_grads
    if chunks[0].ddp_config.overlap_grad_reduce:
        config.no_sync_func = [chunk.no_sync for chunk in chunks] if len(chunks) > 1 else chunks[0].no_sync
    b, s = batches[0].labels.shape
    outputs = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[iter(batches) for _ in chunks],
        model=chunks,
        num_microbatches=len(batches),
        seq_length=s * mpu.get_context_parallel_world_size(),
        micro_batch_size=b,
        forward_only=False,
    )
    found = [*outputs, *map(models.gradients, chunks)]
    return {f"{i}.{name}": value for i, values in enumerate(found) for name, value in values.items()}


def build_chunks(build=models.build_gpt, ddp=None, prepare=None, **config):
    """This rank's chunks under DDP, with gradient_accumulation_fusion unless it is turned off, as in Megatron-LM."""
    config.setdefault("gradient_accumulation_fusion", True)
    virtual = mpu.get_virtual_pipeline_model_parallel_world_size()
    chunks = [build(vp_stage=stage, **config) for stage in (range(virtual) if virtual else [None])]
    for chunk in chunks:
        chunk.config = chunks[0].config
        if prepare is not None and chunk.post_process:
            prepare(chunk)
    return [models.wrap(chunk, **ddp or {}) for chunk in chunks]


def take_mtp_metrics():
    """What Megatron has logged about its MTP heads since the last call."""
    found = {name: x.clone() for name, x in MTPLossLoggingHelper.tracker.items() if torch.is_tensor(x)}
    MTPLossLoggingHelper.tracker.clear()
    return found


def assert_same(actual, expected, dtype=torch.float32):
    tolerance = TOLERANCES[dtype]
    assert actual.keys() == expected.keys() and expected
    for name, wanted in expected.items():
        got = actual[name]
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
        error, size = (got - wanted).float().norm().item(), wanted.float().norm().item()
        assert error <= tolerance * size, f"{name} is off by {error:.3g} in {size:.3g}"


@contextlib.contextmanager
def no_logits():
    """Fails if a real output layer runs, or if logitless says that one did."""
    with models.real_head_calls() as calls, warnings.catch_warnings():
        warnings.filterwarnings("error", "logitless")
        yield
    assert not calls, "the real output layer ran"


def compare_fallback(mode, reason, prepare=None, change=None, **config):
    """Asserts stock's results, and one warning that gives `reason`. Returns `patch`'s report."""
    stock, fused = (models.build_gpt(**config) for _ in range(2))
    for model in (stock, fused):
        model.change = change
        if prepare:
            prepare(model)
    expected = results(stock, mode, False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same(results(fused, mode, True), expected)
    said = [str(warning.message) for warning in caught if "logitless" in str(warning.message)]
    assert len(said) == 1 and reason in said[0], said
    return patch(fused)[0]


def snapshot(model):
    """Every module's attributes and hooks, by identity."""
    return [
        ({name: id(value) for name, value in vars(module).items()}, list(module._forward_hooks))
        for module in (model, model.output_layer)
    ]
