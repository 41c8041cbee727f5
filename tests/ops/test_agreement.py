"""Ranks that make different calls get an error, and ranks that differ harmlessly do not."""

import pytest
import torch
import torch.distributed as dist

from logitless import Teacher, linear_logprobs
from tests.support.cases import (
    DEVICE,
    assert_values,
    ints,
    make,
    rand,
)
from tests.support.oracle import oracle
from tests.support.sharded import on_ranks

DISAGREEMENTS = {
    "entropy": lambda rank: rank == 0,
    "temperature": lambda rank: [0.7, 1.0][rank],
    "labels": lambda rank: ints(1, 2, 3).roll(rank),
    "mask": lambda rank: ints(1, 1, rank),
    "hidden": lambda rank: make((3,), seed=rank)[0],
    "score_ids": lambda rank: ints(4, 5).roll(rank).expand(3, 2),
    "bias": lambda rank: rand(300) if rank else None,
    "vocab_size": lambda rank: 500 + rank,
    "softcap": lambda rank: 30.0 + rank,
    "logit_scale": lambda rank: 1.0 + rank,
    "tolerance": lambda rank: 0.01 * rank,
    "logit_dtype": lambda rank: [None, torch.bfloat16][rank],
    "teacher": lambda rank: Teacher(*make((3,), seed=rank)[:2]),
}


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a device assertion ends the process")
@on_ranks(2)
def test_ranks_that_disagree_all_raise(backend):
    call = dict(zip(["hidden", "weight", "labels"], make((3,)), strict=True))
    for name, value in DISAGREEMENTS.items():
        with pytest.raises(RuntimeError, match="the ranks disagree"):
            linear_logprobs(**call | {name: value(dist.get_rank())}, group=dist.group.WORLD, backend=backend)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a device assertion ends the process")
@on_ranks(2)
def test_unrelated_states_are_seen_past_a_mask_and_a_large_channel():
    hidden, weight, labels = make((64, 128), 16, 20)
    hidden, rank = make((64, 128), 16, 20, seed=dist.get_rank())[0], dist.get_rank()
    teacher = Teacher(*make((3,), 16, 20)[:2], rand(20) if rank else None)
    for args, options in [
        ((hidden, weight, labels), {"mask": torch.arange(128)[None] > 0}),
        ((hidden, weight, labels), {"mask": torch.arange(128)[None] == 77}),
        ((hidden.index_fill(2, ints(0), 1000), weight, labels), {}),
        (make((3,), 16, 20), {"teacher": teacher}),
        (make((3,), 16, 20), {"low_rank": (hidden[0, :3], weight)}),
    ]:
        with pytest.raises(RuntimeError, match="the ranks disagree"):
            linear_logprobs(*args, group=dist.group.WORLD, backend="unfused", **options)


@on_ranks(2)
def test_an_overflow_on_one_rank_is_no_disagreement():
    hidden, weight, labels = make((3,), dtype=torch.float16)
    hidden[0, 0] = 65504 if dist.get_rank() else torch.inf
    out = linear_logprobs(hidden, weight, labels, group=dist.group.WORLD, backend="unfused")
    assert out.log_probs.isnan().tolist() == [True, False, False]


@on_ranks(2)
def test_ranks_may_differ_by_rounding_and_at_unscored_tokens():
    (hidden, weight, labels), temperature = make((3,)), rand(3) + 0.5
    options = {"mask": ints(1, 0, 1), "temperature": temperature}
    want = oracle(hidden, weight, labels, **options)
    if dist.get_rank():
        hidden = hidden * (1 + 1e-6)
        hidden[1], temperature[1], labels[1] = 100, torch.nan, 7
    out = linear_logprobs(hidden, weight.chunk(2)[dist.get_rank()], labels, group=dist.group.WORLD, **options)
    assert_values(out, want)
