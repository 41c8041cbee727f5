"""Sizes that cross the edge of a block in the smaller kernels."""

import pytest
import torch

from logitless import Teacher
from logitless.kernels.cards import Card, Tiles
from tests.support.cases import check, make, rand, rand_ids, weighted_loss
from tests.support.limits import on_card
from tests.support.skipping import assert_bounded, from_logit_rows, peaked_logits


def test_live_tokens_on_both_sides_of_a_block_of_the_packing_kernel(device):
    mask = torch.arange(4200, device=device) % 500 == 150
    check(*make((4200,), 16, 20), "fused", mask=mask)


def test_sparse_gradient_of_a_wide_head():
    check(*make((2,), 1040, 5), "fused", support_ids=rand_ids((2,), 3, 5), entropy=False)


@pytest.mark.slow
@pytest.mark.parametrize("with_teacher", [False, True])
def test_work_lists_under_tiles_that_are_smaller_than_a_strip(with_teacher):
    """Over 64 tokens keep each band, so a strip needs both of its rows of tiles."""
    logits, labels = peaked_logits(220, 700)
    logits[:, 256:] -= 20
    logits[::3, 256:] = -1
    teacher = Teacher(*from_logit_rows(logits + 2 * rand(220, 700))) if with_teacher else None
    with on_card(Card(2, Tiles(64, 128, 64, warps=8, stages=2), fast_int8=False)):
        skipped = assert_bounded(logits, labels % 256, weighted_loss, 0.01, "fused", teacher=teacher)
    assert skipped.float().mean() > 0.4
