"""One contender on one batch, as a function of no arguments that returns named results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

import logitless
from logitless.ops.shares import share_of_work, share_redone

from .._cases import CASES, OP, Case
from .._results import FLOOR, OURS, Failure
from .batch import Batch
from .interfaces import INTERFACES, training_step
from .peer_calls import Function, Results
from .peers import PEERS
from .place import Place

Call = Callable[[], Results]


def packages(contender: str, case: Case) -> dict[str, str]:
    """What a cell needs beside torch, as module: distribution."""
    trainer = INTERFACES[case.interface].packages if case.interface != OP else {}
    return trainer | ({"peft": "peft"} if case.lora else {}) | (PEERS[contender].packages if contender in PEERS else {})


def obstacle(contender: str, case: Case, place: Place) -> Failure | None:
    """Why a contender cannot run a case here, as far as can be told without importing it."""
    trainer, peer = INTERFACES.get(case.interface), PEERS.get(contender)
    needs_stream = case.graphed or case.held_sms
    if (needs_stream and not place.on_gpu) or (trainer and trainer.needs_gpu and not place.has_cuda_device):
        return Failure("skipped", "the case needs a GPU")
    if (needs_stream or case.cold or trainer) and place.ranks > 1:
        return Failure("skipped", "the case is for one rank")
    for module, distribution in packages(contender, case).items():
        if find_spec(module) is None:
            return Failure("missing" if peer else "skipped", f"{distribution} is not installed")
    if peer is None:
        return None
    if (peer.needs_gpu or (trainer and peer.packages)) and not place.on_gpu:  # a peer patches a trainer with kernels
        return Failure("refused", "needs a GPU")
    if place.ranks > 1 and not (peer.vocab_parallel and peer.loader(case) is peer.log_probs):
        return Failure("refused", "has no vocab-parallel form")
    return None


def make_call(contender: str, case: Case, batch: Batch, place: Place) -> Call:
    call: Call
    if contender == FLOOR:
        call = functools.partial(_floor, batch)
    elif case.interface != OP:
        model, loss = INTERFACES[case.interface].build(contender, case, batch, place)
        call = training_step(batch, model, loss, whole=case.layers > 0)
    elif contender == OURS:
        call = functools.partial(_one_pass if case.one_pass else _two_pass, batch, place)
    else:
        call = functools.partial(_peer, contender, case, batch, place)
    return functools.partial(_iteration, call, case.forwards_before) if case.forwards_before else call


def _iteration(call: Call, forwards: int) -> Results:
    with torch.no_grad():
        for _ in range(forwards):
            call()
    return call()


def shares(case: Case, batch: Batch, place: Place) -> tuple[float | None, float | None]:
    """Of backward's matmuls, what skip_mass leaves; and of the tiles, what tolerance redoes in 16 bits."""

    def on_slowest_rank(share: Callable[..., float]) -> float:
        return max(place.gather(share(batch.hidden, batch.weight, batch.labels, group=place.group, **batch.options)))

    kept = on_slowest_rank(share_of_work) if case.skip_mass else None
    return kept, on_slowest_rank(share_redone) if case.tolerance else None


def _floor(batch: Batch) -> Results:
    hidden, weight = batch.hidden.detach(), batch.weight.detach()
    if teacher := batch.options.get("teacher"):
        torch.mm(teacher.hidden, teacher.weight.T)
    logits = hidden @ weight.T
    if batch.hidden.requires_grad and torch.is_grad_enabled():
        torch.mm(logits, weight)
        if batch.weight.requires_grad:
            torch.mm(logits.T, hidden)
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
    elif not case.whole_vocabulary:
        outputs = score(batch.hidden, batch.weight, batch.labels, batch.options["support_ids"])
    else:
        outputs = score(batch.hidden, batch.weight, batch.labels)
    results = _with_gradients(batch, outputs)
    if "d_hidden" in results and not PEERS[contender].reduces_d_hidden:
        place.sum(results["d_hidden"])
    return results


def _with_gradients(batch: Batch, outputs: Results) -> Results:
    """The per-token outputs, and the gradients of the batch's loss, or of the "loss" among `outputs`."""
    leaves = batch.leaves
    if not leaves or not torch.is_grad_enabled():
        return outputs
    if "loss" in outputs:
        return dict(zip(leaves, torch.autograd.grad(outputs["loss"], list(leaves.values())), strict=True))
    used = [name for name in batch.upstream if name in outputs]
    gradients = torch.autograd.grad(
        [outputs[name] for name in used], list(leaves.values()), [batch.upstream[name] for name in used]
    )
    return outputs | dict(zip(leaves, gradients, strict=True))
