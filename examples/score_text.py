"""Prints each token's log-probability and entropy for a text under a Hugging Face model."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from logitless.adapters.transformers import causal_lm_logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="The capital of France is Paris, and that of Italy is Rome.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--temperature", type=float, default=1.0)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    batch = tokenizer(args.text, return_tensors="pt").to(device)
    if batch.input_ids.shape[1] < 2:
        parser.error(f"text {args.text!r} has under two tokens. The first is only context: pass a longer one")
    model = AutoModelForCausalLM.from_pretrained(args.model).to(device)
    with torch.no_grad():
        out = causal_lm_logprobs(model, batch, temperature=args.temperature)

    tokens = [repr(tokenizer.decode([token])) for token in batch.input_ids[0].tolist()]
    log_probs, entropy = out.log_probs[0, 1:], out.entropy[0, 1:]  # nothing predicts the first token
    print(f"{'token':<20}{'log-prob':>10}{'entropy':>10}\n{tokens[0]}")
    for token, logp, ent in zip(tokens[1:], log_probs.tolist(), entropy.tolist(), strict=True):
        print(f"{token:<20}{logp:>10.4f}{ent:>10.4f}")
    print(f"\n{len(log_probs)} tokens scored, perplexity {log_probs.mean().neg().exp():.2f}")


if __name__ == "__main__":
    main()
