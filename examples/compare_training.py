"""Trains one small Llama three ways from the same seed, and prints how far the curves differ.

The text is Python's own documentation, split into words. The loss is cross entropy less an entropy bonus.
Training amplifies any rounding, so a control run, the reference from weights nudged by one part in a
million, shows how much difference means nothing.
"""

import argparse
import re
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from logitless import linear_logprobs, linear_token_loss

ENTROPY_BONUS = 0.05
# (hidden, weight, labels) -> the loss summed over tokens, each token's log-prob, each token's entropy
Head = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def token_loss(log_probs: Tensor, entropy: Tensor) -> Tensor:
    return -log_probs - ENTROPY_BONUS * entropy


def fp32_logits(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    with torch.autocast(hidden.device.type, enabled=False):
        log_p = (hidden.float() @ weight.T).log_softmax(-1)
    log_probs, entropy = log_p.gather(-1, labels[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)
    return token_loss(log_probs, entropy).sum(), log_probs, entropy


def two_pass(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    out = linear_logprobs(hidden, weight, labels)
    return token_loss(out.log_probs, out.entropy).sum(), out.log_probs, out.entropy


def one_pass(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    loss, out = linear_token_loss(hidden, weight, labels, lambda x: token_loss(x.log_probs, x.entropy))
    return loss, out.log_probs, out.entropy


def load_text() -> Tensor:
    words = re.findall(r"\w+|[^\w\s]", " ".join(topics.values()))
    ids: dict[str, int] = {}
    return torch.tensor([ids.setdefault(word, len(ids)) for word in words])


def train(head: Head, text: Tensor, args: argparse.Namespace, nudge: float = 0.0) -> Tensor:
    """[steps, 2]: each step's mean cross entropy and mean entropy."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=int(text.max()) + 1,
        hidden_size=args.width,
        intermediate_size=2 * args.width,
        num_hidden_layers=2,
        num_attention_heads=2,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    starts = torch.randint(len(text) - args.length, (args.steps, args.batch, 1))
    batches = text[(starts + torch.arange(args.length + 1)).to(text.device)]
    for parameter in model.parameters():
        parameter.data *= 1 + nudge * torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(model.to(text.device).parameters(), lr=2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / args.steps)

    curves = []
    for ids in batches:
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            hidden = model.model(ids[:, :-1]).last_hidden_state
            loss, log_probs, entropy = head(hidden, model.lm_head.weight, ids[:, 1:])
        optimizer.zero_grad()
        (loss / log_probs.numel()).backward()
        optimizer.step()
        schedule.step()
        curves.append(torch.stack([-log_probs.detach().mean(), entropy.detach().mean()]))
    return torch.stack(curves).cpu()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"steps": 300, "batch": 16, "length": 64, "width": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args(argv)
    text = load_text().to("cuda" if torch.cuda.is_available() else "cpu")
    where = f"{torch.cuda.get_device_name()}, bf16 autocast" if text.is_cuda else "the CPU, fp32"
    print(f"{args.steps} steps of {args.batch * args.length} tokens, {text.max() + 1} words, on {where}")
    print(f"{'':<20}{'cross entropy':^38}{'entropy':^38}")
    print(f"{'':<20}" + f"{'first':>8}{'last':>8}{'mean gap':>11}{'max gap':>11}" * 2)

    reference = None
    for name, head, nudge in [
        ("fp32 logits", fp32_logits, 0.0),
        ("control", fp32_logits, 1e-6),
        ("linear_logprobs", two_pass, 0.0),
        ("linear_token_loss", one_pass, 0.0),
    ]:
        curves = train(head, text, args, nudge)
        reference = curves if reference is None else reference
        cells = [
            f"{curve[0]:>8.4f}{curve[-1]:>8.4f}{gap.mean():>11.1e}{gap.max():>11.1e}"
            for curve, gap in zip(curves.T, (curves - reference).abs().T, strict=True)
        ]
        print(f"{name:<20}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
