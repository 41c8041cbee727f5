"""The order of a matmul's tiles depends on H, and their schedule on the card. Neither may change a result."""

import pytest
import torch

from logitless import linear_logprobs, linear_token_loss
from logitless.kernels.cards import card_of
from tests.support.cases import DEVICE, GRAD_TOLERANCE, assert_grads, assert_same_bits, check, make, run
from tests.support.limits import on_card
from tests.support.oracle import oracle


def loss(out):
    return out.log_probs + 0.5 * out.entropy


def one_pass(*args, **options):
    return linear_token_loss(*args, loss, **options)


@pytest.mark.parametrize("function", [linear_logprobs, one_pass])
def test_another_order_gives_the_same_bits(function):
    head = make((300,), h=272, v=600, dtype=torch.bfloat16)  # each product has several rows and columns of tiles
    _, usual = run(function, *head, lambda out: loss(out).sum(), backend="fused")
    card = card_of(head[0].device, torch.bfloat16)
    with on_card(card._replace(tiles=card.tiles._replace(group=3, narrow_h=0))):
        _, regrouped = run(function, *head, lambda out: loss(out).sum(), backend="fused")
    assert_same_bits(regrouped, usual)
    assert_grads(regrouped, run(oracle, *head, lambda out: loss(out).sum())[1], GRAD_TOLERANCE[torch.bfloat16])


@pytest.mark.slow
@pytest.mark.parametrize("sms", [1, 2, 5] if DEVICE.type == "cpu" else [1, 7, 132])
@pytest.mark.parametrize("v", [2048, 4200])
def test_any_number_of_sms(sms, v):
    """dH has one tile here, so its K is split among them. The next matmul needs the counters that it leaves at 0."""
    head = make((9,), v=v, dtype=torch.bfloat16)
    with on_card(card_of(head[0].device, torch.bfloat16)._replace(sms=sms)):
        check(*head, "fused", bias=head[1][:, 0].float(), low_rank=(head[0][:, :3], head[1][:, :3]))
