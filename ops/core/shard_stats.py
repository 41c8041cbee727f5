"""Operations on the fields of a ShardStats, which both backends and the merge of the ranks use."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.constants import ABSENT
from ...kernels.statistics import PartialSums


def sums_of_nothing(inv_temperature: Tensor) -> Tensor:
    """The stacked PartialSums of no vocabulary rows."""
    sums = inv_temperature.new_zeros(len(PartialSums._fields), inv_temperature.shape[0])
    PartialSums(*sums).m.fill_(ABSENT)
    return sums


def restore_infinity(x: Tensor) -> Tensor:
    return x.masked_fill(x == ABSENT, -torch.inf)


def merge_top(logits: Sequence[Tensor], ids: Sequence[Tensor], k: int) -> tuple[Tensor, Tensor]:
    """The best k of several runs of candidates, where earlier runs hold lower ids. A single run is taken as sorted."""
    if len(logits) == 1:
        return logits[0], ids[0]
    best, order = torch.cat(list(logits), 1).sort(dim=1, descending=True, stable=True)
    return best[:, :k].contiguous(), torch.cat(list(ids), 1).gather(1, order[:, :k])
