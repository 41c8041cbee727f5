"""Sizes that cross the edge of a block in the smaller kernels."""

import torch

from tests.support.cases import (
    check,
    make,
    rand_ids,
)


def test_live_tokens_on_both_sides_of_a_block_of_the_packing_kernel(device):
    mask = torch.arange(4200, device=device) % 500 == 150
    check(*make((4200,), 16, 20), "fused", mask=mask)


def test_sparse_gradient_of_a_wide_head():
    check(*make((2,), 1040, 5), "fused", support_ids=rand_ids((2,), 3, 5), entropy=False)
