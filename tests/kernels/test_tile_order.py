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
def test_the_order_of_a_wide_head_gives_the_same_bits(function, monkeypatch):
    head = make((300,), h=272, v=600, dtype=torch.bfloat16)  # each product has several rows and columns of tiles
    _, narrow = run(function, *head, lambda out: loss(out).sum(), backend="fused")
    monkeypatch.setattr(launch, "_NARROW_H", 0)
    _, wide = run(function, *head, lambda out: loss(out).sum(), backend="fused")
    assert_same_bits(wide, narrow)
    assert_grads(wide, run(oracle, *head, lambda out: loss(out).sum())[1], GRAD_TOLERANCE[torch.bfloat16])
