"""What is particular to the plain-PyTorch backend: the shapes of its blocks."""

from unittest import mock

import pytest
import torch

from logitless import linear_logprobs
from tests.support.cases import DEVICE, assert_grads, assert_same_bits, make, make_teacher, rand, rand_ids, run


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e-8}, {"temperature": 1e-4}, {"logit_dtype": torch.bfloat16}],
    ids=["greedy", "cold", "rounded logits"],
)
@pytest.mark.parametrize(("n", "h", "v"), [(8, 256, 512), pytest.param(1100, 2048, 8192, marks=pytest.mark.gpu)])
def test_tokens_without_gradient_do_not_change_that_of_the_others(backend, options, n, h, v):
    """A matmul of another shape would give other last bits, which these options magnify."""
    head, has_gradient = make((n,), h, v, torch.bfloat16), torch.arange(n, device=DEVICE) % 8 < 3
    _, (clipped, _) = run(
        linear_logprobs, *head, lambda out: out.log_probs[has_gradient].sum(), backend=backend, **options
    )
    _, (whole, _) = run(linear_logprobs, *head, lambda out: out.log_probs.sum(), backend=backend, **options)
    assert_grads([clipped], [whole.double() * has_gradient[:, None]], 1e-3)


@pytest.mark.parametrize("with_teacher", [False, True])
@pytest.mark.parametrize("memory_budget", [0, 100_000])
def test_the_same_bits_however_many_blocks_are_kept(small_budgets, with_teacher, memory_budget):
    """So backward repeats the blocks of forward exactly. The low temperature would magnify any other last bit."""
    options = {"mask": rand(300) > 0.3, "teacher": make_teacher((300,)) if with_teacher else None, "temperature": 1e-3}

    def loss(out):
        return ((out.divergence if with_teacher else out.log_probs) * (rand(300, seed=2) > 0.2)).sum()

    results = [
        run(linear_logprobs, *make((300,)), loss, backend="unfused", memory_budget=x, **options)
        for x in (memory_budget, 2**30)
    ]
    assert_same_bits(*results)


def test_the_number_of_matmuls_is_in_step_with_the_tokens():
    counts = []
    for n in 8192, 81920:
        with mock.patch.object(torch, "mm", wraps=torch.mm) as mm:
            run(linear_logprobs, *make((n,), 4, 64), backend="unfused", memory_budget=0)
        counts.append(mm.call_count)
    assert counts[1] == 10 * counts[0] > 0


def test_log_probs_keep_their_bits_whatever_else_is_asked_for(backend, small_budgets):
    """The two passes of an RL step differ in just these."""
    head = make((70,), dtype=torch.bfloat16)
    want = linear_logprobs(*head, entropy=False, backend=backend).log_probs
    for options in {}, {"sum_p_squared": True}, {"top_k": 1}, {"top_k": 5}, {"score_ids": rand_ids((70,), 2, 300)}:
        assert_same_bits(linear_logprobs(*head, backend=backend, **options).log_probs, want)
