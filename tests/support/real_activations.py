"""A real model's head and hidden states. Unlike random ones, they have outliers and confident tokens."""

import functools
import os
from pathlib import Path

import pytest
import torch

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "granite": "ibm-granite/granite-4.0-350m",
}
TOKENS = 1024
CACHE = Path(__file__).parents[2] / ".pytest_cache" / "real-activations"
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


def real_activations(name="smollm2"):
    """A dict of fresh CPU tensors; skips the calling test when the model is out of reach.

    hidden [1024, H] and weight [V, H] are bf16. labels [1024] holds each row's next token, and
    mask [1024] is True where the model sampled that token and False where it belongs to a prompt.
    A folder that LOGITLESS_ACTIVATIONS names, such as a copy of CACHE, stands in for the models.
    """
    return {key: tensor.clone() for key, tensor in _load(name).items()}


@functools.cache
def _load(name):
    path = Path(os.environ.get("LOGITLESS_ACTIVATIONS", CACHE)) / f"{name}.pt"
    if not path.exists():
        activations = _sample(MODELS[name])
        path.parent.mkdir(exist_ok=True, parents=True)
        partial = path.with_suffix(f".{os.getpid()}")  # parallel workers never read half a file
        torch.save(activations, partial)
        partial.replace(path)
    return torch.load(path)


@torch.no_grad()
def _sample(name):
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    except OSError as error:
        pytest.skip(f"cannot load {name}, and LOGITLESS_ACTIVATIONS is not set: {error}")

    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.chat_template = tokenizer.chat_template or "{% for x in messages %}{{ x.content }} {% endfor %}"
    chats = [
        [{"role": "system", "content": "Answer in detail."}, {"role": "user", "content": question}]
        for question in QUESTIONS
    ]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    states = []  # the final norm's output: [B, prompt length, H], then [B, 1, H] for each step
    (getattr(model.base_model, "norm", None) or model.base_model.ln_f).register_forward_hook(
        lambda module, args, output: states.append(output)
    )
    steps = 64
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        ids = model.generate(**prompts, do_sample=True, top_k=0, min_new_tokens=steps, max_new_tokens=steps)

    real = torch.nn.functional.pad(prompts.attention_mask, (0, steps - 1), value=1).bool()
    sampled = torch.zeros_like(real)
    sampled[:, -steps:] = True
    return {
        "hidden": torch.cat(states, dim=1)[real][:TOKENS] / getattr(model.config, "logits_scaling", 1),
        "weight": model.lm_head.weight.detach().clone(),
        "labels": ids[:, 1:][real][:TOKENS].clone(),
        "mask": sampled[real][:TOKENS].clone(),
    }
