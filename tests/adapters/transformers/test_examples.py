import runpy
import sys
import warnings
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

from tests.adapters.transformers.models import VOCAB, from_logits, tiny_model  # noqa: E402

EXAMPLES = Path(__file__).parents[3] / "examples"


def run_example(name, *arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return [line.split() for line in capsys.readouterr().out.splitlines()]


def save_with_tokenizer(model, folder):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(folder)
    model.save_pretrained(folder)


def test_score_text(tmp_path, monkeypatch, capsys):
    model = tiny_model("granite", "cpu")
    save_with_tokenizer(model, tmp_path)

    arguments = ("w5 w9 w40 w7", "--model", tmp_path, "--temperature", 0.5)
    rows = run_example("score_text.py", *arguments, monkeypatch=monkeypatch, capsys=capsys)[-5:-2]
    batch = {"input_ids": torch.tensor([[5, 9, 40, 7]]), "attention_mask": torch.ones(1, 4)}
    wanted = torch.cat(from_logits(model, batch, 0.5)[:2]).T[1:].float()
    assert [row[0] for row in rows] == ["'w9'", "'w40'", "'w7'"]
    printed = torch.tensor([[float(cell) for cell in row[1:]] for row in rows])
    torch.testing.assert_close(printed, wanted, atol=2e-4, rtol=0)


def test_distill_on_policy(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("logitless.ops.plan.obstacle", lambda device: "as for a user without a GPU")
    student, teacher, prompts, saved = (tmp_path / name for name in ("student", "teacher", "prompts.txt", "saved"))
    save_with_tokenizer(tiny_model("llama", "cpu"), student)
    save_with_tokenizer(tiny_model("gemma2", "cpu", hidden_size=48), teacher)
    prompts.write_text("\n".join(" ".join(f"w{3 + i + j}" for j in range(1 + i % 3)) for i in range(12)))

    arguments = ("--student", student, "--teacher", teacher, "--prompts", prompts, "--save", saved)
    settings = ("--steps", 12, "--new-tokens", 6, "--learning-rate", 0.02)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "logitless is using its slower")
        warnings.filterwarnings("error", "logitless computes")
        rows = run_example("distill_on_policy.py", *arguments, *settings, monkeypatch=monkeypatch, capsys=capsys)
    before, after = (float(row[-1]) for row in rows if row[0] == "held-out")
    assert after < 0.8 * before and (saved / "model.safetensors").exists()


def test_compare_training(device, monkeypatch, capsys):
    text = "the quick brown fox jumps over the lazy dog. " * 20  # a small vocabulary, for the interpreter
    monkeypatch.setattr("pydoc_data.topics.topics", {"": text})
    arguments = ("--steps", 4, "--batch", 2, "--length", 8, "--width", 32)
    rows = run_example("compare_training.py", *arguments, monkeypatch=monkeypatch, capsys=capsys)[-2:]
    assert [row[0] for row in rows] == ["linear_logprobs", "linear_token_loss"]
    for row in rows:
        first, last, _, loss_gap, _, _, _, entropy_gap = map(float, row[1:])
        assert last < first - 0.05
        # A GPU multiplies in bf16, and the reference's head in fp32.
        assert max(loss_gap, entropy_gap) < (5e-3 if device.type == "cuda" else 1e-5)
