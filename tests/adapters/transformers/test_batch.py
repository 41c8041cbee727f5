"""Labels, options, padding and packed sequences line up with the batch."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from logitless.adapters.transformers import causal_lm_logprobs  # noqa: E402
from tests.adapters.transformers.models import (  # noqa: E402
    LENGTH,
    VOCAB,
    assert_same_gradients,
    close,
    from_logits,
    gradients,
    padded_batch,
    tiny_model,
)

pytestmark = pytest.mark.filterwarnings("error:logitless computes")  # falling back must be expected


def test_labels_give_the_models_own_loss(device):
    model, ids = tiny_model("gemma2", device), padded_batch(device)["input_ids"]
    labels = ids.masked_fill(torch.arange(LENGTH, device=device) < 5, -100)
    batch = {"input_ids": ids, "labels": labels}
    out = causal_lm_logprobs(model, batch, entropy=False, backend="unfused")
    assert out.entropy is None and not out.log_probs[:, :5].any() and batch["labels"] is labels
    close(-out.log_probs.sum() / (labels != -100).sum(), model(**batch).loss)


@pytest.mark.parametrize("ignore_index", [-1, 7])
def test_a_label_of_minus_100_is_skipped_under_any_ignore_index(ignore_index, device):
    model, ids = tiny_model("llama", device), torch.tensor([[3, 4, 5, 7, 8]], device=device)
    wanted, _, _ = from_logits(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    batch = {"input_ids": ids, "labels": torch.tensor([[3, -100, 5, ignore_index, 8]], device=device)}
    out = causal_lm_logprobs(model, batch, ignore_index=ignore_index, backend="unfused")
    close(out.log_probs, wanted * torch.tensor([0, 0, 1, 0, 1], device=device))


def test_options_line_up_with_input_ids(device):
    model, batch = tiny_model("cohere", device), padded_batch(device)
    temperature = torch.tensor([[0.5], [1.0], [2.0]])  # on the CPU, wherever the model is
    mask = torch.arange(LENGTH, device=device)[None] % 3 > 0
    ids = torch.randint(VOCAB, (3, LENGTH, 4), device=device)
    options = {"temperature": temperature, "mask": mask, "score_ids": ids, "top_k": 2, "backend": "unfused"}
    out = causal_lm_logprobs(model, batch, **options)
    got = gradients(model, out.scores.sum())
    log_p = from_logits(model, batch, temperature)[2] * mask[..., None]
    close(out.scores, log_p.gather(2, ids))
    close(out.top_log_probs, log_p.topk(2).values)
    assert_same_gradients(got, gradients(model, log_p.gather(2, ids).sum()))


def test_logsumexp_and_mean_logit_line_up_too(device):
    model, batch = tiny_model("gemma2", device), padded_batch(device)
    out = causal_lm_logprobs(model, batch, logsumexp=True, mean_logit=True, backend="unfused")
    logits = model(batch["input_ids"][:1, 4:]).logits[0, :-1]  # the sequence that is padded on the left
    close(out.logsumexp[0, 5:], logits.logsumexp(-1))
    close(out.mean_logit[0, 5:], logits.mean(-1))


def test_given_position_ids_are_kept(device):
    model, batch = tiny_model("gpt2", device), padded_batch(device)
    batch = {name: value[:2] for name, value in batch.items()}
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    out = causal_lm_logprobs(model, batch | {"position_ids": positions}, backend="unfused")
    close(out.log_probs, from_logits(model, batch)[0])


def test_packed_sequences_do_not_score_each_other(device):
    model, ids = tiny_model("llama", device), torch.arange(10, 18, device=device)
    packed = {"input_ids": ids[None], "position_ids": torch.arange(8, device=device)[None] % 4}
    apart = {"input_ids": ids.view(2, 4), "attention_mask": torch.ones(2, 4, device=device)}
    out = causal_lm_logprobs(model, packed, backend="unfused")
    close(out.log_probs.view(2, 4), from_logits(model, apart)[0])


def test_packed_sequences_with_multimodal_positions(device):
    """Of the four axes that Qwen's models take, the first is the text's, and marks the sequences."""
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.Qwen3_5TextConfig(**sizes, layer_types=["full_attention"], num_key_value_heads=2)
    model = transformers.Qwen3_5ForCausalLM(config).to(device)
    ids, positions = torch.arange(10, 18, device=device)[None], torch.arange(8, device=device)[None] % 4
    flat, axes = (
        causal_lm_logprobs(model, {"input_ids": ids, "position_ids": x}, backend="unfused").log_probs
        for x in (positions, positions.expand(4, 1, 8))
    )
    assert flat[0, 4] == 0
    close(axes, flat)


@pytest.mark.parametrize("extra", ["position_ids", "use_cache"])
def test_the_token_after_a_gap_is_scored(extra, device):
    model, mask = tiny_model("llama", device), torch.tensor([[1, 1, 0, 0, 1, 1], [0, 1, 1, 0, 1, 0]], device=device)
    batch = {"input_ids": torch.arange(10, 22, device=device).view(2, 6), "attention_mask": mask}
    options = {"temperature": torch.linspace(0.5, 2, 6, device=device)[None], "backend": "unfused"}
    more = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0), "use_cache": False}
    want = causal_lm_logprobs(model, batch, **options).log_probs
    assert (want != 0).sum(1).tolist() == [3, 2]
    close(causal_lm_logprobs(model, batch | {extra: more[extra]}, **options).log_probs, want)


@pytest.mark.parametrize(
    "inert",
    [
        {"output_hidden_states": False},
        {"output_attentions": True},
        {"num_items_in_batch": torch.tensor(7)},
        {"advantages": torch.ones(3, LENGTH)},
    ],
)
def test_an_input_that_the_model_does_not_read_changes_nothing(inert, device):
    model, batch = tiny_model("gpt2", device), padded_batch(device)
    close(causal_lm_logprobs(model, batch | inert, backend="unfused").log_probs, from_logits(model, batch)[0])


def test_a_model_that_expects_left_padding_keeps_it(device):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "dim_head": 8, "dim_ff": 16, "num_hidden_layers": 1}
    model = transformers.CpmAntForCausalLM(transformers.CpmAntConfig(vocab_size=VOCAB, **sizes)).to(device)
    ids = torch.tensor([[0, 0, 5, 6, 7]], device=device)
    out = causal_lm_logprobs(model, {"input_ids": ids, "attention_mask": ids != 0}, backend="unfused")
    close(out.log_probs[0, 3:], model(ids).logits[0, 2:4].log_softmax(-1).gather(1, ids[0, 3:, None])[:, 0])
