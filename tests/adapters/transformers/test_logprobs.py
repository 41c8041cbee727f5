import contextlib
import warnings

import pytest
import torch

transformers = pytest.importorskip("transformers")

from logitless.adapters.transformers import causal_lm_logprobs, causal_lm_token_loss  # noqa: E402
from tests.adapters.transformers.models import (  # noqa: E402
    BACKEND,
    FAMILIES,
    LENGTH,
    VOCAB,
    LogitsSpy,
    Replicated,
    assert_same_gradients,
    close,
    from_logits,
    gradients,
    objective,
    padded_batch,
    tiny_model,
)
from tests.hosts.changes import Reversed, double_the_gradient, set_an_entry  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:logitless computes")  # falling back must be expected


def assert_matches_logits(model, device, backend="unfused"):
    batch = padded_batch(device)
    temperature = torch.linspace(0.6, 1.5, 3 * LENGTH, device=device).view(3, LENGTH)
    out = causal_lm_logprobs(model, batch, temperature=temperature, backend=backend)
    got = gradients(model, objective(out.log_probs, out.entropy))
    log_probs, entropy, _ = from_logits(model, batch, temperature)
    close(out.log_probs, log_probs)
    close(out.entropy, entropy)
    assert_same_gradients(got, gradients(model, objective(log_probs, entropy)))
    return got


def count_forwards(model):
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    return calls


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_its_logits(family, device):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this Transformers has no {family}")
    assert_matches_logits(tiny_model(family, device), device, BACKEND)


@pytest.mark.parametrize("family", ["gemma2", "phi"])
def test_each_backend(family, device, backend):
    assert_matches_logits(tiny_model(family, device), device, backend)


def test_no_logits_are_made(device):
    model, batch = tiny_model("gemma2", device), padded_batch(device)
    with LogitsSpy() as stock:
        model(**batch)
    with LogitsSpy() as ours:
        causal_lm_logprobs(model, batch, backend="unfused").log_probs.sum().backward()
    assert stock.seen and not ours.seen


def test_the_transform_is_that_of_each_call_and_no_forward_is_repeated(device):
    plain, capped = tiny_model("llama", device), tiny_model("gemma2", device)
    plain_calls, capped_calls = count_forwards(plain), count_forwards(capped)
    for _ in range(3):
        for model in (plain, capped):
            causal_lm_logprobs(model, padded_batch(device), backend="unfused")
    assert (len(plain_calls), len(capped_calls)) == (3, 3)
    for cap in (0.7, None):
        capped.config.final_logit_softcapping = cap
        assert_matches_logits(capped, device)


def test_config_keys_that_the_model_ignores_are_ignored(device):
    assert_matches_logits(tiny_model("llama", device, final_logit_softcapping=1.0, logit_scale=3.0), device)


def test_a_hook_that_scales_and_caps_stays_fused(device):
    model = tiny_model("cohere", device)
    model.lm_head.register_forward_hook(lambda _, __, x: 5 * torch.tanh(x.float() / 2).contiguous())
    assert_matches_logits(model, device)


@pytest.mark.parametrize(
    "change",
    [
        set_an_entry,
        double_the_gradient,
        Reversed.apply,
        lambda x: x.clamp(max=1),
        lambda x: x.tanh().tanh(),
        lambda x: x * -1,
        lambda x: x.add_(x.detach().sin()),
        lambda x: x.roll(1, 2),
        lambda x: x * torch.linspace(1, 2, VOCAB, device=x.device),
        lambda x: torch.cat([x[..., 1:], x[..., :1]], -1),
    ],
)
def test_any_other_change_falls_back_to_real_logits(change, device):
    model = tiny_model("granite", device)
    model.lm_head.register_forward_hook(lambda _, __, x: change(x))
    with pytest.warns(UserWarning, match="GraniteForCausalLM's full logits: its logits go through"):
        assert_matches_logits(model, device)
    calls = count_forwards(model)
    with pytest.warns(UserWarning, match="full logits"):
        causal_lm_logprobs(model, padded_batch(device))
    assert len(calls) == 1


@pytest.mark.parametrize("on_head", [True, False])
def test_logits_kept_for_later_are_the_real_ones(on_head, device):
    model, ids, kept = tiny_model("llama", device), padded_batch(device)["input_ids"], []
    module, pick = (model.lm_head, lambda x: x) if on_head else (model, lambda output: output.logits)
    with module.register_forward_hook(lambda _, __, output: kept.append(pick(output).float())):
        causal_lm_logprobs(model, {"input_ids": ids}, backend="unfused")
    with pytest.warns(UserWarning, match="full logits"):
        close(kept[-1], model(ids).logits)


def test_a_fallback_ends_with_its_cause(device):
    model, batch = tiny_model("gemma2", device), padded_batch(device)
    with model.lm_head.register_forward_hook(lambda _, __, x: x.clamp(max=1)), pytest.warns(UserWarning, match="clamp"):
        causal_lm_logprobs(model, batch, backend="unfused")
    with LogitsSpy() as spy:
        causal_lm_logprobs(model, batch, backend="unfused")
    assert not spy.seen


def test_a_data_parallel_replica_runs_its_own_head(device):
    model = tiny_model("granite", device)
    with pytest.warns(UserWarning, match="nn.DataParallel"):
        assert "module.lm_head.weight" in assert_matches_logits(Replicated(model), device)
    assert_matches_logits(model, device)


def test_a_backward_hook_on_the_head_is_kept(device):
    model = tiny_model("llama", device)
    model.lm_head.register_full_backward_pre_hook(lambda _, grads: (3 * grads[0],))
    with pytest.warns(UserWarning, match="full logits"):
        assert_matches_logits(model, device)


def test_a_head_with_its_own_backward_runs_for_real(device):
    class Matmul(torch.autograd.Function):  # as a 4-bit layer has
        @staticmethod
        def forward(ctx, x, weight):
            ctx.weight = weight
            return torch.nn.functional.linear(x, weight)

        backward = staticmethod(lambda ctx, grad: (grad @ ctx.weight, None))

    model = tiny_model("llama", device)
    forward = model.lm_head.forward = lambda x: Matmul.apply(x, model.lm_head.weight.detach())
    with pytest.warns(UserWarning, match="inside a torch.autograd.Function"):
        assert_matches_logits(model, device)
    assert model.lm_head.forward is forward


def test_frozen_head_and_gradient_checkpointing(device):
    model = tiny_model("llama", device).train()
    model.lm_head.requires_grad_(False)
    model.gradient_checkpointing_enable()
    assert "lm_head.weight" not in assert_matches_logits(model, device)


@pytest.mark.parametrize(
    "lora, fused",
    [
        ({"target_modules": ["q_proj", "down_proj"]}, True),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, True),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [5, 40]}, True),  # calls linear by keyword
        ({"target_modules": ["q_proj", "lm_head"]}, True),
        ({"target_modules": ["lm_head"], "use_dora": True}, False),
    ],
)
def test_peft(lora, fused, device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **lora)
    tied = "trainable_token_indices" in lora
    model = peft.get_peft_model(tiny_model("granite", device, tie_word_embeddings=tied), config).eval()
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.mul_(1.5)  # a saved copy of the head now differs from the original
    with contextlib.nullcontext() if fused else pytest.warns(UserWarning, match="full logits"):
        assert_matches_logits(model, device)
    with model.disable_adapter(), torch.no_grad():
        batch = padded_batch(device)
        close(causal_lm_logprobs(model, batch, backend="unfused").log_probs, from_logits(model, batch)[0])


def test_prompt_tuning_is_refused(device):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(tiny_model("llama", device), config)
    with warnings.catch_warnings(), pytest.raises(ValueError, match=r"logits of shape \[3, 14, 97\]"):
        warnings.simplefilter("ignore")
        causal_lm_logprobs(model, padded_batch(device))


def test_the_routers_loss_comes_back(device):
    model, batch = tiny_model("mixtral", device), {name: x[1:2] for name, x in padded_batch(device).items()}
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    out = causal_lm_logprobs(model, batch, backend="unfused")
    loss = -out.log_probs.sum() / (batch["attention_mask"].sum() - 1) + model.router_aux_loss_coef * out.aux_loss
    assert_same_gradients(gradients(model, loss), gradients(model, model(**batch).loss))
    assert causal_lm_logprobs(model, batch | {"output_router_logits": False}, backend="unfused").aux_loss is None


def test_the_models_other_outputs_come_back_lined_up_with_the_batch(device):
    model, batch = tiny_model("mixtral", device), padded_batch(device)
    batch |= {"output_hidden_states": True, "output_attentions": True}
    _, outputs = causal_lm_logprobs(model, batch, return_outputs=True, backend="unfused")
    attended = batch["attention_mask"].bool()
    stock = model(**batch, position_ids=(attended.cumsum(1) - 1).clamp(min=0))
    pairs = attended[:, :, None] & attended[:, None]
    close(outputs.hidden_states[-1][attended], stock.hidden_states[-1][attended])
    close(outputs.attentions[0].movedim(1, -1)[pairs], stock.attentions[0].movedim(1, -1)[pairs])
    close(outputs.router_logits[0][attended.flatten()], stock.router_logits[0][attended.flatten()])
    assert outputs.logits is None and outputs.hidden_states[-1].requires_grad


def test_a_loss_in_one_pass(device, backend):
    model, batch = tiny_model("gemma2", device), padded_batch(device)
    weights = torch.linspace(-1, 2, 3 * LENGTH, device=device).view(3, LENGTH)
    loss, out = causal_lm_token_loss(
        model, batch, lambda out, w: w * out.log_probs + 0.3 * out.entropy, weights, temperature=0.8, backend=backend
    )
    log_probs, entropy, _ = from_logits(model, batch, 0.8)
    close(out.log_probs, log_probs)
    close(loss, objective(log_probs, entropy), atol=1e-4)
    assert_same_gradients(gradients(model, loss), gradients(model, objective(log_probs, entropy)))


def test_inputs_embeds_get_their_gradient(device):
    model, batch = tiny_model("llama", device), padded_batch(device)
    embeds = model.get_input_embeddings()(batch["input_ids"])
    inputs = {
        "inputs_embeds": embeds,
        "labels": batch["input_ids"],
        "attention_mask": batch["attention_mask"],
    }
    got = gradients(model, causal_lm_logprobs(model, inputs, backend="unfused").log_probs.sum())
    assert_same_gradients(got, gradients(model, from_logits(model, batch)[0].sum()))


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_logits_are_not_rounded(autocast, device):
    model, batch = tiny_model("llama", device), padded_batch(device)
    model, ids, states = model if autocast else model.bfloat16(), batch["input_ids"], []
    model.lm_head.register_forward_pre_hook(lambda _, args: states.append(args[0]))
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        out = causal_lm_logprobs(model, {"input_ids": ids}, backend="unfused")
    log_p = (states[0].bfloat16().double() @ model.lm_head.weight.bfloat16().double().T).log_softmax(-1)
    assert out.log_probs.dtype == torch.float32
    close(out.log_probs[:, 1:], log_p[:, :-1].gather(2, ids[:, 1:, None])[..., 0])


def test_inference_mode(device):
    model, batch = tiny_model("gemma2", device), padded_batch(device)
    with torch.inference_mode():
        close(causal_lm_logprobs(model, batch, backend="unfused").log_probs, from_logits(model, batch)[0])


def test_compiled_model(device):
    model = tiny_model("gemma2", device)
    compiled, batch = torch.compile(model, backend="eager"), padded_batch(device)
    out = causal_lm_logprobs(compiled, batch, backend="unfused")
    got = gradients(model, objective(out.log_probs, out.entropy))
    assert_same_gradients(got, gradients(model, objective(*from_logits(model, batch)[:2])))


def test_vision_language_model(device):
    text = tiny_model("cohere", device).config
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    vision = transformers.CLIPVisionConfig(image_size=4, patch_size=4, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=1)
    model = transformers.LlavaForConditionalGeneration(config).to(device).eval()
    batch = padded_batch(device) | {"pixel_values": torch.randn(3, 3, 4, 4, device=device)}
    ids, attended = batch["input_ids"], batch["attention_mask"]
    ids[:, 4] = 1  # one patch an image
    out = causal_lm_logprobs(model, batch, backend="unfused")
    log_p, wanted = model(**batch).logits.log_softmax(-1), torch.zeros_like(out.log_probs)
    for b, row in enumerate(attended):
        (where,) = row.nonzero(as_tuple=True)
        wanted[b, where[1:]] = log_p[b, where[:-1], ids[b, where[1:]]]
    close(out.log_probs, wanted)


def test_an_error_leaves_the_model_as_it_was(device):
    model = tiny_model("llama", device)
    with pytest.raises(ValueError, match="temperature"):
        causal_lm_logprobs(model, padded_batch(device), temperature=-1.0)

    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    for module in (model.model, model.lm_head, model):
        with module.register_forward_hook(run_out_of_memory), pytest.raises(torch.OutOfMemoryError):
            causal_lm_logprobs(model, padded_batch(device), backend="unfused")
    assert "forward" not in vars(model.lm_head)
    assert_matches_logits(model, device)


@pytest.mark.parametrize(
    "changes, options, error, message",
    [
        ({"input_ids": None}, {}, ValueError, r"batch\['input_ids'\] is None"),
        ({"input_ids": [[1, 2]]}, {}, ValueError, "return_tensors"),
        ({"labels": torch.ones(3, LENGTH - 1).long()}, {}, ValueError, "labels unshifted"),
        ({"logits_to_keep": 3}, {}, ValueError, "logits_to_keep.*mask="),
        ({}, {"mask": torch.ones(3, LENGTH - 1)}, ValueError, r"mask has shape \[3, 11\]"),
        ({}, {"temperature": torch.ones(3)}, ValueError, r"\[3, 1\] for one value a sample"),
        ({}, {"softcap": 30.0}, TypeError, "softcap=30.0 was passed, but the model decides"),
    ],
)
def test_bad_arguments(changes, options, error, message):
    with pytest.raises(error, match=message):
        causal_lm_logprobs(tiny_model("llama", "cpu"), padded_batch("cpu") | changes, **options)


def test_models_that_are_not_causal_lms_are_refused():
    sizes = {"vocab_size": VOCAB, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    masked = transformers.BertForMaskedLM(transformers.BertConfig(**sizes))
    for model in (tiny_model("llama", "cpu").model, masked):
        with pytest.raises(TypeError, match="AutoModelForCausalLM"):
            causal_lm_logprobs(model, padded_batch("cpu"))
