"""`logsumexp` and `mean_logit`, and the two losses that they are for."""

import pytest
import torch
import torch.nn.functional as F

from logitless import linear_logprobs, linear_token_loss
from tests.support.cases import (
    GRAD_TOLERANCE,
    assert_grads,
    assert_same_bits,
    assert_values,
    check,
    make,
    rand,
    rand_ids,
    run,
)
from tests.support.oracle import oracle

BOTH = {"logsumexp": True, "mean_logit": True}


@pytest.mark.parametrize("dtype", GRAD_TOLERANCE)
def test_with_every_option(backend, dtype, small_budgets):
    options = {"temperature": rand(37) + 0.5, "mask": rand(37, seed=3) > 0.3, "bias": rand(600), "vocab_size": 570}
    options |= {"softcap": 6.0, "logit_scale": 0.8, "score_ids": rand_ids((37,), 3, 570)}
    hidden, weight, labels = make(v=600, dtype=dtype)
    check(hidden, weight, labels % 570, backend, **options, **BOTH)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", BOTH)
def test_as_the_whole_loss(backend, dtype, name):
    """With a support and no entropy, nothing else asks for the vocabulary matmul."""
    options = {name: True, "entropy": False, "support_ids": rand_ids((37,), 3, 300)}
    check(*make(dtype=dtype), backend, lambda out: getattr(out, name).sum(), **options)


@pytest.mark.parametrize("softcap", [None, 4.0])
def test_label_smoothing_and_z_loss_in_one_pass(backend, softcap):
    def loss(out):
        return -0.9 * out.log_probs + 0.1 * (out.logsumexp - out.mean_logit) + 0.01 * out.logsumexp**2

    def stock(hidden, weight):
        z = hidden @ weight.T if softcap is None else softcap * torch.tanh(hidden @ weight.T / softcap)
        return F.cross_entropy(z, labels, label_smoothing=0.1, reduction="sum") + 0.01 * z.logsumexp(-1).square().sum()

    hidden, weight, labels = make()
    leaves = [x.requires_grad_() for x in (hidden, weight)]
    got, _ = linear_token_loss(*leaves, labels, loss, softcap=softcap, backend=backend, **BOTH)
    exact = [x.detach().double().requires_grad_() for x in leaves]
    want = stock(*exact)
    assert got.item() == pytest.approx(want.item(), rel=1e-6)
    assert_grads(torch.autograd.grad(got, leaves), torch.autograd.grad(want, exact), GRAD_TOLERANCE[torch.float32])


@pytest.mark.parametrize("banned", [[7], [7, 8, 9, 280, 281]])
def test_a_ban_makes_the_mean_minus_infinity(backend, banned):
    bias = rand(300)
    bias[banned] = -torch.inf
    out = linear_logprobs(*make(), bias=bias, backend=backend, **BOTH)
    assert out.mean_logit.isneginf().all()
    assert_values(out, oracle(*make(), bias=bias, **BOTH))


def test_unscored_tokens_poison_nothing(backend):
    hidden, weight, labels = make()
    mask, temperature = rand(37) > 0.5, rand(37, seed=2) + 0.5
    want = run(linear_logprobs, hidden, weight, labels, mask=mask, temperature=temperature, backend=backend, **BOTH)
    hidden[~mask], temperature[~mask] = torch.nan, torch.nan
    got = run(linear_logprobs, hidden, weight, labels, mask=mask, temperature=temperature, backend=backend, **BOTH)
    assert_same_bits(got, want)
