"""`defer_logits`, the way in for a trainer of one's own: wrappers, threads, and a trainer that reads the logits."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core.transformer.module import Float16Module

from logitless.megatron import DeferredLogits, defer_logits, forward_logprobs, patch
from tests.megatron import checks, models


class Wrapper(torch.nn.Module):
    def __init__(self, name, inner):
        super().__init__()
        self.name = name
        setattr(self, name, inner)

    def forward(self, *args, **kwargs):
        return getattr(self, self.name)(*args, **kwargs)


def wrap(model, path):
    for name in reversed(path.split(".")):
        model = Wrapper(name, model)
    return model


def deferred_results(model, batch):
    model.zero_grad()
    with defer_logits(model):
        logits = model(*batch.args)
    out = logits.logprobs(batch.labels, temperature=batch.temperature, mask=batch.mask)
    (loss := checks.policy_loss(out, batch.advantages)).sum().backward()
    return {"loss": loss, "log_probs": out.log_probs, "entropy": out.entropy} | models.gradients(model)


def under_known_wrappers():
    for path in ("module.thinker.language_model", "llava_model.language_model"):
        model = wrap(models.build_gpt(), path)
        expected = checks.results(model, "logprobs", False)
        with checks.no_logits():
            checks.assert_same(deferred_results(model, checks.make_batch()), expected)
        assert patch(model)[0].status == "fused"
    assert patch(wrap(None, "thinker.language_model"))[0].status == "skipped"


def test_omni_and_llava_wrappers_are_fused():
    checks.on_ranks(under_known_wrappers)


def under_an_unknown_wrapper():
    model = wrap(models.build_gpt(), "module.text_tower")
    expected = checks.results(model, "logprobs", False)
    with pytest.warns(UserWarning, match=r"under \.module\.text_tower, in a wrapper that logitless does not know"):
        checks.assert_same(deferred_results(model, checks.make_batch()), expected)
    for mode in checks.MODES:
        expected = checks.results(model, mode, False)
        checks.assert_same(checks.results(model, mode, True), expected)
    return patch(model)[0]


def test_an_unknown_wrapper_falls_back():
    for report in checks.on_ranks(under_an_unknown_wrapper, tp=2):
        assert report.status == "unfused" and "text_tower" in report.reason


def without_a_single_language_model():
    model, batch = wrap(models.build_gpt(), "listener"), checks.make_batch()
    model.talker = models.build_gpt()
    with pytest.warns(UserWarning, match="no single Megatron language model"), defer_logits(model):
        assert type(model(*batch.args)) is torch.Tensor
    with pytest.raises(TypeError, match="model is a list; pass the one chunk"), defer_logits([model]):
        pass


def test_a_wrapper_of_several_language_models_is_left_alone():
    checks.on_ranks(without_a_single_language_model)


def overlapping_threads(patched):
    """A enters, B enters, this thread calls the model as stock, A leaves, B leaves."""
    model, batch = models.build_gpt(), checks.make_batch()
    logits = model(*batch.args)
    expected = checks.stock_logprobs(logits, batch).log_probs
    if patched:
        patch(model)
    before = checks.snapshot(model)
    gates = {}  # for each thread: it has entered, it may go on

    def wait_at_the_gate(module, args):
        if gate := gates.get(threading.get_ident()):
            gate[0].set()
            assert gate[1].wait(60)

    def score(gate):
        gates[threading.get_ident()] = gate
        return forward_logprobs(model, *batch.args, labels=batch.labels, temperature=batch.temperature, mask=batch.mask)

    with model.decoder.register_forward_pre_hook(wait_at_the_gate), ThreadPoolExecutor(2) as pool:
        started = []
        for _ in "AB":
            entered, go_on = threading.Event(), threading.Event()
            started.append((pool.submit(score, (entered, go_on)), go_on))
            assert entered.wait(60)
        meanwhile = model(*batch.args)
        with checks.no_logits():
            results = [go_on.set() or future.result().log_probs for future, go_on in started]
    assert type(meanwhile) is torch.Tensor and torch.equal(meanwhile, logits)
    checks.assert_same(dict(enumerate(results)), {0: expected, 1: expected})
    assert checks.snapshot(model) == before and type(model(*batch.args)) is torch.Tensor


@pytest.mark.parametrize("patched", [False, True])
def test_threads_that_overlap_in_one_model_leave_it_whole(patched):
    checks.on_ranks(overlapping_threads, patched)


def read_the_stand_in():
    model, batch = models.build_gpt(dtype=torch.bfloat16), checks.make_batch()
    model = Float16Module(model.config, model)
    wanted = model(*batch.args)
    with defer_logits(model):
        logits = model(*batch.args)
    assert isinstance(logits, DeferredLogits)
    assert (logits.ndim, logits.shape, logits.dtype) == (3, wanted.shape, wanted.dtype) and not logits.computed
    with pytest.warns(UserWarning, match="reads or changes them"):
        assert torch.equal(logits, wanted)


def test_a_trainer_that_reads_the_stand_in_gets_the_logits():
    checks.on_ranks(read_the_stand_in)


def the_trainers_own_code(**config):
    """With one rank the table answers it. On a shard it still follows slices and scales."""
    model, batch = models.build_gpt(**config), checks.make_batch()

    def results(logits, score):
        model.zero_grad()
        logits.div_(batch.temperature[..., None])
        parts = [score(logits[:, rows], batch.labels[:, rows]) for rows in (slice(1, None), slice(2, 5))]
        sum(part.square().sum() for part in parts).backward()
        return dict(enumerate(parts)) | models.gradients(model)

    def by_hand(logits, labels):
        return checks.whole_logits(logits).log_softmax(-1).gather(2, labels[..., None])[..., 0].float()

    expected = results(model(*batch.args), by_hand)
    with checks.no_logits():
        with defer_logits(model):
            logits = model(*batch.args)
        checks.assert_same(results(logits, (lambda x, ids: x.logprobs(ids).log_probs) if config else by_hand), expected)


@pytest.mark.parametrize("settings", [{}, {"tp": 2, "sequence_parallel": True}], ids=str)
def test_the_trainers_own_code_makes_no_logits(settings):
    checks.on_ranks(the_trainers_own_code, **settings)


def run_the_manuals_trainer(code):
    exec(code, names := {})
    batch = checks.make_batch()
    batch.input_ids, batch.position_ids, _ = batch.args

    def stock_step(batches, model):
        def loss_function(logits):
            out = checks.stock_logprobs(logits, batch)
            return -(batch.advantages * out.log_probs).sum(), {"entropy": out.entropy.detach().sum()}

        return model(*next(batches).args), loss_function

    expected = checks.run_schedule(checks.build_chunks(), stock_step, [batch])
    with checks.no_logits():
        checks.assert_same(checks.run_schedule(checks.build_chunks(), names["forward_step"], [batch]), expected)


def test_the_manuals_trainer_equals_stock():
    page = (Path(__file__).parents[2] / "docs/megatron.md").read_text(encoding="utf-8")
    code = re.search(r"## A trainer of your own.*?```py\n(.*?)```", page, re.DOTALL)[1]
    checks.on_ranks(run_the_manuals_trainer, code, pp=2)
