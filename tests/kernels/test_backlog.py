"""Launches that wait for their kernels to compile must give what they would have given at once."""

import functools
import threading

import pytest
import torch

pytest.importorskip("triton")

from logitless import linear_logprobs, linear_token_loss
from logitless.kernels import backlog, launcher
from tests.support.cases import assert_same_bits, make, make_teacher, rand, rand_ids, run


@pytest.fixture
def every_launch_waits(monkeypatch):
    """Returns a function that makes it so, and returns the lengths that the backlog will reach."""

    def start():
        lengths, through_triton = [], launcher._through_triton

        def later(*args):
            backlog.launch_later(functools.partial(through_triton, *args), None, None)
            lengths.append(len(backlog._pass.backlog.launches) if backlog.has_backlog() else 0)

        monkeypatch.setattr(launcher, "REMEMBERS", False)
        monkeypatch.setattr(launcher, "run_backlog", lambda: None)
        monkeypatch.setattr(launcher, "_through_triton", later)
        return lengths

    return start


def one_pass(*args, **options):
    return linear_token_loss(
        *args, lambda out: out.log_probs + (0 if out.divergence is None else out.divergence), **options
    )


CALLS = {
    "plain": (linear_logprobs, dict),
    "picked ids": (linear_logprobs, lambda: {"top_k": 3, "score_ids": rand_ids((131,), 2, 300), "bias": rand(300)}),
    "teacher": (linear_logprobs, lambda: {"teacher": make_teacher((131,)), "divergence": 0.5}),
    "exponentials": (one_pass, lambda: {"entropy": False}),
    "one pass": (one_pass, lambda: {"teacher": make_teacher((131,), dtype=torch.bfloat16)}),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_same_bits(name, every_launch_waits, small_budgets):
    function, options = CALLS[name]
    call = functools.partial(
        run, function, *make((131,), dtype=torch.bfloat16), backend="fused", mask=rand(131) > 0.1, **options()
    )
    at_once = call()
    lengths = every_launch_waits()
    assert_same_bits(call(), at_once)
    assert max(lengths) > 2


def test_the_three_matmuls_of_a_backward_compile_together(every_launch_waits, small_budgets):
    hidden, weight, labels = make((128,), 64, 512, torch.bfloat16)
    out = linear_logprobs(hidden.requires_grad_(), weight.requires_grad_(), labels, backend="fused")
    lengths = every_launch_waits()
    out.log_probs.backward(rand(128))
    assert lengths == list(range(1, 3 + 2 * 4 + 1))  # three launches to begin with, and four for each slab


def test_kernels_compile_at_the_same_time_and_launch_in_order():
    both, order, x = threading.Barrier(2, timeout=30), [], torch.zeros(4)
    with backlog.compiling_together():
        for kernel in "first", "second", "first":
            backlog.launch_later(functools.partial(order.append, kernel), kernel, both.wait)
        assert x[1:].shape == (3,) and not order
        x[torch.arange(2)]
        assert order == ["first", "second", "first"]
    assert not both.broken


def test_a_launch_that_fails_ends_the_pass_cleanly():
    def fail():
        raise ValueError("does not compile")

    with pytest.raises(ValueError, match="does not compile"), backlog.compiling_together():
        backlog.launch_later(fail, "kernel", fail)
    assert not backlog.has_backlog() and not torch._C._len_torch_function_stack()


def test_no_launch_waits_where_torch_functions_cannot_be_watched():
    order = []
    with torch._C.DisableTorchFunction(), backlog.compiling_together():
        backlog.launch_later(functools.partial(order.append, "first"), "first", None)
        assert order == ["first"]


def test_a_launch_runs_even_if_no_thread_can_start(monkeypatch):
    """As in a thread that outlives the main one."""
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    order = []
    with backlog.compiling_together():
        backlog.launch_later(functools.partial(order.append, "launched"), "kernel", lambda: order.append("compiled"))
    assert order == ["launched"]
