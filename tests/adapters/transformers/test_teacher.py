"""Distillation between two Transformers models equals that from both models' real logits."""

import dataclasses

import pytest
import torch

pytest.importorskip("transformers")

from logitless import Teacher, linear_logprobs  # noqa: E402
from logitless.adapters.transformers import causal_lm_logprobs, causal_lm_teacher  # noqa: E402
from tests.adapters.transformers.models import (  # noqa: E402
    BACKEND,
    LENGTH,
    VOCAB,
    LogitsSpy,
    assert_same_gradients,
    close,
    from_logits,
    gradients,
    padded_batch,
    tiny_model,
)

pytestmark = pytest.mark.filterwarnings("error:logitless computes")  # falling back must be expected


def kl(log_p, log_q):
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def mixture(student, teacher):
    mixed = (0.3 * teacher.exp() + 0.7 * student.exp()).log()
    return 0.3 * kl(teacher, mixed) + 0.7 * kl(student, mixed)


DIVERGENCES = {"reverse_kl": kl, "forward_kl": lambda student, teacher: kl(teacher, student), 0.3: mixture}


def assert_matches_logits(student, larger, batch, divergence="reverse_kl", backend=BACKEND):
    """Returns whether logits were made."""
    with LogitsSpy() as spy:
        teacher = causal_lm_teacher(larger, batch)
        out = causal_lm_logprobs(
            student, batch, teacher=teacher, divergence=divergence, temperature=1.3, backend=backend
        )
        got = gradients(student, out.divergence.sum())
    with torch.no_grad():
        teacher_log_probs, _, teacher_log_p = from_logits(larger, batch, 1.3)
    wanted = DIVERGENCES[divergence](from_logits(student, batch, 1.3)[2], teacher_log_p)
    close(out.divergence, wanted)
    close(out.teacher_log_probs, teacher_log_probs)
    assert_same_gradients(got, gradients(student, wanted.sum()))
    assert all(p.grad is None for p in larger.parameters())
    return spy.seen


@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize("student, teacher", [("granite", "gemma2"), ("gemma2", "phi"), ("llama", "gpt2")])
def test_divergence(student, teacher, divergence, device):
    larger = tiny_model(teacher, device, hidden_size=48)
    assert not assert_matches_logits(tiny_model(student, device), larger, padded_batch(device), divergence)


def test_each_backend(device, backend):
    larger = tiny_model("gemma2", device, hidden_size=48)
    assert_matches_logits(tiny_model("granite", device), larger, padded_batch(device), backend=backend)


def test_a_student_that_falls_back(device):
    student = tiny_model("llama", device)
    student.lm_head.register_forward_hook(lambda _, __, x: x.clamp(max=1))
    with pytest.warns(UserWarning, match="full logits"):
        assert_matches_logits(student, tiny_model("gemma2", device), padded_batch(device))


@pytest.mark.parametrize("with_positions", [False, True])
def test_hidden_states_are_laid_out_as_the_model_gives_them(with_positions, device):
    """With position_ids the padding stays where it is; without, it moves and comes back."""
    student, larger, batch = tiny_model("granite", device), tiny_model("llama", device), padded_batch(device)
    positions = {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}
    cached = larger.model(**batch | positions).last_hidden_state.detach()
    batch |= positions if with_positions else {}
    teacher, attended = causal_lm_teacher(larger, batch), batch["attention_mask"].bool()
    close(teacher.hidden[attended], cached[attended])
    by_hand = Teacher(cached.cpu(), larger.lm_head.weight.detach())
    got, wanted = (
        causal_lm_logprobs(student, batch, teacher=x, backend=BACKEND).divergence for x in (by_hand, teacher)
    )
    close(got, wanted)


def test_weights_that_are_padded_differently(device):
    student, batch = tiny_model("llama", device), padded_batch(device)
    larger = tiny_model("gemma2", device, vocab_size=VOCAB + 7)
    teacher = causal_lm_teacher(larger, batch)
    with pytest.raises(ValueError, match="pass vocab_size"):
        causal_lm_logprobs(student, batch, teacher=teacher, backend=BACKEND)
    out = causal_lm_logprobs(student, batch, teacher=teacher, vocab_size=VOCAB, backend=BACKEND)
    larger.resize_token_embeddings(VOCAB)
    close(out.divergence, kl(from_logits(student, batch)[2], from_logits(larger, batch)[2]))


def test_a_teacher_for_another_batch_is_refused(device):
    model, batch = tiny_model("llama", device), padded_batch(device)
    teacher = causal_lm_teacher(model, {"input_ids": batch["input_ids"][:, 1:]})
    with pytest.raises(ValueError, match=rf"teacher.hidden has shape \[3, {LENGTH - 1}, 32\].*\[3, {LENGTH}, H\]"):
        causal_lm_logprobs(model, batch, teacher=teacher)


def test_a_teacher_with_lora_on_its_head(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, target_modules=["lm_head"])
    larger = peft.get_peft_model(tiny_model("granite", device), config)
    assert not assert_matches_logits(tiny_model("llama", device), larger, padded_batch(device))


def test_a_model_that_changes_its_logits_cannot_teach(device):
    model = tiny_model("llama", device)
    model.lm_head.register_forward_hook(lambda _, __, x: x.clamp(max=1))
    with pytest.raises(ValueError, match="cannot be a Teacher"), pytest.warns(UserWarning, match="`clamp`"):
        causal_lm_teacher(model, padded_batch(device))


def load_other_weights(model):
    model.load_state_dict({name: 1.1 * x for name, x in model.state_dict().items()})


def step_a_fused_optimizer(model):
    model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)
    torch.optim.AdamW(model.parameters(), fused=True).step()


def average_through_data(model):
    model.lm_head.weight.data.mul_(0.99)


@pytest.mark.parametrize("change", [load_other_weights, step_a_fused_optimizer, average_through_data])
def test_a_teacher_does_not_follow_the_live_weight(change, device):
    device = "cpu" if change is average_through_data else device  # on a GPU this one is a device assertion
    model, batch = tiny_model("llama", device), padded_batch(device)
    teacher, old = causal_lm_teacher(model, batch), from_logits(model, batch)[2].detach()
    kept = dataclasses.replace(teacher, weight=teacher.weight.clone())
    change(model)
    with pytest.raises(RuntimeError, match="the teacher's weight has changed"):
        causal_lm_logprobs(model, batch, teacher=teacher, backend="unfused")
    with pytest.raises(RuntimeError, match="the teacher's weight has changed"):
        linear_logprobs(teacher.hidden, model.lm_head.weight, None, teacher=teacher, backend="unfused")
    out = causal_lm_logprobs(model, batch, teacher=kept, backend="unfused")
    close(out.divergence, kl(from_logits(model, batch)[2], old))
