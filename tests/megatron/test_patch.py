"""The life of a patch, the calls that it leaves alone, options and wrappers."""

import copy
import inspect
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core.models.gpt import GPTModel

from logitless._hosts import scoring
from logitless.megatron import (
    TokenLayout,
    forward_logprobs,
    forward_token_loss,
    patch,
    unpatch,
)
from tests.megatron import checks, models
from tests.support.ranks import rank_device


def used_model():
    model = models.build_gpt()
    return model, checks.results(model, "patch", False)  # the first call leaves attributes of its own


def patch_twice_and_unpatch():
    model, expected = used_model()
    before, keys, signature = checks.snapshot(model), list(model.state_dict()), inspect.signature(model.forward)
    assert patch(model) == patch([model])
    assert list(model.state_dict()) == keys and inspect.signature(model.forward) == signature
    with checks.no_logits():
        checks.assert_same(checks.results(model, "patch", False), expected)
    unpatch(model)
    unpatch(model)
    assert checks.snapshot(model) == before
    with pytest.raises(AssertionError, match="real output layer"), checks.no_logits():
        checks.results(model, "patch", False)


def other_patches_survive():
    model, expected = used_model()
    calls, real = [], model.forward
    model.forward = theirs = lambda *args, **kwargs: calls.append(1) or real(*args, **kwargs)
    with checks.no_logits():
        checks.assert_same(checks.results(model, "patch", True), expected)
    unpatch(model)
    assert calls == [1] and model.forward is theirs


def unpatch_under_another_patch():
    model, expected = used_model()
    patch(model)
    ours = model.forward
    model.forward = theirs = lambda *args, **kwargs: ours(*args, **kwargs)
    patch(model)
    unpatch(model)
    assert model.forward is theirs
    with pytest.raises(AssertionError, match="real output layer"), checks.no_logits():
        checks.results(model, "patch", False)
    checks.assert_same(checks.results(model, "patch", False), expected)


def a_copy_uses_its_own_weights():
    model, expected = used_model()
    patch(model)
    groups = torch.distributed.distributed_c10d._world.pg_names
    twin = copy.deepcopy(model, {id(group): group for group in groups})
    model.output_layer.weight.data.zero_()
    with checks.no_logits():
        checks.assert_same(checks.results(twin, "patch", False), expected)


def calls_that_want_logits_get_them():
    model, batch = models.build_gpt(), checks.make_batch()
    hidden = torch.ones(2, 1, models.HIDDEN, device=rank_device())

    def outputs():
        return (
            model(*batch.args),
            model(*batch.args, runtime_gather_output=True),
            model.output_layer(hidden)[0],
        )

    before = outputs()
    patch(model)
    assert all(map(torch.equal, outputs(), before))


def an_output_processor_gets_the_real_layer():
    model, batch = models.build_gpt(), checks.make_batch()

    def processor(hidden_states, output_layer, **_):
        return type(output_layer(hidden_states)[0])

    patch(model)
    assert model(*batch.args, labels=batch.labels, output_processor=processor) is torch.Tensor


@pytest.mark.skipif("output_processor" not in inspect.signature(GPTModel.forward).parameters, reason="came with 0.18")
def test_an_output_processor_gets_the_real_layer():
    checks.on_ranks(an_output_processor_gets_the_real_layer)


def a_compiled_model_stays_fused():
    model, batch = models.build_gpt(), checks.make_batch()
    expected = model(*batch.args, labels=batch.labels)
    patch(model)
    model.decoder.forward = torch.compiler.disable(model.decoder.forward)  # slow to trace, and not the subject
    with torch.compiler.set_stance("default"), checks.no_logits():
        loss = torch.compile(model, backend="eager")(*batch.args, labels=batch.labels)
    checks.assert_same({"loss": loss}, {"loss": expected})


def labels_by_position_and_negative_labels():
    model, batch = models.build_gpt(), checks.make_batch()
    expected = model(*batch.args, labels=batch.labels) * batch.mask
    patch(model)
    for padding in (-100, -1):
        with checks.no_logits():
            loss = model(*batch.args, None, batch.labels.masked_fill(~batch.mask, padding))
        checks.assert_same({"loss": loss}, {"loss": expected})


def postprocess_alone_is_fused():
    """The schedule that overlaps 1F1B never calls forward."""
    model, batch = models.build_gpt(), checks.make_batch()
    hidden = torch.randn(*batch.labels.T.shape, models.HIDDEN, device=rank_device())
    unused = dict.fromkeys(["input_ids", "position_ids", "rotary_pos_emb", "rotary_pos_cos", "rotary_pos_sin"])
    expected = model._postprocess(hidden_states=hidden, labels=batch.labels, **unused)
    patch(model)
    with checks.no_logits():
        loss = model._postprocess(hidden_states=hidden, labels=batch.labels, **unused)
    checks.assert_same({"loss": loss}, {"loss": expected})


def an_exception_leaves_the_model_as_it_was():
    model, expected = used_model()
    batch = checks.make_batch()
    patch(model)
    before = checks.snapshot(model)
    for error in (torch.OutOfMemoryError, KeyboardInterrupt):

        def fail(*args, error=error):
            raise error

        for module in (model.decoder, model.output_layer):
            for mode in checks.MODES:
                with module.register_forward_pre_hook(fail), pytest.raises(error):
                    checks.forward(model, batch, mode, True)
                assert checks.snapshot(model) == before
    with pytest.raises(ValueError, match="labels has shape"):
        model(*batch.args, labels=batch.labels[:, 1:])
    assert checks.snapshot(model) == before and isinstance(model(*batch.args), torch.Tensor)
    with checks.no_logits():
        checks.assert_same(checks.results(model, "patch", False), expected)


def bad_arguments():
    model, batch = models.build_gpt(), checks.make_batch()
    labels = batch.labels
    for error, message, arguments in [
        (ValueError, r"labels has shape \[16, 3\].*\[3, 16\]", {"labels": labels.T}),
        (TypeError, "labels is a list", {"labels": labels.tolist()}),
        (ValueError, r"temperature has shape \[3\].*\[3, 1\]", {"temperature": batch.temperature[:, 0]}),
        (ValueError, r"mask has shape \[3, 15\]", {"mask": batch.mask[:, 1:]}),
        (ValueError, r"score_ids has shape \[3, 16\].*K\]", {"score_ids": labels}),
        (TypeError, "group comes from", {"group": None}),
        (TypeError, "logit_scale.*None", {"logit_scale": None}),
    ]:
        with pytest.raises(error, match=message):
            forward_logprobs(model, *batch.args, **{"labels": labels} | arguments)
    with pytest.raises(TypeError, match="per_token is one tensor"):
        forward_token_loss(model, *batch.args, labels=labels, loss_fn=checks.policy_loss, per_token=labels)
    before = checks.snapshot(model)
    with pytest.raises(TypeError, match="model is a Linear"):
        patch([model, torch.nn.Linear(2, 2)])
    for name, value in [
        ("backend", "cuda"),
        ("logit_dtype", "bf16"),
        ("vocab_size", 97),
        ("vocab_size", 0),
        ("skip_mass", 1.5),
        ("tolerance", 1.5),
        ("memory_budget", -1),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"{name}.*{value}"):
            patch(model, **{name: value})
    assert checks.snapshot(model) == before


class ExtraKeyword(GPTModel):
    def forward(self, *args, labels=None, boost=1.0, **kwargs):
        with self.decoder.register_forward_hook(lambda module, args, hidden: hidden * boost):
            return super().forward(*args, labels=labels, **kwargs)


class Vision(torch.nn.Module):
    """Returns a tuple, as LLaVA does. Takes [B, S], and packs and shards inside, as Qwen3.5-VL does."""

    def __init__(self, language_model):
        super().__init__()
        self.language_model = language_model

    def forward(self, ids, lengths, labels=None):
        layout = packed_layout(ids, lengths)
        args = (layout.input_ids, layout.position_ids, None)
        return self.language_model(*args, labels=labels, packed_seq_params=layout.packed_seq_params()), None


def packed_layout(ids, lengths):
    return TokenLayout.packed(ids, lengths=lengths, cp_group=models.mpu.get_context_parallel_group())


def a_subclass_keeps_its_keywords():
    batch = checks.make_batch()
    batch.kwargs["boost"] = 0.5
    for mode in checks.MODES:
        model = models.build_gpt(cls=ExtraKeyword)
        expected = checks.results(model, mode, False, batch)
        with checks.no_logits():
            checks.assert_same(checks.results(model, mode, True, batch), expected)
    patch(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "logitless")
        assert model(*batch.args).shape[-1] == models.VOCAB  # none of *args is taken for labels


def a_stage_with_only_a_vision_encoder_is_skipped():
    assert patch(Vision(None))[0].status == "skipped"
    unpatch(Vision(None))


@pytest.mark.parametrize(
    "check",
    [
        patch_twice_and_unpatch,
        other_patches_survive,
        unpatch_under_another_patch,
        a_copy_uses_its_own_weights,
        calls_that_want_logits_get_them,
        a_compiled_model_stays_fused,
        labels_by_position_and_negative_labels,
        postprocess_alone_is_fused,
        an_exception_leaves_the_model_as_it_was,
        bad_arguments,
        a_subclass_keeps_its_keywords,
        a_stage_with_only_a_vision_encoder_is_skipped,
    ],
)
def test_patch(check):
    checks.on_ranks(check)


def vision_wrapper():
    model = Vision(models.build_gpt())
    ids = torch.randint(models.VOCAB, (3, 11), generator=torch.Generator().manual_seed(0)).to(rank_device())
    temperature = torch.tensor([0.5, 1.0, 2.0], device=ids.device)
    layout = packed_layout(ids, checks.LENGTHS)
    stock_loss, _ = model(ids, checks.LENGTHS, layout.labels)
    assert patch(model)[0].status == "fused"
    with checks.no_logits():
        loss, _ = model(ids, checks.LENGTHS, layout.labels)
        options = {
            "labels": layout.labels,
            "mask": layout.mask,
            "temperature": layout.per_sample(temperature),
        }
        log_probs = layout.restore(forward_logprobs(model, ids, checks.LENGTHS, **options).log_probs)
    checks.assert_same({"loss": loss}, {"loss": stock_loss})
    return ids, temperature, log_probs.detach()


def each_sequence_alone(ids, temperature):
    model, result = models.build_gpt(), torch.zeros_like(ids, dtype=torch.float32)
    for i, n in enumerate(checks.LENGTHS):
        logits = model(ids[i : i + 1, :n], torch.arange(n, device=ids.device)[None], None)[0, :-1].detach()
        result[i, : n - 1] = (logits / temperature[i]).log_softmax(-1).gather(1, ids[i, 1:n, None])[:, 0]
    return result


def test_a_vision_wrapper_that_packs_and_shards_inside():
    for ids, temperature, log_probs in checks.on_ranks(vision_wrapper, cp=2):
        (expected,) = checks.on_ranks(each_sequence_alone, ids, temperature)
        checks.assert_same({"log_probs": log_probs}, {"log_probs": expected})


def every_option(one_pass, **config):
    model, batch = models.build_gpt(**config), checks.make_batch()
    ids = (batch.labels[..., None] + torch.tensor([1, 30, 60], device=rank_device())) % models.VOCAB
    options = {"temperature": batch.temperature, "logit_scale": 0.5, "softcap": 2.0, "sum_p_squared": True}
    options |= {"labels": batch.labels, "score_ids": ids, "support_ids": ids[..., 1:], "top_k": 2}
    options |= {"logsumexp": True, "mean_logit": True}

    def loss_fn(out):
        return out.log_probs + out.entropy + out.scores[..., 0] + 0.1 * out.logsumexp.square() + out.mean_logit

    logits = checks.whole_logits(2 * torch.tanh(model(*batch.args) * 0.5 / 2), batch.temperature)
    log_p = logits.log_softmax(-1)
    kept = log_p.gather(-1, torch.cat([batch.labels[..., None], ids[..., 1:]], -1))
    top = log_p.topk(2)
    stock = checks.LogProbs(
        kept.log_softmax(-1)[..., 0].float(),
        -(log_p.exp() * log_p).sum(-1).float(),
        (2 * log_p).exp().sum(-1).float(),
        log_p.gather(-1, ids).float(),
        top.indices,
        top.values.float(),
        logsumexp=logits.logsumexp(-1).float(),
        mean_logit=logits.mean(-1).float(),
    )
    loss_fn(stock).sum().backward()
    expected = checks.fields(stock) | models.gradients(model)
    model.zero_grad()
    with checks.no_logits():
        if one_pass:
            loss, out = forward_token_loss(model, *batch.args, loss_fn=loss_fn, **options)
        else:
            loss = loss_fn(out := forward_logprobs(model, *batch.args, **options)).sum()
    loss.backward()
    checks.assert_same(checks.fields(out) | models.gradients(model), expected)


@pytest.mark.parametrize("one_pass", [False, True])
def test_every_option_passes_through(one_pass):
    checks.on_ranks(every_option, one_pass, tp=2, sequence_parallel=True)


def options_of_patch():
    model, batch = models.build_gpt(), checks.make_batch()
    labels, logits = batch.labels % 70, model(*batch.args, runtime_gather_output=True)
    expected = {"loss": -logits[..., :70].log_softmax(-1).gather(-1, labels[..., None])[..., 0]}
    patch(model, vocab_size=70)
    for _ in ("fused", "through the real layer"):
        checks.assert_same({"loss": model(*batch.args, labels=labels)}, expected)
        for gather in (False, True):
            out = forward_logprobs(model, *batch.args, labels=labels, runtime_gather_output=gather)
            checks.assert_same({"loss": -out.log_probs}, expected)
        model.output_layer.register_forward_hook(lambda *args: None)
    rounded = forward_logprobs(model, *batch.args, labels=labels, logit_dtype=torch.bfloat16).log_probs
    wanted = logits.bfloat16().float()[..., :70].log_softmax(-1).gather(-1, labels[..., None])[..., 0]
    checks.assert_same({"loss": rounded}, {"loss": wanted})


def test_padded_vocabulary_and_gathered_logits():
    checks.on_ranks(options_of_patch, tp=2)


def settings_at_the_op(name, first, second):
    """Of two MTP heads and the main head, in each way to set the option."""
    model, batch = models.build_gpt(mtp_num_layers=2, mtp_loss_scaling_factor=0.5), checks.make_batch()
    with mock.patch.object(scoring, "logprobs_with_sink", wraps=scoring.logprobs_with_sink) as op:
        forward_logprobs(model, *batch.args, labels=batch.labels, **{name: first})
        patch(model, **{name: second})
        model(*batch.args, labels=batch.labels)
        forward_logprobs(model, *batch.args, labels=batch.labels, **{name: first})
    return [call.kwargs.get(name) for call in op.call_args_list]


@pytest.mark.parametrize(
    "name, a, b", [("skip_mass", 0.1, 0.01), ("tolerance", 0.0, 0.01), ("memory_budget", 0, 2**30)]
)
def test_each_speed_option_is_one_setting(name, a, b):
    assert checks.on_ranks(settings_at_the_op, name, a, b) == [[None, None, a] + [b] * 3 + [b, b, a]]


def entropy_without_labels():
    model, batch = models.build_gpt(), checks.make_batch()
    with checks.no_logits():
        out = forward_logprobs(model, *batch.args, labels=None, temperature=batch.temperature, mask=batch.mask)
    assert out.log_probs is None
    checks.assert_same({"entropy": out.entropy}, {"entropy": checks.stock_logprobs(model(*batch.args), batch).entropy})


def test_the_entropy_needs_no_labels():
    checks.on_ranks(entropy_without_labels)


def test_importing_needs_no_megatron():
    code = "import sys; sys.modules['megatron'] = None; from logitless.megatron import TokenLayout, patch"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
