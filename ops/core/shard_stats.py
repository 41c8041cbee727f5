"""Operations on the fields of a ShardStats, which both backends and the merge of the ranks use."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.constants import ABSENT
from ...kernels.statistics import PartialSums
from .types import ShardStats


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


def join_chunks(chunks: list[ShardStats]) -> ShardStats:
    """The statistics of consecutive chunks of tokens, as one."""

    def join(name: str) -> Tensor | None:
        parts = [getattr(chunk, name) for chunk in chunks]
        token_dim = 1 if name in ("sums", "band_mass") else 0
        return parts[0] if parts[0] is None or len(parts) == 1 else torch.cat(parts, token_dim)

    return ShardStats(**{name: join(name) for name in ShardStats._fields})


def sum_in_fixed_order(x: Tensor) -> Tensor:
    """Row sums. torch.sum chooses its order by the number of rows, which would break batch invariance."""
    while x.shape[1] > 1:
        if x.shape[1] % 2:
            x = torch.nn.functional.pad(x, (0, 1))
        x = x[:, 0::2] + x[:, 1::2]
    return x[:, 0]
