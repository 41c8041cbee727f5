"""A patched model gives the stock loss and gradients, without logits."""

import copy
import functools
import inspect
import logging.handlers
from unittest import mock

import pytest
import torch

transformers = pytest.importorskip("transformers")

from transformers.loss import loss_utils  # noqa: E402

from logitless._hosts import head  # noqa: E402
from logitless.adapters.transformers import _losses, causal_lm_logprobs, patch, unpatch  # noqa: E402
from tests.adapters.transformers.models import (  # noqa: E402
    BACKEND,
    FAMILIES,
    LogitsSpy,
    Replicated,
    assert_same_gradients,
    close,
    gradients,
    padded_batch,
    tiny_model,
)

pytestmark = pytest.mark.filterwarnings("error:logitless computes")  # falling back must be expected


def labelled_batch(device):
    batch = padded_batch(device)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def step(model, batch):
    """The loss, the gradients, and whether logits were made."""
    with LogitsSpy() as spy:
        loss = model(**batch)[0]
        return loss, gradients(model, loss), spy.seen


def assert_as_stock(model, batch, fused=True, **options):
    wanted_loss, wanted_gradients, stock_made_logits = step(model, batch)
    patch(model, **{"backend": BACKEND} | options)
    loss, got, made_logits = step(model, batch)
    close(loss, wanted_loss)
    assert_same_gradients(got, wanted_gradients)
    assert stock_made_logits and made_logits != fused


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, device):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this Transformers has no {family}")
    assert_as_stock(tiny_model(family, device), labelled_batch(device))


def test_each_backend(device, backend):
    assert_as_stock(tiny_model("gemma2", device), labelled_batch(device), backend=backend)


@pytest.mark.parametrize(
    "more",
    [
        lambda labels: {"num_items_in_batch": 50},
        lambda labels: {"num_items_in_batch": torch.tensor(50)},
        lambda labels: {"shift_labels": labels.flip(0)},
        lambda labels: {"shift_labels": labels[:, -5:].contiguous(), "logits_to_keep": 5},
        lambda labels: {"labels": labels.clamp(min=0), "ignore_index": 0},
        lambda labels: {"return_dict": False},
    ],
)
def test_arguments_of_the_loss(more, device):
    model, batch = tiny_model("granite", device), labelled_batch(device)
    batch |= more(batch["labels"])
    wanted = model(**batch)[0]
    patch(model, backend=BACKEND)
    output = model(**batch)
    close(output[0], wanted)
    assert not output[1].computed


def test_skip_mass_reaches_the_op(device):
    model, batch = tiny_model("llama", device), labelled_batch(device)
    patch(model, skip_mass=0.01, backend=BACKEND)
    with mock.patch.object(head, "logprobs_with_sink", wraps=head.logprobs_with_sink) as op:
        model(**batch)
        causal_lm_logprobs(model, batch, skip_mass=0.02, backend=BACKEND)
    assert [call.kwargs["skip_mass"] for call in op.call_args_list] == [0.01, 0.02]


def test_a_batch_without_a_scored_token_has_no_gradient(device):
    model, batch = tiny_model("llama", device), labelled_batch(device)
    patch(model, backend=BACKEND)
    loss, grads, _ = step(model, batch | {"labels": torch.full_like(batch["labels"], -100)})
    assert loss.isnan() and grads and not any(grad.any() for grad in grads.values())  # as stock


def test_labels_of_the_wrong_shape_get_the_stock_error(device):
    model, batch = tiny_model("llama", device), labelled_batch(device)
    patch(model)
    with pytest.raises(ValueError, match="batch_size"), pytest.warns(UserWarning, match="full logits"):
        model(**batch | {"labels": batch["labels"][:, 1:]})
    assert "_loss_function" not in vars(model) and "forward" not in vars(model.lm_head)


def test_logits_that_are_read_are_the_real_ones(device):
    model, batch = tiny_model("gemma2", device), labelled_batch(device)
    stock = model(**batch)
    patch(model, backend=BACKEND)
    output = model(**batch)
    assert output.logits.shape == stock.logits.shape and not output.logits.computed
    with pytest.warns(UserWarning, match="Gemma2ForCausalLM's full logits: its logits go through `square`"):
        got = gradients(model, output.loss + output.logits.square().mean())
    assert torch.equal(output.logits, stock.logits)
    assert_same_gradients(got, gradients(model, stock.loss + stock.logits.square().mean()))


def test_a_call_without_labels_is_left_alone(device):
    model, batch = tiny_model("llama", device), padded_batch(device)
    sample = functools.partial(model.generate, batch["input_ids"][:1, 4:], max_new_tokens=3)
    logits, tokens = model(**batch).logits, sample()
    patch(model)
    assert type(model(**batch).logits) is torch.Tensor and torch.equal(model(**batch).logits, logits)
    assert torch.equal(sample(), tokens)
    with LogitsSpy() as spy:
        causal_lm_logprobs(model, batch | {"num_items_in_batch": 5}, backend=BACKEND)
    assert not spy.seen


def test_labels_by_position(device):
    model, ids = tiny_model("llama", device), padded_batch(device)["input_ids"]
    before_labels = list(inspect.signature(model.forward).parameters).index("labels")
    patch(model, backend=BACKEND)
    assert not model(ids, *[None] * (before_labels - 1), ids).logits.computed


@pytest.mark.parametrize("patch_first", [True, False])
def test_peft(patch_first, device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, target_modules=["q_proj"])
    model, batch = tiny_model("granite", device), labelled_batch(device)
    if patch_first:
        patch(model, backend=BACKEND)
    model = peft.get_peft_model(model, config)
    assert step(model, batch)[2] != patch_first
    unpatch(model)
    assert_as_stock(model, batch)


def test_gradient_checkpointing_and_autocast(device):
    model, batch = tiny_model("llama", device).train(), labelled_batch(device)
    model.gradient_checkpointing_enable()
    with torch.autocast(device.type, torch.bfloat16):
        wanted = model(**batch, use_cache=False).logits
        patch(model, backend=BACKEND)
        logits = model(**batch, use_cache=False).logits
    with pytest.warns(UserWarning, match="full logits"):
        assert logits.dtype == torch.bfloat16 and torch.equal(logits, wanted)
    unpatch(model)
    assert_as_stock(model, batch | {"use_cache": False})


def test_compiled_model(device):
    model, batch = tiny_model("gemma2", device), labelled_batch(device)
    wanted = gradients(model, model(**batch).loss)
    patch(model, backend=BACKEND)
    output = torch.compile(model, backend="eager")(**batch)
    assert_same_gradients(gradients(model, output.loss), wanted)
    assert not output.logits.computed


def test_a_models_own_loss_function_is_kept(device):
    model = tiny_model("llama", device)
    own = model.loss_function = lambda **given: 2 * loss_utils.ForCausalLMLoss(**given)
    with pytest.warns(UserWarning, match="its loss is computed by .*<lambda>"):
        assert_as_stock(model, labelled_batch(device), fused=False)
    assert model.loss_function is own


def test_a_model_that_changes_its_logits_falls_back(device):
    model = tiny_model("llama", device)
    model.lm_head.register_forward_hook(lambda _, __, x: x.clamp(max=1))
    with pytest.warns(UserWarning, match="`clamp`"):
        assert_as_stock(model, labelled_batch(device), fused=False)


def test_a_data_parallel_replica_runs_its_own_weights(device):
    with pytest.warns(UserWarning, match="nn.DataParallel"):
        assert_as_stock(Replicated(tiny_model("llama", device)), labelled_batch(device), fused=False)


def test_a_copy_is_patched_and_runs_its_own_weights(device):
    model, batch = tiny_model("llama", device), labelled_batch(device)
    patch(model, backend=BACKEND)
    twin = copy.deepcopy(model)
    unpatch(model)
    _, got, made_logits = step(twin, batch)
    assert not made_logits and model.lm_head.weight.grad is None
    assert_same_gradients(got, step(model, batch)[1])


def test_unpatch_restores_the_model(device):
    model = tiny_model("llama", device)
    for own_forward in (False, True):
        if own_forward:
            model.forward = functools.partial(type(model).forward, model)  # as a device map leaves it
        attributes, signature = dict(vars(model)), inspect.signature(model.forward)
        patch(model)
        patch(model, backend=BACKEND)
        assert inspect.signature(model.forward) == signature and not step(model, labelled_batch(device))[2]
        unpatch(model)
        unpatch(model)
        assert vars(model) == attributes


def test_unpatch_keeps_a_later_wrapper(device):
    model, batch = tiny_model("llama", device), labelled_batch(device)
    patch(model)
    patched = model.forward
    wrapper = model.forward = lambda **inputs: patched(**inputs)
    unpatch(model)
    assert model.forward is wrapper
    assert_as_stock(model, batch)


def test_one_line_is_logged_when_it_takes_effect(device, monkeypatch):
    handler = logging.handlers.BufferingHandler(10)
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [handler])
    _losses.announce.cache_clear()
    model = tiny_model("llama", device)
    patch(model, backend=BACKEND)
    assert not handler.buffer
    for _ in range(2):
        model(**labelled_batch(device))
    assert [record.getMessage() for record in handler.buffer] == ["logitless computes the model's loss without logits"]


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"temperature": 0.5}, TypeError, "temperature=0.5 was passed, but patch keeps the model's own loss"),
        ({"backend": "cuda"}, ValueError, "backend"),
        ({"skip_mass": 1.5}, ValueError, "skip_mass"),
        ({"vocab_size": 1000}, ValueError, "vocab_size"),
        ({"logit_dtype": torch.int8}, ValueError, "logit_dtype"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, error, message):
    model = tiny_model("llama", "cpu")
    with pytest.raises(error, match=message):
        patch(model, **options)
    assert "forward" not in vars(model)


@pytest.mark.parametrize(
    "loss, message",
    [
        (None, "it needs transformers.loss.loss_utils.ForCausalLMLoss"),
        (lambda logits, labels, num_items_in_batch, shift_labels, z_loss: 0, "it would ignore .*z_loss"),
    ],
)
def test_a_transformers_with_another_loss_is_refused(loss, message, monkeypatch):
    monkeypatch.setattr(loss_utils, "ForCausalLMLoss", loss)
    with pytest.raises(RuntimeError, match=f"does not fit Transformers {transformers.__version__}: {message}"):
        patch(tiny_model("llama", "cpu"))
