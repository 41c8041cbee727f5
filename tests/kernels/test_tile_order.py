"""The order of a matmul's tiles depends on H. It must change no result."""

import pytest
import torch

from logitless import linear_logprobs, linear_token_loss
from tests.support.cases import GRAD_TOLERANCE, assert_grads, assert_same_bits, make, run
from tests.support.oracle import oracle

launch = pytest.importorskip("logitless.kernels.matmul.launch")


def loss(out):
    return out.log_probs + 0.5 * out.entropy


def one_pass(*args, **options):
    return linear_token_loss(*args, loss, **options)


@pytest.mark.parametrize("function", [linear_logprobs, one_pass])
def test_another_order_gives_the_same_bits(function, monkeypatch):
    head = make((300,), h=272, v=600, dtype=torch.bfloat16)  # each product has several rows and columns of tiles
    _, usual = run(function, *head, lambda out: loss(out).sum(), backend="fused")
    monkeypatch.setattr(launch, "group_for", lambda *_: 3)
    _, regrouped = run(function, *head, lambda out: loss(out).sum(), backend="fused")
    assert_same_bits(regrouped, usual)
    assert_grads(regrouped, run(oracle, *head, lambda out: loss(out).sum())[1], GRAD_TOLERANCE[torch.bfloat16])
