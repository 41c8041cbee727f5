"""A patched model gives the stock loss and gradients, without logits."""

import contextlib
import copy
import functools
import inspect
import logging.handlers
import pickle
import types
from unittest import mock

import pytest
import torch

transformers = pytest.importorskip("transformers")

from transformers.loss import loss_utils  # noqa: E402

from logitless import FallbackWarning  # noqa: E402
from logitless._hosts import scoring  # noqa: E402
from logitless.adapters.transformers import _patch, causal_lm_logprobs, causal_lm_token_loss, patch, unpatch  # noqa: E402
from tests.adapters.transformers.models import (  # noqa: E402
    BACKEND,
    FAMILIES,
    VOCAB,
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


@pytest.mark.parametrize(
    "name, a, b", [("skip_mass", 0.01, 0.02), ("tolerance", 0.01, 0.02), ("memory_budget", 0, 2**30)]
)
def test_each_speed_option_reaches_the_one_pass_loss(name, a, b, device):
    model, batch = tiny_model("llama", device), labelled_batch(device)
    patch(model, **{name: a}, backend=BACKEND)
    with mock.patch.object(scoring, "token_loss_with_sink", wraps=scoring.token_loss_with_sink) as op:
        model(**batch)
        transformers.trainer_pt_utils.LabelSmoother(0.1)(
            model(**padded_batch(device), num_items_in_batch=5), batch["labels"], True
        )
        causal_lm_token_loss(model, batch, lambda out: out.log_probs, **{name: b}, entropy=False, backend=BACKEND)
    assert [(call.kwargs[name], call.kwargs["entropy"]) for call in op.call_args_list] == [
        (a, False),
        (a, False),
        (b, False),
    ]


@pytest.mark.parametrize("changes, fused", [({}, True), ({"lora_dropout": 0.5}, True), ({"use_dora": True}, False)])
def test_lora_on_the_head(changes, fused, device, backend):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, target_modules=["lm_head"], **changes)
    model = peft.get_peft_model(tiny_model("gemma2", device, tie_word_embeddings=False), config).train()
    model.register_forward_pre_hook(lambda *_: torch.manual_seed(0) and None)
    with contextlib.nullcontext() if fused else pytest.warns(FallbackWarning):
        assert_as_stock(model, labelled_batch(device), fused=fused, backend=backend)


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
    assert_as_stock(model, labelled_batch(device))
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
    _patch.announce_once.cache_clear()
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


def test_the_report_says_what_stands_in_the_way():
    model = tiny_model("llama", "cpu")
    assert patch(model).status == "fused"
    with model.lm_head.register_full_backward_hook(lambda *_: None):
        assert patch(model).status == "unfused" and "hooks" in patch(model).reason
    assert "float64" in patch(model.double()).reason


def test_a_padded_vocabulary_is_cut_with_or_without_real_logits(device):
    model, batch = tiny_model("llama", device), labelled_batch(device)
    batch["labels"] = batch["labels"].clamp(max=79)
    logits = model(**batch).logits
    wanted = torch.nn.functional.cross_entropy(logits[:, :-1, :80].flatten(0, 1), batch["labels"][:, 1:].flatten())
    patch(model, vocab_size=80, backend=BACKEND)
    output = model(**batch)
    close(output.loss, wanted)
    assert output.logits.shape == logits.shape
    model.lm_head.register_forward_hook(lambda _, __, x: x + 0)
    with pytest.warns(FallbackWarning):
        close(model(**batch).loss, wanted)


def test_without_labels_defers_every_call_but_generations(device):
    model, batch = tiny_model("gemma2", device), padded_batch(device)
    ids = batch["input_ids"][:1, 4:]
    wanted = model(**batch).logits.logsumexp(-1), model.generate(ids, max_new_tokens=3)
    patch(model, without_labels=True, backend=BACKEND)
    close(model(**batch).logits.logsumexp(-1), wanted[0])
    assert not model(**batch).logits.computed
    for use_cache in (True, False):
        assert torch.equal(model.generate(ids, max_new_tokens=3, use_cache=use_cache), wanted[1])
    assert type(model(ids, past_key_values=transformers.DynamicCache()).logits) is torch.Tensor


def test_training_without_labels_says_that_the_patch_is_idle(device):
    model = tiny_model("llama", device).train()
    patch(model)
    with pytest.warns(FallbackWarning, match="without_labels=True"):
        model(**padded_batch(device))


@pytest.mark.parametrize("without_labels", [False, True])
def test_generation_still_compiles_as_one_graph(without_labels, device):
    model, ids = tiny_model("llama", device), padded_batch(device)["input_ids"][1:2, :4]
    wanted = model.generate(ids, max_new_tokens=2)
    patch(model, without_labels=without_labels)
    config = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True  # on a GPU, generate compiles without this
    assert torch.equal(
        model.generate(ids, max_new_tokens=2, cache_implementation="static", compile_config=config), wanted
    )


def test_a_pickle_keeps_the_patch(device):
    model, batch = tiny_model("llama", device), labelled_batch(device)
    batch["labels"] = batch["labels"].clamp(max=79)
    patch(model, without_labels=True, vocab_size=80, backend=BACKEND)
    twin, wanted = pickle.loads(pickle.dumps(model)), model(**batch).loss
    model.lm_head.weight.data.zero_()
    loss, _, made_logits = step(twin, batch)
    assert torch.equal(loss, wanted) and not made_logits


@pytest.mark.parametrize("patch_first", [True, False])
def test_accelerate_unwraps_its_autocast_and_leaves_the_patch(patch_first, device):
    accelerate = pytest.importorskip("accelerate")
    model, batch = tiny_model("llama", device), labelled_batch(device)
    wanted = model(**batch).loss
    try:
        accelerator = accelerate.Accelerator(cpu=device.type == "cpu", mixed_precision="bf16")
        for action in (functools.partial(patch, backend=BACKEND), accelerator.prepare)[:: 1 if patch_first else -1]:
            action(model)
        assert not step(model, batch)[2]
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        loss, _, made_logits = step(twin, batch)
        close(loss, wanted)
        assert not made_logits
    unpatch(model)
    assert step(model, batch)[2]


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("package, advice", [("liger_kernel", "liger_kernel_config"), ("trl", r"trl.enable\(\)")])
def test_a_forward_that_does_without_the_head_is_reported(package, advice, patch_first, device):
    def forward(self, input_ids, labels=None):
        return self.model(input_ids).last_hidden_state @ self.lm_head.weight.T

    model, ids = tiny_model("llama", device), padded_batch(device)["input_ids"]
    theirs = types.FunctionType(forward.__code__, {"__name__": f"{package}.fused"})
    if patch_first:
        patch(model)
    model.forward = types.MethodType(theirs, model)
    if not patch_first:
        patch(model)
    model.model(ids)  # a call of the backbone alone is no fallback
    with pytest.warns(FallbackWarning, match=f"no effect .* {package}.fused.forward: .*{advice}"):
        model(ids, labels=ids)


@pytest.mark.parametrize("wrap", [lambda _: lambda function: function, functools.wraps], ids=["bare", "wraps"])
@pytest.mark.parametrize("fused", [True, False])
def test_a_replaced_cross_entropy_counts_once(wrap, fused, device, monkeypatch):
    stock, weights = torch.nn.functional.cross_entropy, torch.linspace(0.1, 10, VOCAB, device=device)

    @wrap(stock)
    def weighted(logits, *args, **kwargs):  # the op has no loss with both weights and smoothing
        return 2 * stock(logits / 3, *args, **kwargs, weight=weights, label_smoothing=0.0 if fused else 0.1)

    monkeypatch.setattr(torch.nn.functional, "cross_entropy", weighted)
    with contextlib.nullcontext() if fused else pytest.warns(FallbackWarning, match="`cross_entropy`"):
        assert_as_stock(tiny_model("llama", device), labelled_batch(device), fused=fused)


def test_a_loss_that_is_computed_inline(device):
    """Mamba's is, in Transformers 5.10, and BART's decoder's."""
    sizes = {"vocab_size": VOCAB, "hidden_size": 16}
    mamba = transformers.MambaConfig(num_hidden_layers=1, state_size=2, **sizes)
    bart = transformers.BartConfig(decoder_layers=1, decoder_attention_heads=1, decoder_ffn_dim=8, **sizes)
    for model in (transformers.MambaForCausalLM(mamba), transformers.BartForCausalLM(bart)):
        assert_as_stock(model.to(device).eval(), labelled_batch(device) | {"use_cache": False})


def test_gemma_3_with_images(device):
    """In Transformers 5.10 it drops the padding from its logits by a boolean index."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = transformers.SiglipVisionConfig(image_size=4, patch_size=4, **sizes)
    text = tiny_model("gemma3_text", device).config
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=1, image_token_index=1
    )
    batch = labelled_batch(device) | {"pixel_values": torch.randn(3, 3, 4, 4, device=device)}
    batch["input_ids"][:, 4] = 1
    assert_as_stock(transformers.Gemma3ForConditionalGeneration(config).to(device).eval(), batch)


def test_a_hook_that_reads_the_logits_leaves_the_loss_to_the_model(device):
    model, batch = tiny_model("gemma2", device).bfloat16(), labelled_batch(device)
    model.lm_head.register_forward_hook(lambda _, __, x: x.abs().max() is None or None)
    wanted = model(**batch).loss
    patch(model, backend=BACKEND)
    with pytest.warns(FallbackWarning, match="`abs`"):
        assert torch.equal(model(**batch).loss, wanted)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_a_backward_hook_on_the_head_runs(device):
    model = tiny_model("llama", device)
    model.lm_head.register_backward_hook(lambda _, grads, __: tuple(x if x is None else 3 * x for x in grads))
    with pytest.warns(FallbackWarning, match="hooks"):
        assert_as_stock(model, labelled_batch(device), fused=False)


def test_fp64_and_the_meta_device_fall_back(device):
    with pytest.warns(FallbackWarning, match="float64"):
        assert_as_stock(
            tiny_model("llama", device).double(), labelled_batch(device) | {"attention_mask": None}, fused=False
        )
    model, ids = tiny_model("llama", "meta"), torch.ones(1, 4, dtype=torch.int64, device="meta")
    patch(model)
    with pytest.warns(FallbackWarning, match="meta"):
        assert model(ids, labels=ids, attention_mask=torch.zeros(1, 1, 4, 4, device="meta")).loss.is_meta


def test_torch_func_falls_back(device):
    model, batch = tiny_model("llama", device), labelled_batch(device)
    wanted = step(model, batch)[1]
    patch(model)
    loss = torch.func.grad(lambda parameters: torch.func.functional_call(model, parameters, kwargs=batch).loss)
    with pytest.warns(FallbackWarning, match="torch.func"):
        assert_same_gradients(loss(dict(model.named_parameters())), wanted)
