"""A teacher under vocab and sequence parallelism."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from logitless import Teacher, linear_logprobs, linear_token_loss
from tests.support.cases import (
    DEVICE,
    assert_grads,
    assert_same_bits,
    assert_values,
    ints,
    make,
    make_teacher,
    rand,
    rand_ids,
    run,
)
from tests.support.limits import limits
from tests.support.oracle import oracle
from tests.support.sharded import check_sharded, on_ranks

each_divergence = pytest.mark.parametrize("divergence", ["reverse_kl", "forward_kl", 0.3])


@pytest.mark.slow
@each_divergence
@pytest.mark.parametrize("passes", [1, 2])
@on_ranks(2)
def test_teacher(backend, passes, divergence):
    hidden, weight, labels = make((130,), v=600)
    options = {"teacher": make_teacher((130,), v=600, bias=rand(600), logit_scale=1.2), "divergence": divergence}
    options |= {"temperature": rand(130) + 0.5, "mask": rand(130, seed=3) > 0.2, "score_ids": rand_ids((130,), 2, 550)}
    with limits(teacher=0, one_pass=0):
        check_sharded(hidden, weight, labels % 550, backend, passes, sequence_parallel=True, vocab_size=550, **options)


@pytest.mark.parametrize("divergence", ["reverse_kl", "forward_kl"])
@pytest.mark.parametrize("vocab_size", [590, 290], ids=["ragged", "a rank without rows"])
@on_ranks(2)
def test_16_bit_heads_in_one_pass(vocab_size, divergence):
    hidden, weight, labels = make((20,), v=600, dtype=torch.bfloat16)
    options = {"teacher": make_teacher((20,), v=600, dtype=torch.bfloat16), "divergence": divergence, "top_k": 1}
    check_sharded(hidden, weight, labels % vocab_size, "fused", passes=1, vocab_size=vocab_size, **options)


@pytest.mark.parametrize("vocab_size", [590, 290], ids=["ragged", "a rank without rows"])
@on_ranks(2)
def test_chunks_that_join_into_one_slab(vocab_size):
    hidden, weight, labels = make((130,), 128, 600, torch.bfloat16)
    options = {"teacher": make_teacher((130,), v=600, dtype=torch.bfloat16), "mask": rand(130, seed=3) > 0.2}
    with limits(one_pass=0):
        check_sharded(
            hidden, weight, labels % vocab_size, "fused", 1, sequence_parallel=True, vocab_size=vocab_size, **options
        )


@pytest.mark.parametrize("divergence", ["reverse_kl", "forward_kl"])
@on_ranks(2)
def test_a_16_bit_student_close_to_a_shifted_teacher(divergence):
    """Each rank keeps gaps relative to its own tiles, and gets the normalizers from the other."""
    hidden, weight, labels = make((20,), v=600, dtype=torch.bfloat16)
    bias, rank = 30 + 0.02 * rand(600), dist.get_rank()
    options = {"teacher": Teacher(hidden, weight, bias), "divergence": divergence}
    want, (d_hidden, d_weight) = run(oracle, hidden, weight, labels, lambda out: out.divergence.sum(), **options)
    shard = weight.chunk(2)[rank]
    options |= {"teacher": Teacher(hidden, shard, bias.chunk(2)[rank]), "group": dist.group.WORLD, "backend": "fused"}
    out, grads = run(lambda *x: linear_token_loss(*x, lambda out: out.divergence, **options), hidden, shard, labels)
    torch.testing.assert_close(out.divergence.double(), want.divergence, rtol=1e-2, atol=0)
    assert_grads(grads, [d_hidden, d_weight.chunk(2)[rank]], 4e-3)


@pytest.mark.slow
@each_divergence
@on_ranks(2)
def test_teacher_with_a_rank_that_has_no_probability(backend, divergence):
    hidden, weight, labels = make((3,), v=60)
    options = {"divergence": divergence, "entropy": False}
    check_sharded(hidden, weight, labels % 25, backend, teacher=make_teacher((3,), v=60), vocab_size=25, **options)

    def banning(ids):
        return torch.zeros(60, device=DEVICE).index_fill(0, ints(*ids), -torch.inf)

    cold = -500.0 * (torch.arange(60, device=DEVICE) >= 30)
    all_of_rank_1, rank = banning(range(30, 60)), dist.get_rank()
    for bias, teacher_bias in (all_of_rank_1, 0 * cold), (0 * cold, all_of_rank_1), (cold, banning([40])):
        teacher = make_teacher((3,), v=60, bias=teacher_bias)
        shard = Teacher(teacher.hidden, teacher.weight.chunk(2)[rank], teacher_bias.chunk(2)[rank])
        ours = {"bias": bias.chunk(2)[rank], "teacher": shard, "group": dist.group.WORLD, "backend": backend}
        out = linear_logprobs(hidden, weight.chunk(2)[rank], labels % 30, **ours, **options)
        assert_values(out, oracle(hidden, weight, labels % 30, bias=bias, teacher=teacher, **options))


@pytest.mark.slow
@each_divergence
@on_ranks(2)
def test_equal_heads_give_exactly_zero_in_the_promised_collectives(backend, divergence):
    hidden, weight, labels = make((130,), v=60, seed=0)
    shard = weight * (1 + dist.get_rank())
    options = {"teacher": Teacher(hidden, shard), "divergence": divergence, "group": dist.group.WORLD}
    with (
        limits(teacher=0),
        mock.patch.object(dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor) as gather,
    ):
        out, grads = run(
            linear_logprobs, hidden, shard, labels, lambda x: x.divergence.sum(), backend=backend, **options
        )
    assert not out.divergence.any() and not any(grad.any() for grad in grads)
    assert gather.call_count == (1 if isinstance(divergence, str) else 2)


@on_ranks(2)
def test_teacher_shards_and_states():
    (hidden, weight, labels), teacher = make((4,)), make_teacher((4,))
    options = {"group": dist.group.WORLD, "sequence_parallel": True, "backend": "unfused"}
    hidden, split = (x.chunk(2)[dist.get_rank()] for x in (hidden, teacher.hidden))
    results = [
        linear_logprobs(hidden, weight, labels, teacher=Teacher(x, teacher.weight), **options)
        for x in (split, teacher.hidden)
    ]
    assert_same_bits(*results)
    with pytest.raises(ValueError, match="both weights to one size before you split them"):
        linear_logprobs(hidden, weight, labels, teacher=make_teacher((4,), v=320), vocab_size=590, **options)
