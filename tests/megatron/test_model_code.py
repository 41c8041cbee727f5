"""Model code round the head: what is recorded stays fused, and the rest gets real logits."""

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core.models.gpt import GPTModel
from torch.utils.checkpoint import checkpoint

from logitless.megatron import forward_logprobs
from tests.megatron import checks, models


class ChangesLogits(GPTModel):
    """Works on the logits between the head and the loss."""

    def forward(self, *args, labels=None, **kwargs):
        logits = self.change(super().forward(*args, **kwargs))
        if labels is None:
            return logits
        return self.compute_language_model_loss(labels, logits.transpose(0, 1).contiguous())


def cap(logits):
    return 2 * torch.tanh(logits / 2)


def forbid_ids(logits):
    logits[..., 5:9] = -30.0
    return logits


def scale_a_view(logits):
    logits.transpose(0, 1).mul_(3)
    return logits


def shift_a_view(logits):
    logits.transpose(0, 1)[0, :, :5].add_(3)
    return logits


def swap_the_data(logits):
    logits.data = logits.data * 3
    return logits


def change_the_source_later(logits):
    doubled = logits * 2
    logits[..., 5:9] = -30.0
    return doubled


def only_look(logits):
    with torch.no_grad():
        assert logits.abs().max() > 0
    return logits


def look_in_inference_mode(logits):
    with torch.inference_mode():
        assert logits.abs().max() > 0
    return logits


def hold_a_copy_constant(logits):
    with torch.no_grad():
        constant = logits * 0.5
    return logits - constant


@pytest.mark.parametrize(
    "change",
    [
        forbid_ids,
        shift_a_view,
        swap_the_data,
        change_the_source_later,
        only_look,
        look_in_inference_mode,
        hold_a_copy_constant,
    ],
)
def test_code_after_the_head_gets_real_logits(change):
    for mode in checks.MODES[:2]:
        checks.on_ranks(checks.compare_fallback, mode, "reads or changes them", change=change, cls=ChangesLogits)


class Reference(GPTModel):
    forward = torch.no_grad()(GPTModel.forward)


def forward_without_gradients():
    model, batch = models.build_gpt(cls=Reference), checks.make_batch()
    _, expected = checks.forward(model, batch, "logprobs", False)
    for mode in checks.MODES[1:]:
        with checks.no_logits():
            loss, values = checks.forward(model, batch, mode, True)
        checks.assert_same(values, expected)
        assert not loss.requires_grad


def test_a_forward_without_gradients_gives_the_head_none():
    checks.on_ranks(forward_without_gradients)


class Checkpointed(GPTModel):
    def forward(self, ids, positions, mask, labels=None):
        def run(embedded):
            return GPTModel.forward(self, ids, positions, mask, embedded)

        logits = checkpoint(run, self.embedding(ids, positions), use_reentrant=True)
        if labels is None:
            return logits
        return self.compute_language_model_loss(labels, logits.transpose(0, 1).contiguous())


@pytest.mark.parametrize("mode", checks.MODES)
def test_a_head_inside_a_reentrant_checkpoint_runs_for_real(mode):
    checks.on_ranks(checks.compare_fallback, mode, "inside a torch.autograd.Function", cls=Checkpointed)


def cut_logits():
    model, batch = models.build_gpt(cls=ChangesLogits), checks.make_batch()
    model.change = lambda logits: logits[..., :70] + 1
    with pytest.raises(ValueError, match="logits 70 wide.*vocab_size="):
        forward_logprobs(model, *batch.args, labels=batch.labels % 70, runtime_gather_output=True)


def test_gathered_and_cut_logits_are_not_taken_for_a_shard():
    checks.on_ranks(cut_logits, tp=2)


def scaled_logits(mode):
    model = models.build_gpt(cls=ChangesLogits)
    model.change = lambda logits: cap(scale_a_view(0.7 * logits.float())) / 3
    expected = checks.results(model, mode, False)
    with checks.no_logits():
        checks.assert_same(checks.results(model, mode, True), expected)


@pytest.mark.parametrize("mode", checks.MODES)
def test_a_scale_and_a_softcap_stay_fused(mode):
    checks.on_ranks(scaled_logits, mode)


def two_multipliers():
    model, batch = models.build_gpt(cls=ChangesLogits), checks.make_batch()
    model.change = lambda logits: logits * 0.3
    expected = checks.stock_logprobs(model(*batch.args) * 2, batch).log_probs
    options = {"temperature": batch.temperature, "mask": batch.mask, "logit_scale": 2.0}
    out = forward_logprobs(model, *batch.args, labels=batch.labels, **options)
    checks.assert_same({"log_probs": out.log_probs}, {"log_probs": expected})


def test_logit_scale_comes_on_top_of_the_models_multiplier():
    checks.on_ranks(two_multipliers)


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: x + x)


def custom_function():
    checks.compare_fallback("patch", "reads or changes", change=Doubled.apply, cls=ChangesLogits)


def test_a_custom_function_on_the_logits_never_loses_its_gradient():
    checks.on_ranks(custom_function)
