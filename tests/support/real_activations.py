"""A real model's head and hidden states. Unlike random ones, they have outliers and confident tokens."""

import functools
import os
from pathlib import Path

import pytest
import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 1024
CACHE = Path(__file__).parents[2] / ".pytest_cache" / "real-activations-1.pt"
QUESTIONS = [
    "Write a Python function that reverses a string.",
    "Count from one to forty in words.",
    "Tell a story about a lighthouse keeper.",
    "What is 17 times 23? Show each step.",
    "Explain why the sky is blue.",
    "List the planets in order, with one fact on each.",
    "Write a JSON record that describes a book.",
    "Give me a recipe for pancakes.",
    "Write a poem about the first snow.",
    "How does a binary search work?",
    "Write a polite email that asks for a day off.",
    "What caused the fall of the Roman Empire?",
]


def real_activations():
    """A dict of fresh CPU tensors; skips the calling test when the model is out of reach.

    hidden [1024, 576] and weight [49152, 576] are bf16. labels [1024] holds each row's next token, and
    mask [1024] is True where the model sampled that token and False where it belongs to a prompt.
    The file that LOGITLESS_ACTIVATIONS names, such as a copy of CACHE, stands in for the model.
    """
    return {name: tensor.clone() for name, tensor in _load().items()}


@functools.cache
def _load():
    if path := os.environ.get("LOGITLESS_ACTIVATIONS"):
        return torch.load(path)
    if not CACHE.exists():
        activations = _sample()
        CACHE.parent.mkdir(exist_ok=True)
        partial = CACHE.with_suffix(f".{os.getpid()}")  # parallel workers never read half a file
        torch.save(activations, partial)
        partial.replace(CACHE)
    return torch.load(CACHE)


@torch.no_grad()
def _sample():
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    except OSError as error:
        pytest.skip(f"cannot load {MODEL}, and LOGITLESS_ACTIVATIONS is not set: {error}")

    chats = [
        [{"role": "system", "content": "Answer in detail."}, {"role": "user", "content": question}]
        for question in QUESTIONS
    ]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    states = []  # the final norm's output: [B, prompt length, H], then [B, 1, H] for each step
    model.model.norm.register_forward_hook(lambda module, args, output: states.append(output))
    steps = 64
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        ids = model.generate(**prompts, do_sample=True, top_k=0, min_new_tokens=steps, max_new_tokens=steps)

    real = torch.nn.functional.pad(prompts.attention_mask, (0, steps - 1), value=1).bool()
    sampled = torch.zeros_like(real)
    sampled[:, -steps:] = True
    return {
        "hidden": torch.cat(states, dim=1)[real][:TOKENS].clone(),
        "weight": model.lm_head.weight.detach().clone(),
        "labels": ids[:, 1:][real][:TOKENS].clone(),
        "mask": sampled[real][:TOKENS].clone(),
    }
