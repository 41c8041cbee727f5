"""Runs a test of the op on several ranks, each with its shard of the vocabulary."""

import dataclasses
import functools
import importlib

import torch.distributed as dist

from logitless import linear_logprobs, linear_token_loss
from tests.support import launches  # noqa: F401  (checks the ranks' launches too)
from tests.support.cases import (
    GRAD_TOLERANCE,
    assert_grads,
    assert_same_bits,
    assert_values,
    run,
    weighted_loss,
)
from tests.support.oracle import oracle
from tests.support.ranks import run_ranks


def in_one_pass(hidden, weight, labels, **options):
    return linear_token_loss(hidden, weight, labels, token_loss, **options)


def token_loss(out):
    loss = out.log_probs * 0.5 - out.entropy + (0 if out.scores is None else out.scores.sum(-1))
    return loss + sum(x for x in (out.logsumexp, out.mean_logit, out.divergence) if x is not None)


def check_sharded(hidden, weight, labels, backend, passes=2, group=None, sequence_parallel=False, **options):
    """Runs this rank's shard, and compares it with the oracle on the whole and with the other ranks."""
    group = group or dist.group.WORLD
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    loss = weighted_loss if passes == 2 else lambda out: token_loss(out).sum()
    want, want_grads = run(oracle, hidden, weight, labels, loss, **options)

    def shard(i, x):
        is_by_token = i == 0 or ("low_rank" in options and i == len(want_grads) - 2)
        return x.tensor_split(ranks)[rank] if sequence_parallel or not is_by_token else x

    if "bias" in options:
        options["bias"] = shard(1, options["bias"])
    if "low_rank" in options:
        options["low_rank"] = tuple(map(shard, (0, 1), options["low_rank"]))
    if teacher := options.get("teacher"):
        bias = None if teacher.bias is None else shard(1, teacher.bias)
        shards = {"hidden": shard(0, teacher.hidden), "weight": shard(1, teacher.weight), "bias": bias}
        options["teacher"] = dataclasses.replace(teacher, **shards)
    options |= {"group": group, "sequence_parallel": sequence_parallel, "backend": backend}
    out, grads = run(
        linear_logprobs if passes == 2 else in_one_pass, shard(0, hidden), shard(1, weight), labels, **options
    )
    assert_values(out, want)
    assert_grads(grads, [shard(i, x) for i, x in enumerate(want_grads)], GRAD_TOLERANCE[hidden.dtype])
    shared = [x.detach().cpu() for x in (*vars(out).values(), None if sequence_parallel else grads[0]) if x is not None]
    everyone = [None] * ranks
    dist.all_gather_object(everyone, shared, group)
    assert_same_bits(everyone, [shared] * ranks)
    return out, grads


def on_ranks(count):
    """Makes a test's body run on `count` ranks."""

    def decorate(body):
        BODIES[body.__module__, body.__name__] = body
        return functools.wraps(body)(
            lambda **kwargs: run_ranks(count, call_body, body.__module__, body.__name__, kwargs) and None
        )

    return decorate


BODIES = {}


def call_body(module, name, kwargs):
    importlib.import_module(module)  # which registers its bodies in this process
    BODIES[module, name](**kwargs)
