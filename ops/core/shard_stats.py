"""Operations on the fields of a Summary, which both backends and the merge of the ranks use."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.constants import ABSENT


def empty_partial(inv_temperature: Tensor) -> Tensor:
    """The partial statistics of no vocabulary rows."""
    partial = inv_temperature.new_zeros(5, inv_temperature.shape[0])
    partial[0] = ABSENT
    return partial


def restore_infinity(x: Tensor) -> Tensor:
    return x.masked_fill(x == ABSENT, -torch.inf)


def merge_top(logits: Sequence[Tensor], ids: Sequence[Tensor], k: int) -> tuple[Tensor, Tensor]:
    """The best k of several runs of candidates, where earlier runs hold lower ids. One run is taken as sorted."""
    if len(logits) == 1:
        return logits[0], ids[0]
    best, order = torch.cat(list(logits), 1).sort(dim=1, descending=True, stable=True)
    return best[:, :k].contiguous(), torch.cat(list(ids), 1).gather(1, order[:, :k])
