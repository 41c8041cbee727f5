"""Distils a larger model into a smaller one on the student's own samples, over the whole vocabulary.

Each step samples responses from the student, runs both models on them, and lowers the reverse KL between their
next-token distributions. The loss makes neither model's logits. The two must share a tokenizer.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from logitless.adapters.transformers import causal_lm_logprobs, causal_lm_teacher

TOPICS = ("rainbows", "volcanoes", "vaccines", "inflation", "tides", "compilers", "bees", "glaciers", "chess", "sleep")
QUESTIONS = ("Explain {} to a child.", "Give one surprising fact about {}.", "Write a short poem about {}.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a name or a folder")
    parser.add_argument("--prompts", type=Path, help="a text file with one prompt a line; 30 are built in")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4, help="prompts in a step; as many again are held out")
    parser.add_argument("--new-tokens", type=int, default=32, help="the longest response")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--save", type=Path, help="a folder for the trained student")
    args = parser.parse_args()
    if args.prompts:
        args.prompts = [line for line in args.prompts.read_text(encoding="utf-8").splitlines() if line.strip()]
    else:
        args.prompts = [question.format(topic) for topic in TOPICS for question in QUESTIONS]
    if not 0 < 2 * args.batch <= len(args.prompts):
        parser.error(f"--batch is {args.batch}, with {len(args.prompts)} prompts. Pass from 1 to half their number")
    return args


def sample(student: Any, tokenizer: Any, prompts: list[str], new_tokens: int) -> dict[str, Tensor]:
    """The prompts with the student's responses. `labels` marks the responses, each up to its end-of-text token."""
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(
        prompts, padding=True, add_special_tokens=not tokenizer.chat_template, return_token_type_ids=False
    ).convert_to_tensors("pt")
    inputs, end = inputs.to(student.device), tokenizer.eos_token_id
    unfiltered = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    ids = student.generate(**inputs, **unfiltered, max_new_tokens=new_tokens, eos_token_id=end, pad_token_id=end)
    prompt_length = inputs.input_ids.shape[1]
    is_end = ids[:, prompt_length:] == end
    in_response = is_end.cumsum(1) - is_end.long() == 0
    attended = torch.cat([inputs.attention_mask, in_response], dim=1)
    labels = ids.masked_fill(attended == 0, -100)
    labels[:, :prompt_length] = -100
    return {"input_ids": ids, "attention_mask": attended, "labels": labels}


def reverse_kl(student: Any, teacher: Any, batch: dict[str, Tensor], vocab_size: int) -> Tensor:
    """The mean over the responses' tokens."""
    out = causal_lm_logprobs(
        student, batch, teacher=causal_lm_teacher(teacher, batch), vocab_size=vocab_size, entropy=False
    )
    return out.divergence.sum() / (batch["labels"] != -100).sum()


def main() -> None:
    args = parse_arguments()
    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.student, padding_side="left")
    if tokenizer.get_vocab() != AutoTokenizer.from_pretrained(args.teacher).get_vocab():
        raise SystemExit(f"{args.student} and {args.teacher} have different tokenizers. Pass two that share one")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
        for name in (args.student, args.teacher)
    )
    optimizer = torch.optim.AdamW(student.parameters(), lr=args.learning_rate, weight_decay=0)
    random.shuffle(args.prompts)
    held_out = sample(student, tokenizer, args.prompts[: args.batch], args.new_tokens)

    def report(when: str) -> None:
        with torch.no_grad():
            print(f"held-out KL {when}: {reverse_kl(student, teacher, held_out, len(tokenizer)):.3f}")

    report("before")
    for step in range(1, args.steps + 1):
        batch = sample(student, tokenizer, random.sample(args.prompts[args.batch :], args.batch), args.new_tokens)
        loss = reverse_kl(student, teacher, batch, len(tokenizer))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:3}  KL {loss.item():.3f}", flush=True)
    report("after")
    if args.save:
        student.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    main()
