"""Real activations, from text that a Hugging Face model samples itself, as a policy does in RL."""

import sys
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from .activations import Activations

LONGEST_ROLLOUT = 256
PROMPTS = (
    "A train covers 180 km in 2 hours and 15 minutes. What is its mean speed? Reason step by step.",
    "Prove that the sum of two odd numbers is even.",
    "Solve 3x + 7 = 2x - 5, and check your answer.",
    "How many ways are there to choose 3 books out of 8? Explain.",
    "Write a Python function that merges two sorted lists, with tests.",
    "Write an SQL query that finds each customer's latest order, and explain it.",
    "What is the difference between a process and a thread?",
    "Describe a city as a JSON object with at least six fields.",
    "Explain how vaccines work to a curious teenager.",
    "Why does the Moon always show us the same side?",
    "Summarize the causes of the Industrial Revolution.",
    "Compare renting a home with buying one.",
    "Tell a short story about a clockmaker who loses track of time.",
    "Write a poem about a harbour at dawn.",
    "Draft an email that asks a supplier why a delivery is late.",
    "Plan three vegetarian dinners, with a shopping list.",
)


@torch.no_grad()
def sample_rollouts(name: str, tokens: int, device: torch.device) -> Activations:
    """`tokens` tokens sampled at temperature 1 from the whole vocabulary, with the hidden states that gave them."""
    if find_spec("transformers") is None:
        raise ValueError("--model needs Transformers; pip install transformers")
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32  # most CPUs are far slower in bf16
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left", trust_remote_code=False)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"--model got {name!r}; give a causal LM's name on the Hub, or its folder. {error}") from None
    model.to(device)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = _encode_prompts(tokenizer).to(device)

    head = model.get_output_embeddings()
    states: list[Tensor] = []  # the head's input at the last position: [prompts, H] for each call of the model
    head.register_forward_pre_hook(lambda module, args: states.append(args[0][:, -1].clone()))
    logits = model(**prompts).logits[:, -1]
    scale = _logit_scale(name, states[0], head.weight, logits)

    # A new config, because the model's own may cut the distribution with top-p or a repetition penalty.
    end_ids = model.generation_config.eos_token_id
    model.generation_config = GenerationConfig(
        do_sample=True,
        top_k=0,
        max_new_tokens=min(LONGEST_ROLLOUT, -(-tokens // len(PROMPTS))),
        eos_token_id=end_ids,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    hidden: list[Tensor] = []
    labels: list[Tensor] = []
    while sum(map(len, labels)) < tokens:
        print(f"Sampling from {name}: {sum(map(len, labels))} of {tokens} tokens.", file=sys.stderr, flush=True)
        states.clear()
        sampled = model.generate(**prompts)[:, prompts["input_ids"].shape[1] :]
        ends = torch.isin(sampled, torch.tensor([] if end_ids is None else end_ids).to(sampled))
        in_rollout = ends.cumsum(1) == ends.long()  # up to and including the first end token; padding follows it
        hidden.append(torch.stack(states[: sampled.shape[1]], dim=1)[in_rollout])
        labels.append(sampled[in_rollout])
    # The scale goes into the hidden states, since most peers have no option for it.
    scaled = torch.cat(hidden)[:tokens] * scale
    return Activations(scaled.bfloat16().cpu(), head.weight.detach().bfloat16().cpu(), torch.cat(labels)[:tokens].cpu())


def _encode_prompts(tokenizer: Any) -> Any:
    common = {"padding": True, "return_tensors": "pt"}
    if not tokenizer.chat_template:
        return tokenizer([f"{prompt}\n" for prompt in PROMPTS], return_token_type_ids=False, **common)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True, **common)


def _logit_scale(name: str, hidden: Tensor, weight: Tensor, logits: Tensor) -> float:
    """The number by which the model multiplies hidden @ weight.T. A model that does more to it is refused."""
    product, logits = (hidden @ weight.T).double(), logits.double()
    if product.shape == logits.shape:
        scale = float((product * logits).sum() / product.square().sum())
        if (logits - scale * product).norm() < 0.01 * logits.norm():  # bf16's rounding leaves a third of this
            return scale
    raise ValueError(
        f"--model got {name!r}, whose logits are not a multiple of hidden @ weight.T; "
        "give a model without a bias or a softcap on its logits, which most peers lack"
    )
