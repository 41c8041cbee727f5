"""The fp64 answer for the sample that a Batch takes of each result, and the errors against it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .batch import Batch
from .place import Place

_CHUNK = 256  # tokens whose fp64 logits live at once


class Reference:
    def __init__(self, batch: Batch, place: Place) -> None:
        self._batch, self._place, self._weight = batch, place, batch.weight.detach().double()
        self._teacher = batch.options.get("teacher")
        if self._teacher:
            self._teacher_weight = self._teacher.weight.double()
        self._ids = torch.arange(len(self._weight), device=place.device) + place.rank * len(self._weight)

    def answer(self, *, entropy: bool, d_weight: bool) -> dict[str, Tensor]:
        """The sampled results, on the CPU. Without `entropy`, the gradients leave out the entropy's part."""
        batch = self._batch
        answer, dz = self._score(batch.sampled_tokens, entropy)
        if batch.hidden.requires_grad:
            answer["d_hidden"] = self._place.sum(dz @ self._weight)
        if batch.weight.requires_grad and d_weight:  # a row of dW sums over every token
            vocab_rows, hidden = batch.sampled_vocab_rows, batch.project(batch.hidden.detach().double())
            answer["d_weight"] = hidden.new_zeros(len(vocab_rows), hidden.shape[1])
            for tokens in torch.arange(len(hidden), device=hidden.device).split(_CHUNK):
                _, dz = self._score(tokens, entropy)
                answer["d_weight"] += dz[:, vocab_rows].T @ hidden[tokens]
        return {name: value.cpu() for name, value in answer.items()}

    def _score(self, tokens: Tensor, entropy_gradient: bool) -> tuple[dict[str, Tensor], Tensor]:
        """These tokens' outputs, and the gradient of the loss in their logits."""
        batch = self._batch
        options: dict[str, Any] = {
            name: value[tokens] if isinstance(value, Tensor) else value for name, value in batch.options.items()
        }
        z = batch.hidden.detach()[tokens].double() @ self._weight.T
        if "temperature" in options:  # only in cases without a gradient
            z /= options["temperature"].double()[:, None]
        log_z, labels = self._logsumexp(z), batch.labels[tokens, None]
        log_p = z - log_z
        p = log_p.exp()
        entropy = -self._total(p * log_p)
        outputs = {"log_probs": self._at(log_p, labels), "entropy": entropy}
        slopes = {"log_probs": (labels == self._ids).double() - p}  # each output's derivative in z
        if entropy_gradient:
            slopes["entropy"] = -p * (log_p + entropy)

        if self._teacher:
            z_teacher = self._teacher.hidden[tokens].double() @ self._teacher_weight.T
            log_q = z_teacher - self._logsumexp(z_teacher)
            outputs["teacher_log_probs"] = self._at(log_q, labels)
            outputs["divergence"], slopes["divergence"] = self._divergence(log_p, log_q, options["divergence"])
        if "sum_p_squared" in options:
            outputs["sum_p_squared"] = self._total(p.square())
        if "logsumexp" in options:
            outputs["logsumexp"] = log_z
        if "mean_logit" in options:
            outputs["mean_logit"] = self._total(z) / (len(self._ids) * self._place.ranks)
        if "support_ids" in options:
            within = p * self._members(torch.cat([options["support_ids"], labels], 1))
            mass = self._total(within)
            outputs["log_probs"] -= mass.log()
            slopes["log_probs"] += p - within / mass

        scored = options.get("mask", torch.ones_like(tokens))
        outputs = {name: value[:, 0] * scored for name, value in outputs.items()}
        if "score_ids" in options:
            outputs["scores"] = self._at(log_p, options["score_ids"])
        if "top_k" in options:
            best = self._side_by_side(log_p.topk(options["top_k"]).values)
            outputs["top_log_probs"] = best.topk(options["top_k"]).values
        dz = torch.zeros_like(z)
        for name in batch.upstream.keys() & slopes.keys():
            dz += (batch.upstream[name][tokens] * scored).double()[:, None] * slopes[name]
        return outputs, dz

    def _divergence(self, log_p: Tensor, log_q: Tensor, beta: float) -> tuple[Tensor, Tensor]:
        """The divergence between the student p and the teacher q, and its derivative in the student's logits."""
        p, q = log_p.exp(), log_q.exp()
        if beta == 0:
            return self._total(q * (log_q - log_p)), p - q
        if beta == 1:
            divergence = self._total(p * (log_p - log_q))
            return divergence, p * (log_p - log_q - divergence)
        log_m = torch.logaddexp(log_q + math.log(beta), log_p + math.log(1 - beta))
        student_kl, teacher_kl = self._total(p * (log_p - log_m)), self._total(q * (log_q - log_m))
        return beta * teacher_kl + (1 - beta) * student_kl, (1 - beta) * p * (log_p - log_m - student_kl)

    # Each of these takes this rank's columns of [tokens, V], and works over the whole vocabulary.

    def _total(self, x: Tensor) -> Tensor:
        return self._place.sum(x.sum(1, keepdim=True))

    def _logsumexp(self, z: Tensor) -> Tensor:
        return self._side_by_side(z.logsumexp(1, keepdim=True)).logsumexp(1, keepdim=True)

    def _side_by_side(self, part: Tensor) -> Tensor:
        parts = part.new_zeros(len(part), self._place.ranks, part.shape[1])
        parts[:, self._place.rank] = part
        return self._place.sum(parts).flatten(1)

    def _members(self, ids: Tensor) -> Tensor:
        """Whether each column is among a token's `ids`. Those of other ranks go to two columns that are cut off."""
        local = (ids - self._ids[0] + 1).clamp(0, len(self._ids) + 1)
        return ids.new_zeros(len(ids), len(self._ids) + 2, dtype=torch.bool).scatter_(1, local, True)[:, 1:-1]

    def _at(self, log_p: Tensor, ids: Tensor) -> Tensor:
        local = ids - self._ids[0]
        inside = local.clamp(0, len(self._ids) - 1)
        return self._place.sum(log_p.gather(1, inside) * (local == inside))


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
