"""Counts multiply-adds, to show that the work which the contract says is skipped really is."""

from functools import partial

import pytest
import torch

from logitless import linear_logprobs, linear_token_loss
from tests.support.cases import DEVICE, make, make_teacher, rand, rand_ids
from tests.support.limits import limits

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="counts inside the interpreter; the benchmarks time it")

N = H = V = 256
HALF = torch.arange(N) % 2 == 0


@pytest.fixture
def matmuls(backend, monkeypatch):
    """Runs a function of (hidden, weight, labels, **options), and returns its cost in full 16-bit matmuls."""
    from triton.runtime.interpreter import InterpreterBuilder

    work, dot, matmul = [], InterpreterBuilder.create_dot, torch.mm

    def counted_dot(self, a, b, *rest):
        work.append(a.data.size * b.data.shape[1] / (2 if a.dtype.is_int8() else 1))
        return dot(self, a, b, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", counted_dot)
    monkeypatch.setattr(torch, "mm", lambda a, b: (work.append(a.numel() * b.shape[1]), matmul(a, b))[1])

    def count(function, frozen=False, dtype=torch.bfloat16, v=V, **options):
        hidden, weight, labels = make((N,), H, v, dtype)
        work.clear()
        function(hidden.requires_grad_(), weight.requires_grad_(not frozen), labels, backend=backend, **options)
        return sum(work) / (N * H * v)

    return count


def two_passes(*args, upstream=1.0, **options):
    (linear_logprobs(*args, **options).log_probs * upstream).sum().backward()


def entropy_bonus(*args, **options):
    linear_logprobs(*args, **options).entropy.sum().backward()


def one_pass(*args, upstream=1.0, **options):
    linear_token_loss(*args, lambda out, g: out.log_probs * g, torch.ones(N) * upstream, **options)[0].backward()


only_fused = pytest.mark.parametrize("backend", ["fused"])


@pytest.mark.parametrize(("step", "budget", "full"), [(two_passes, 0, 4), (two_passes, None, 3), (one_pass, None, 3)])
def test_matmuls_of_a_step(matmuls, backend, step, budget, full):
    count = partial(matmuls, step, memory_budget=budget)
    assert count() == full
    assert count(mask=HALF) == full / 2
    # The unfused backward repeats forward's blocks whole, so that its logits have the same bits.
    repeated = 0.5 if backend == "unfused" and full == 4 else 0
    assert count(upstream=HALF) == 1 + (full - 1) / 2 + repeated
    assert count(upstream=0.0) == 1
    assert count(frozen=True) == full - 1
    assert count(mask=rand(N) < 0) == 0


@only_fused
@pytest.mark.parametrize("step", [two_passes, one_pass])
def test_a_budget_of_all_the_logits_gives_three_matmuls(matmuls, step, small_budgets):
    assert matmuls(step, v=1024, memory_budget=2 * N * 1024) == 3
    assert matmuls(step, v=1024, memory_budget=2 * N * 256 + 4096) == 3.75


@only_fused
def test_a_frozen_head_takes_two_matmuls_unless_another_field_has_gradient(matmuls):
    with limits(slab=128 * 1024, least_chunk=128):  # half of the logits fit
        assert matmuls(two_passes, frozen=True, v=1024) == 2
        assert matmuls(two_passes, frozen=True, v=1024, mask=torch.arange(N) < 128) == 1
        # Forward cannot see the loss, so it goes by the last step's.
        steps = [entropy_bonus, entropy_bonus, two_passes, two_passes]
        assert [matmuls(step, frozen=True, v=1024) for step in steps] == [4, 3, 3, 2]


@only_fused
def test_fp32_takes_six_products_for_the_logits_and_three_for_a_gradient(matmuls):
    assert matmuls(two_passes, dtype=torch.float32) == 6 + 6 + 3 + 3
    assert matmuls(lambda hidden, *a, **k: two_passes(hidden.bfloat16(), *a, **k), dtype=torch.float32) == 3 + 3 + 3 + 2


def test_kept_exponentials_are_recomputed_only_when_out_of_range(matmuls, backend):
    assert matmuls(one_pass, entropy=False) == 3
    assert matmuls(one_pass, upstream=HALF, entropy=False) == 2
    assert matmuls(one_pass, temperature=0.01, entropy=False) == (4 if backend == "fused" else 3)


@only_fused
def test_support_without_entropy_has_no_vocabulary_matmul(matmuls):
    """The picks of the one scored token cost a 256th of a matmul in padding."""
    options = {"support_ids": rand_ids((N,), 4, V), "entropy": False, "mask": torch.arange(N) == 0}
    assert matmuls(two_passes, **options) < 0.02


@pytest.mark.parametrize("divergence", ["reverse_kl", 0.5])
def test_a_teacher_adds_one_matmul_to_each_pass(matmuls, backend, divergence):
    options = {"teacher": make_teacher((N,), H, V, torch.bfloat16), "divergence": divergence}
    fused = backend == "fused"  # the fallback keeps both heads' logits, where they fit
    assert matmuls(lambda *a, **k: linear_logprobs(*a, **k).divergence.sum().backward(), **options) == 4 + 2 * fused
    assert matmuls(lambda *a, **k: linear_token_loss(*a, lambda x: x.divergence, **k)[0].backward(), **options) == 4
    assert matmuls(two_passes, **options) == 4 + fused  # the loss does not use the divergence
    assert matmuls(two_passes, mask=HALF, **options) == (4 + fused) / 2


@only_fused
def test_skipped_bands_cost_nothing(matmuls):
    """The vocabulary is four bands. Only the first is warm, and it holds the labels."""

    def step(hidden, weight, labels, **options):
        cold = -40.0 * (torch.arange(4 * V) >= V)
        two_passes(hidden, weight.repeat(4, 1), labels, bias=cold, skip_mass=0.01, **options)

    assert matmuls(step) == 4 + 3
