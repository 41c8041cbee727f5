"""The inputs of a case. They come from a seed or from a file, so every process makes the same ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import logitless

from .._cases import OP, Case, Draws, half
from .._shapes import Shape
from .activations import Activations
from .place import Place

LOGIT_STD = 3.0
ENTROPY_BONUS = 0.01  # in the losses of the RL trainers
SAMPLED_TOKENS = 256
SAMPLED_ROWS = 1024
PROJECTED_COLUMNS = 64


@dataclass(frozen=True)
class Batch:
    hidden: Tensor  # [N, H]
    weight: nn.Parameter  # [V, H], this rank's rows
    labels: Tensor  # [N]
    upstream: dict[str, Tensor]  # [N] each: the loss's gradient in each output that it uses
    options: dict[str, Any]  # keywords of linear_logprobs
    speed_options: dict[str, Any]  # those of them that the trainers' interfaces take too
    real: bool

    @property
    def ids(self) -> Tensor:
        """[1, N]: the text in which each token is followed by its label. A trainer does not score the last."""
        return self.labels.roll(1)[None]

    @property
    def leaves(self) -> dict[str, Tensor]:
        """The inputs that get a gradient, by the name of that gradient."""
        both = {"d_hidden": self.hidden, "d_weight": self.weight}
        return {name: leaf for name, leaf in both.items() if leaf.requires_grad}

    # Only a sample of each result is compared with fp64. On real activations a few rows hold nearly all of dW, and a
    # sample of rows would miss them. There, every row is kept, and H is shortened by a random projection, which
    # preserves norms on average.

    def sample(self, name: str, result: Tensor) -> Tensor:
        """The part of a result that is compared with fp64, on the CPU."""
        if name == "d_weight":
            return self.project(result.detach()[self.sampled_vocab_rows]).cpu()
        return result.detach()[self.sampled_tokens].cpu()

    @property
    def sampled_tokens(self) -> Tensor:
        return _evenly_spaced(self.hidden, SAMPLED_TOKENS)

    @property
    def sampled_vocab_rows(self) -> Tensor:
        return _evenly_spaced(self.weight, len(self.weight) if self.real else SAMPLED_ROWS)

    def project(self, x: Tensor) -> Tensor:
        if not self.real:
            return x
        directions = torch.randn(x.shape[1], PROJECTED_COLUMNS, generator=torch.Generator().manual_seed(0))
        return x.double() @ directions.to(x.device, torch.float64)


def _evenly_spaced(x: Tensor, most: int) -> Tensor:
    """Indices into dim 0, the last included."""
    return torch.linspace(0, len(x) - 1, min(most, len(x)), dtype=torch.float64).round().long().to(x.device)


def make_batch(shape: Shape, case: Case, place: Place, activations: Activations | None = None) -> Batch:
    """A real shape takes `activations`, whose tokens are cut or repeated to the shape's number."""
    tokens, vocab, device = shape.tokens, shape.vocab * place.ranks, place.device
    rng = torch.Generator(device).manual_seed(0)  # for what every rank shares
    shard_rng = torch.Generator(device).manual_seed(1 + place.rank)

    def empty(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def random_hidden(width: int) -> Tensor:
        return empty(tokens, width, dtype=case.dtype).normal_(generator=rng)

    def random_weight(width: int) -> Tensor:
        return empty(shape.vocab, width, dtype=case.dtype).normal_(std=LOGIT_STD / width**0.5, generator=shard_rng)

    if shape.real:
        assert activations is not None
        activations = activations.widened(shape.hidden, device)
        picked = torch.arange(tokens, device=device) % len(activations.labels)
        hidden, labels = activations.hidden[picked].to(case.dtype), activations.labels[picked]
        weight = activations.weight.split(shape.vocab)[place.rank].to(case.dtype)
    else:
        hidden, weight = random_hidden(shape.hidden), random_weight(shape.hidden)
        labels = empty(tokens, dtype=torch.int64).random_(vocab, generator=rng)
    hidden.requires_grad_(case.backward)
    weight = nn.Parameter(weight, requires_grad=case.backward and not case.frozen_weight)

    upstream = {name: empty(tokens).normal_(generator=rng) for name in ("log_probs", "entropy")}
    kept = torch.randperm(tokens, generator=rng, device=device) < half(tokens)
    k = min(case.ids, shape.vocab)
    first_ids = empty(tokens, 1, dtype=torch.int64).random_(vocab, generator=rng)
    ids = (first_ids + torch.arange(k, device=device) * (vocab // k)) % vocab
    options = case.options(Draws(ids, temperature=empty(tokens).uniform_(0.7, 1.3, generator=rng)))
    speed_options = case.speed_options(shape)

    if not case.entropy:
        options["entropy"] = False
        del upstream["entropy"]
    if case.half_scored:
        options["mask"] = kept
    if case.half_zero_grad:
        upstream = {name: gradient * kept for name, gradient in upstream.items()}
    if case.has_teacher:
        options["teacher"] = logitless.Teacher(random_hidden(shape.teacher_hidden), random_weight(shape.teacher_hidden))
        options["divergence"] = case.beta
    if case.interface != OP:
        share = (torch.arange(tokens, device=device) < tokens - 1) / max(1, tokens - 1)
        upstream = {"log_probs": -share} | ({"entropy": -ENTROPY_BONUS * share} if case.entropy else {})
    elif case.mean_loss:
        share = empty(tokens).fill_(1 / tokens)
        upstream = {"divergence": share} if case.has_teacher else {"log_probs": -share}
    return Batch(hidden, weight, labels, upstream, options | speed_options, speed_options, shape.real)
