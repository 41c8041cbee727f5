"""Counts multiply-adds, to show that the work which the contract says is skipped really is."""

import pytest
import torch

from logitless import linear_logprobs, linear_token_loss
from logitless.ops.backends.unfused import blocks
from tests.support.cases import DEVICE, make, make_teacher, rand, rand_ids

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="counts inside the interpreter; the benchmarks time it")

N = H = V = 256
HALF = torch.arange(N) % 2 == 0


@pytest.fixture
def matmuls(backend, monkeypatch):
    """Runs a function of (hidden, weight, labels, **options), and returns its cost in full matmuls."""
    from triton.runtime.interpreter import InterpreterBuilder

    work, dot, matmul = [], InterpreterBuilder.create_dot, blocks.matmul

    def counted_dot(self, a, b, *rest):
        work.append(a.data.size * b.data.shape[1])
        return dot(self, a, b, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", counted_dot)
    monkeypatch.setattr(blocks, "matmul", lambda a, b: (work.append(a.numel() * b.shape[1]), matmul(a, b))[1])

    def count(function, frozen=False, dtype=torch.float32, **options):
        hidden, weight, labels = make((N,), H, V, dtype)
        work.clear()
        function(hidden.requires_grad_(), weight.requires_grad_(not frozen), labels, backend=backend, **options)
        return sum(work) / (N * H * V)

    return count


def two_passes(*args, upstream=1.0, **options):
    (linear_logprobs(*args, **options).log_probs * upstream).sum().backward()


def one_pass(*args, upstream=1.0, **options):
    linear_token_loss(*args, lambda out, g: out.log_probs * g, torch.ones(N) * upstream, **options)[0].backward()


@pytest.mark.parametrize(("step", "full"), [(two_passes, 4), (one_pass, 3)])
def test_matmuls_of_a_step(matmuls, backend, step, full):
    assert matmuls(step) == full
    assert matmuls(step, mask=HALF) == full / 2
    # The unfused backward repeats forward's blocks whole, so that its logits have the same bits.
    repeated = 0.5 if backend == "unfused" and step is two_passes else 0
    assert matmuls(step, upstream=HALF) == 1 + (full - 1) / 2 + repeated
    assert matmuls(step, upstream=0.0) == 1
    assert matmuls(step, frozen=True) == full - 1
    assert matmuls(step, mask=rand(N) < 0) == 0


def test_kept_exponentials_are_recomputed_only_when_out_of_range(matmuls, backend):
    options = {"entropy": False, "dtype": torch.bfloat16}
    assert matmuls(one_pass, **options) == 3
    assert matmuls(one_pass, upstream=HALF, **options) == 2
    assert matmuls(one_pass, temperature=0.01, **options) == (4 if backend == "fused" else 3)


def test_support_without_entropy_has_no_vocabulary_matmul(matmuls):
    """The picks of the one scored token cost a 256th of a matmul in padding."""
    options = {"support_ids": rand_ids((N,), 4, V), "entropy": False, "mask": torch.arange(N) == 0}
    assert matmuls(two_passes, **options) < 0.02


@pytest.mark.parametrize("divergence", ["reverse_kl", 0.5])
def test_a_teacher_adds_one_matmul_to_each_pass(matmuls, divergence):
    options = {"teacher": make_teacher((N,), H, V), "divergence": divergence}
    assert matmuls(lambda *a, **k: linear_logprobs(*a, **k).divergence.sum().backward(), **options) == 6
    assert matmuls(lambda *a, **k: linear_token_loss(*a, lambda x: x.divergence, **k)[0].backward(), **options) == 4
    assert matmuls(two_passes, **options) == 5  # the loss does not use the divergence
    assert matmuls(two_passes, mask=HALF, **options) == 2.5


def test_skipped_bands_cost_nothing(matmuls, monkeypatch):
    """The vocabulary is four bands. Only the first is warm, and it holds the labels."""
    monkeypatch.setattr(blocks, "BLOCK_ROWS", V)

    def step(hidden, weight, labels, **options):
        cold = -40.0 * (torch.arange(4 * V) >= V)
        two_passes(hidden, weight.repeat(4, 1), labels, bias=cold, skip_mass=0.01, **options)

    assert matmuls(step) == 4 + 3
