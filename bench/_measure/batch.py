"""The inputs of a case. They come from a seed, so every process makes the same ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._cases import Case, Draws, K, half
from .._shapes import Shape
from .place import Place

LOGIT_STD = 3.0
SAMPLED_TOKENS = 256
SAMPLED_ROWS = 1024


@dataclass(frozen=True)
class Batch:
    hidden: Tensor  # [N, H]
    weight: Tensor  # [V, H], this rank's rows
    labels: Tensor  # [N]
    upstream: tuple[Tensor, Tensor]  # [N] each: the gradients of log-prob and of entropy
    options: dict[str, Any]  # keywords of linear_logprobs

    @property
    def leaves(self) -> dict[str, Tensor]:
        """The inputs that get a gradient, by the name of that gradient."""
        both = {"d_hidden": self.hidden, "d_weight": self.weight}
        return {name: leaf for name, leaf in both.items() if leaf.requires_grad}

    def sample(self, name: str) -> Tensor:
        """The rows of a result that are compared with fp64: evenly spaced, the last included."""
        source, most = (self.weight, SAMPLED_ROWS) if name == "d_weight" else (self.hidden, SAMPLED_TOKENS)
        rows = torch.linspace(0, len(source) - 1, min(most, len(source)), dtype=torch.float64)
        return rows.round().long().to(source.device)


def make_batch(shape: Shape, case: Case, place: Place) -> Batch:
    tokens, vocab, device = shape.tokens, shape.vocab * place.ranks, place.device
    rng = torch.Generator(device).manual_seed(0)

    def empty(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    hidden = empty(tokens, shape.hidden, dtype=torch.bfloat16).normal_(generator=rng)
    labels = empty(tokens, dtype=torch.int64).random_(vocab, generator=rng)
    upstream = empty(tokens).normal_(generator=rng), empty(tokens).normal_(generator=rng)
    kept = torch.randperm(tokens, generator=rng, device=device) < half(tokens)
    k = min(K, shape.vocab)
    first_ids = empty(tokens, 1, dtype=torch.int64).random_(vocab, generator=rng)
    ids = (first_ids + torch.arange(k, device=device) * (vocab // k)) % vocab  # distinct in a row
    options = case.options(Draws(kept, ids, temperature=empty(tokens).uniform_(0.7, 1.3, generator=rng)))
    if case.half_scored:
        options["mask"] = kept
    if case.half_zero_grad:
        upstream = upstream[0] * kept, upstream[1] * kept

    rng.manual_seed(1 + place.rank)
    weight = empty(shape.vocab, shape.hidden, dtype=torch.bfloat16)
    weight.normal_(std=LOGIT_STD / shape.hidden**0.5, generator=rng)
    hidden.requires_grad_(case.backward)
    weight.requires_grad_(case.backward and not case.frozen_weight)
    return Batch(hidden, weight, labels, upstream, options)
