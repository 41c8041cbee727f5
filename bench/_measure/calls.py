"""One contender on one batch, as a function of no arguments that returns named results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

import logitless
from logitless.ops.logprobs import share_of_work

from .._cases import CASES, Case
from .._results import FLOOR, OURS, Failure
from .batch import Batch
from .peer_calls import Function, Results
from .peers import PEERS
from .place import Place

Call = Callable[[], Results]


def obstacle(contender: str, case: Case, place: Place) -> Failure | None:
    """Why a contender cannot run a case here, as far as can be told without importing it."""
    if (case.graphed or case.held_processors) and not place.on_gpu:
        return Failure("skipped", "the case needs a GPU")
    if (case.graphed or case.held_processors or case.cold) and place.ranks > 1:
        return Failure("skipped", "the case is for one rank")
    peer = PEERS.get(contender)
    if peer is None:
        return None
    for module, distribution in peer.packages.items():
        if find_spec(module) is None:
            return Failure("missing", f"{distribution} is not installed")
    if peer.needs_gpu and not place.on_gpu:
        return Failure("refused", "needs a GPU")
    if place.ranks > 1 and not (peer.vocab_parallel and peer.loader(case) is peer.log_probs):
        return Failure("refused", "has no vocab-parallel form")
    return None


def make_call(contender: str, case: Case, batch: Batch, place: Place) -> Call:
    if contender == FLOOR:
        return functools.partial(_floor, case, batch)
    if contender == OURS:
        return functools.partial(_one_pass if case.one_pass else _two_pass, batch, place)
    return functools.partial(_peer, contender, case, batch, place)


def work_kept(contender: str, case: Case, batch: Batch, place: Place) -> float | None:
    """The share of backward's matmuls that skip_mass leaves, on the rank that keeps the most and so sets the pace."""
    if contender != OURS or not case.skip_mass:
        return None
    return max(
        place.gather(share_of_work(batch.hidden, batch.weight, batch.labels, group=place.group, **batch.options))
    )


@torch.no_grad()
def _floor(case: Case, batch: Batch) -> Results:
    if teacher := batch.options.get("teacher"):
        torch.mm(teacher.hidden, teacher.weight.T)
    logits = batch.hidden @ batch.weight.T
    if case.backward:
        torch.mm(logits, batch.weight)
        torch.mm(logits.T, batch.hidden)
    return {}


def _two_pass(batch: Batch, place: Place) -> Results:
    out = logitless.linear_logprobs(batch.hidden, batch.weight, batch.labels, group=place.group, **batch.options)
    return _with_gradients(batch, _named(out))


def _one_pass(batch: Batch, place: Place) -> Results:
    def weighted(chunk: logitless.LogProbs, *weights: Tensor) -> Tensor:
        """The loss whose gradients in the outputs are the batch's upstream ones."""
        terms = [weight * getattr(chunk, name) for name, weight in zip(batch.upstream, weights, strict=True)]
        return functools.reduce(torch.add, terms)

    loss, out = logitless.linear_token_loss(
        batch.hidden, batch.weight, batch.labels, weighted, *batch.upstream.values(), group=place.group, **batch.options
    )
    return _named(out) | _with_gradients(batch, {"loss": loss})


def _named(out: logitless.LogProbs) -> Results:
    return {name: value for name, value in vars(out).items() if value is not None}


@functools.cache
def _load(contender: str, case_name: str, place: Place) -> Function:
    loader = PEERS[contender].loader(CASES[case_name])
    assert loader is not None, "the plan gives a peer only the cases that it has a function for"
    return loader(CASES[case_name], place)


def _peer(contender: str, case: Case, batch: Batch, place: Place) -> Results:
    score = _load(contender, case.name, place)
    if teacher := batch.options.get("teacher"):
        outputs = score(batch.hidden, batch.weight, teacher.hidden, teacher.weight)
    elif case.half_scored:  # a peer's best: hand it the scored tokens only, as TRL's trainers do
        scored = batch.options["mask"].nonzero().squeeze(1)
        outputs = score(batch.hidden.index_select(0, scored), batch.weight, batch.labels[scored])
        outputs = {name: x.new_zeros(len(batch.labels)).index_copy(0, scored, x) for name, x in outputs.items()}
    else:
        outputs = score(batch.hidden, batch.weight, batch.labels)
    results = _with_gradients(batch, outputs)
    if "d_hidden" in results and not PEERS[contender].reduces_d_hidden:
        place.sum(results["d_hidden"])
    return results


def _with_gradients(batch: Batch, outputs: Results) -> Results:
    """The per-token outputs, and the gradients of the batch's loss, or of the "loss" among `outputs`."""
    leaves = batch.leaves
    if not leaves:
        return outputs
    if "loss" in outputs:
        return dict(zip(leaves, torch.autograd.grad(outputs["loss"], list(leaves.values())), strict=True))
    used = [name for name in batch.upstream if name in outputs]
    gradients = torch.autograd.grad(
        [outputs[name] for name in used], list(leaves.values()), [batch.upstream[name] for name in used]
    )
    return outputs | dict(zip(leaves, gradients, strict=True))
