"""What is particular to the plain-PyTorch backend: the shapes of its blocks."""

import pytest
import torch

from logitless import linear_logprobs
from logitless.ops.backends.unfused import blocks
from tests.support.cases import DEVICE, assert_grads, make, make_teacher, rand, run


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


@pytest.fixture
def logit_blocks(monkeypatch):
    """Records the tokens (by their states) and the vocabulary rows of each block of logits."""
    made, logits = [], blocks.logits

    def recorded(tokens, vocab_rows, inputs, options):
        made.append((inputs.hidden[tokens, 0].tolist(), vocab_rows.start, vocab_rows.stop))
        return logits(tokens, vocab_rows, inputs, options)

    monkeypatch.setattr(blocks, "logits", recorded)
    return made


@pytest.mark.parametrize("with_teacher", [False, True])
def test_backward_repeats_the_blocks_of_forward(logit_blocks, small_budgets, with_teacher):
    hidden, weight, labels = make((300,))
    teacher = make_teacher((300,)) if with_teacher else None
    out = linear_logprobs(
        hidden.requires_grad_(), weight, labels, mask=rand(300) > 0.3, teacher=teacher, backend="unfused"
    )
    forward, logit_blocks[:] = sorted(logit_blocks), []
    ((out.divergence if with_teacher else out.log_probs) * (rand(300, seed=2) > 0.2)).sum().backward()
    assert sorted(logit_blocks) == forward


def test_the_number_of_blocks_is_in_step_with_the_tokens(logit_blocks, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 32)
    counts = []
    for n in 2048, 20480:
        logit_blocks.clear()
        run(linear_logprobs, *make((n,), 4, 64), backend="unfused")
        counts.append(len(logit_blocks))
    assert counts == [8, 80]
