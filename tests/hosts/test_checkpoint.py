"""A checkpoint runs its function twice, and in between a stand-in may be scored, read or changed."""

import contextlib
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils import checkpoint

from logitless import FallbackWarning, defer_logits
from tests.hosts.changes import double_the_gradient

recomputed = partial(checkpoint.checkpoint, use_reentrant=False)


def loss(x, ids):
    return F.cross_entropy(x.float().flatten(0, -2), ids.flatten()).sin()


def entropy(x):
    return (x.logsumexp(-1) - (x.softmax(-1) * x).sum(-1)).sin().sum()


def log_probs(x, ids):
    found = x.logprobs(ids).log_probs if hasattr(x, "logprobs") else -F.cross_entropy(x.mT, ids, reduction="none")
    return found.sin().sum()


def z_loss(x):
    return x.square().mean().sin()


class SavesItsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 2 * grad * x / x.numel()


def compare(program, fused, device, backend):
    """`program` takes the head, its input and the labels."""
    torch.manual_seed(0)
    head, ids = torch.nn.Linear(16, 50, device=device), torch.randint(50, (2, 6), device=device)
    hidden = torch.randn(2, 6, 16, device=device, requires_grad=True)

    def outcome(context):
        with context:
            total = program(head, hidden, ids)
            return total, torch.autograd.grad(total, [hidden, *head.parameters()])

    with warnings.catch_warnings():
        warnings.simplefilter("error" if fused else "ignore", FallbackWarning)
        got = outcome(defer_logits(head, backend=backend))
    torch.testing.assert_close(got, outcome(contextlib.nullcontext()), atol=1e-4, rtol=1e-4)


FUSED = {
    "a loss": lambda x, ids: recomputed(loss, x, ids),
    "a loss by rows": lambda x, ids: sum(map(partial(recomputed, loss), x, ids)),
    "after a pass": lambda x, ids: log_probs(x, ids) + x.logsumexp(-1).sum() + recomputed(entropy, x),
    "before a pass": lambda x, ids: recomputed(entropy, x) + entropy(x),
    "through a closure": lambda x, ids: recomputed(lambda: entropy(x)),
}
UNFUSED = {
    "read inside": lambda x, ids: recomputed(lambda x: loss(x / 2, ids) + z_loss(x.tanh()) + entropy(x), x),
    "read in a list": lambda x, ids: recomputed(lambda x: z_loss(torch.cat([x.tanh(), x])), x),
    "a Function inside": lambda x, ids: recomputed(lambda x: entropy(x) + SavesItsInput.apply(x.tanh()).sin(), x),
    "read later": lambda x, ids: recomputed(entropy, x) + z_loss(x),
    "exposed earlier": lambda x, ids: z_loss(x[...]) + recomputed(entropy, x),
    "exposed later": lambda x, ids: recomputed(lambda x: entropy(x) + log_probs(x / 2, ids), x) + z_loss(x[...]),
    "hooked later": lambda x, ids: recomputed(entropy, x) + z_loss(double_the_gradient(x / 2)),
}


@pytest.mark.parametrize("case", FUSED | UNFUSED)
def test_a_checkpoint_that_is_given_the_logits(case, device, backend):
    compare(lambda head, hidden, ids: (FUSED | UNFUSED)[case](head(hidden), ids), case in FUSED, device, backend)


def test_a_checkpoint_round_each_chunk_of_the_head(device, backend):
    def chunk(head, hidden, ids):
        logits = head(hidden)
        return loss(logits, ids) + (logits.argmax(-1) == ids).sum()

    compare(lambda head, *rest: sum(map(partial(recomputed, chunk, head), *rest)), True, device, backend)


@pytest.mark.filterwarnings("ignore::logitless.FallbackWarning")
@pytest.mark.parametrize("change", [lambda x: x[0].div_(2), lambda x: x.add_(1)], ids=["described", "real"])
def test_a_checkpoints_input_must_not_change(change, device):
    """As with real logits."""
    head = torch.nn.Linear(16, 50, device=device)
    with defer_logits(head, backend="unfused"):
        logits = head(torch.randn(2, 6, 16, device=device))
    total = recomputed(entropy, logits)
    change(logits)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
