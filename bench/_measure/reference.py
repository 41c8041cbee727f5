"""The fp64 answer on a sample of tokens and of weight rows, and the errors against it."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .batch import Batch
from .place import Place

_CHUNK = 512  # tokens whose fp64 logits live at once


class Reference:
    """Answers for the batches of one shape, which all have the same hidden states and weight."""

    def __init__(self, batch: Batch, place: Place) -> None:
        self._hidden, self._weight, self._place = batch.hidden.detach(), batch.weight.detach().double(), place
        self._ids = torch.arange(len(self._weight), device=place.device) + place.rank * len(self._weight)

    def answer(self, batch: Batch, *, entropy: bool, d_weight: bool) -> dict[str, Tensor]:
        """The sampled results, on the CPU. Without `entropy`, gradients are those of log-probs alone."""
        tokens = batch.sample("log_probs")
        options: dict[str, Any] = {
            name: value[tokens] if isinstance(value, Tensor) else value for name, value in batch.options.items()
        }
        z = self._hidden[tokens].double() @ self._weight.T
        if "temperature" in options:
            z /= options["temperature"].double()[:, None]
        log_z, ent = self._statistics(z)
        log_p, labels = z - log_z, batch.labels[tokens, None]
        answer = {"log_probs": self._at(log_p, labels)[:, 0], "entropy": ent[:, 0]}
        if "mask" in options:
            answer = {name: value * options["mask"] for name, value in answer.items()}
        if "sum_p_squared" in options:
            answer["sum_p_squared"] = self._place.sum((2 * log_p).exp().sum(1))
        if "score_ids" in options:
            answer["scores"] = self._at(log_p, options["score_ids"])
        if "top_k" in options:
            best = self._side_by_side(log_p.topk(options["top_k"]).values)
            answer["top_log_probs"] = best.topk(options["top_k"]).values
        if "support_ids" in options:
            others = self._at(log_p, options["support_ids"]).masked_fill(options["support_ids"] == labels, -math.inf)
            answer["log_probs"] = answer["log_probs"] - others.logsumexp(1).logaddexp(answer["log_probs"])

        live = batch.options.get("mask", 1)
        g, e = ((upstream * live).double()[:, None] for upstream in batch.upstream)
        e = e * entropy
        if batch.hidden.requires_grad:
            dz = _dz(log_p, ent, labels == self._ids, g[tokens], e[tokens])
            answer["d_hidden"] = self._place.sum(dz @ self._weight)
        if batch.weight.requires_grad and d_weight:
            rows, hidden = batch.sample("d_weight"), self._hidden.double()
            log_z, ent = self._all_statistics
            log_p = hidden @ self._weight[rows].T - log_z
            answer["d_weight"] = _dz(log_p, ent, batch.labels[:, None] == self._ids[rows], g, e).T @ hidden
        return {name: value.cpu() for name, value in answer.items()}

    @functools.cached_property
    def _all_statistics(self) -> tuple[Tensor, Tensor]:
        """A row of dW sums over every token, so it needs every token's normalizer."""
        parts = [self._statistics(chunk.double() @ self._weight.T) for chunk in self._hidden.split(_CHUNK)]
        return torch.cat([log_z for log_z, _ in parts]), torch.cat([ent for _, ent in parts])

    def _statistics(self, z: Tensor) -> tuple[Tensor, Tensor]:
        log_z = self._side_by_side(z.logsumexp(1, keepdim=True)).logsumexp(1, keepdim=True)
        log_p = z - log_z
        return log_z, -self._place.sum((log_p.exp() * log_p).sum(1, keepdim=True))

    def _side_by_side(self, part: Tensor) -> Tensor:
        parts = part.new_zeros(len(part), self._place.ranks, part.shape[1])
        parts[:, self._place.rank] = part
        return self._place.sum(parts).flatten(1)

    def _at(self, log_p: Tensor, ids: Tensor) -> Tensor:
        local = ids - self._ids[0]
        inside = local.clamp(0, len(self._ids) - 1)
        return self._place.sum(log_p.gather(1, inside) * (local == inside))


def _dz(log_p: Tensor, ent: Tensor, is_label: Tensor, g: Tensor, e: Tensor) -> Tensor:
    p = log_p.exp()
    return g * (is_label.double() - p) - e * p * (log_p + ent)


def errors(sample: dict[str, Tensor], answer: dict[str, Tensor]) -> dict[str, float | None]:
    """Relative norm for gradients, largest absolute difference for the rest; None if not finite."""
    found: dict[str, float | None] = {}
    for name in sorted(sample.keys() & answer.keys()):
        difference = sample[name].double() - answer[name]
        if name.startswith("d_"):
            error = float(difference.norm() / answer[name].norm().clamp(min=1e-300))
        else:
            error = float(difference.abs().max())
        found[name] = error if math.isfinite(error) else None
    return found
