"""One contender on one batch, as a function of no arguments that returns named results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

import logitless

from .._cases import Case
from .._results import FLOOR, OURS, Failure
from .batch import Batch
from .peers import PEERS, Score
from .place import Place

Results = dict[str, Tensor]
Call = Callable[[], Results]


def obstacle(contender: str, place: Place) -> Failure | None:
    """Why a contender cannot run here, as far as can be told without importing it."""
    peer = PEERS.get(contender)
    if peer is None:
        return None
    for module, distribution in peer.packages.items():
        if find_spec(module) is None:
            return Failure("missing", f"{distribution} is not installed")
    if peer.needs_gpu and not place.on_gpu:
        return Failure("refused", "needs a GPU")
    if place.ranks > 1 and not peer.vocab_parallel:
        return Failure("refused", "has no vocab-parallel form")
    return None


def make_call(contender: str, case: Case, batch: Batch, place: Place) -> Call:
    if contender == FLOOR:
        return functools.partial(_floor, case, batch)
    if contender == OURS:
        return functools.partial(_one_pass if case.one_pass else _two_pass, batch, place)
    return functools.partial(_peer, contender, batch, place)


@torch.no_grad()
def _floor(case: Case, batch: Batch) -> Results:
    logits = batch.hidden @ batch.weight.T
    if case.backward:
        torch.mm(logits, batch.weight)
        torch.mm(logits.T, batch.hidden)
    return {}


def _two_pass(batch: Batch, place: Place) -> Results:
    out = logitless.linear_logprobs(batch.hidden, batch.weight, batch.labels, group=place.group, **batch.options)
    return _named(out) | _gradients(batch, out.log_probs, out.entropy)


def _one_pass(batch: Batch, place: Place) -> Results:
    loss, out = logitless.linear_token_loss(
        batch.hidden, batch.weight, batch.labels, _weighted, *batch.upstream, group=place.group
    )
    gradients = torch.autograd.grad(loss, list(batch.leaves.values()))
    return _named(out) | dict(zip(batch.leaves, gradients, strict=True))


def _weighted(chunk: logitless.LogProbs, g: Tensor, e: Tensor) -> Tensor:
    """The loss whose upstream gradients are those of the other backward cases."""
    assert chunk.entropy is not None
    return g * chunk.log_probs + e * chunk.entropy


def _named(out: logitless.LogProbs) -> Results:
    return {name: value for name, value in vars(out).items() if value is not None}


@functools.cache
def _load(contender: str, place: Place) -> Score:
    return PEERS[contender].load(place)


def _peer(contender: str, batch: Batch, place: Place) -> Results:
    score, mask = _load(contender, place), batch.options.get("mask")
    if mask is None:
        log_probs, entropy = score(batch.hidden, batch.weight, batch.labels)
    else:  # a peer's best: hand it the scored rows only, as TRL's trainers do
        rows = mask.nonzero().squeeze(1)
        log_probs, entropy = score(batch.hidden.index_select(0, rows), batch.weight, batch.labels[rows])
        zeros = log_probs.new_zeros(len(mask))
        log_probs = zeros.index_copy(0, rows, log_probs)
        entropy = None if entropy is None else zeros.index_copy(0, rows, entropy)
    results = {"log_probs": log_probs} | _gradients(batch, log_probs, entropy)
    if entropy is not None:
        results["entropy"] = entropy
    if "d_hidden" in results and not PEERS[contender].reduces_d_hidden:
        place.sum(results["d_hidden"])
    return results


def _gradients(batch: Batch, log_probs: Tensor, entropy: Tensor | None) -> Results:
    leaves = batch.leaves
    if not leaves:
        return {}
    outputs = [log_probs] if entropy is None else [log_probs, entropy]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), batch.upstream[: len(outputs)])
    return dict(zip(leaves, gradients, strict=True))
