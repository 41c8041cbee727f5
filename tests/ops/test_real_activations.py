"""A real model's head and hidden states, where logits are large and rounding faults show."""

import pytest
import torch

from logitless import linear_logprobs, linear_token_loss
from tests.support.cases import DEVICE, assert_grads, assert_values, rand, relative_error, run
from tests.support.oracle import oracle
from tests.support.real_activations import real_activations


@pytest.fixture(scope="module")
def case():
    """The interpreter gets a corner of it: the last tokens, and the rows that hold most of their probability."""
    hidden, weight, labels, mask = (real_activations()[k].to(DEVICE) for k in ("hidden", "weight", "labels", "mask"))
    if DEVICE.type == "cpu":
        hidden, labels, mask = hidden[-256:], labels[-256:], mask[-256:]
        best = (hidden.float() @ weight.float().T).topk(4).indices
        rows, inverse = torch.cat([labels[:, None], best], 1).unique(return_inverse=True)
        weight, labels = weight[rows], inverse[:, 0]
    options = {"mask": mask, "temperature": rand(len(labels)) * 0.7 + 0.6}
    upstream = rand(len(labels), 2, seed=2) * 2 - 1
    want = run(oracle, hidden, weight, labels, lambda out: token_loss(out, upstream).sum(), **options)
    return (hidden, weight, labels), options, upstream, want


def token_loss(out, upstream):
    return out.log_probs * upstream[:, 0] + out.entropy * upstream[:, 1]


@pytest.mark.parametrize(("passes", "tolerance"), [(2, 3e-3), (1, 4e-3)])
def test_accuracy(case, backend, passes, tolerance):
    args, options, upstream, (want, want_grads) = case
    function = linear_logprobs if passes == 2 else lambda *a, **k: linear_token_loss(*a, token_loss, upstream, **k)
    out, grads = run(function, *args, lambda out: token_loss(out, upstream).sum(), backend=backend, **options)
    errors = [
        (out.log_probs - want.log_probs).abs().max().item(),
        (out.entropy - want.entropy).abs().max().item(),
    ]
    errors += [relative_error(a, b) for a, b in zip(grads, want_grads, strict=True)]
    print("log-prob {:.2e}, entropy {:.2e}, dH {:.2e}, dW {:.2e}".format(*errors))
    assert_values(out, want, 2e-4)
    assert_grads(grads, want_grads, tolerance)
