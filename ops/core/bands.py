"""The rule of the sparse backward: which bands of the vocabulary each token may leave out."""

import torch
import torch.distributed as dist
from torch import Tensor

from ...kernels.constants import (
    AFFORDABLE_UNITS,
    BUDGET_UNITS,
    COLUMN_MULTIPLE,
    MAX_BANDS,
    BandRule,
    ceil_div,
    round_up,
)
from .types import LogitGrad, Options

# A band with tokens of its own has to gather their hidden states and scatter their dH. For each token, that is taken
# to cost as much as this many more vocabulary rows. It is an estimate from bytes and operations, and not tuned.
_OVERHEAD_ROWS = 384
_LEAST_GAIN = 0.1


def band_rows_of(options: Options) -> int:
    return round_up(ceil_div(options.vocab_size, MAX_BANDS), COLUMN_MULTIPLE)


def rule_of(options: Options) -> BandRule:
    band_rows, ranks = band_rows_of(options), 1 if options.group is None else dist.get_world_size(options.group)
    # Only a band well below the mean density may go, so a flat distribution loses none, however large the budget.
    density = 0.5 / options.vocab_size
    return BandRule(band_rows, options.skip_mass / ranks, density, (1 - _LEAST_GAIN) / (1 + _OVERHEAD_ROWS / band_rows))


def choose_bands(grad: LogitGrad, options: Options) -> Tensor:
    """[bands, N] bool: whether backward computes this band for this token. False for a token that is not live.

    Each token drops its lightest bands while their mass stays within its budget, of which each rank has an equal part.
    """
    assert grad.band_share is not None
    band_rows, budget, density, break_even = rule_of(options)
    share = grad.band_share.T  # tokens first, for the sort
    band = torch.arange(share.shape[1], dtype=torch.int32, device=share.device)
    rows = (options.real_rows - band * band_rows).clamp(max=band_rows)
    may_skip = share < rows * density  # False for NaN too
    # The bands of the pins stay, so that those entries are exact. A spare column takes the pins that lie elsewhere.
    place = grad.pin_ids - options.first_id
    band_of_pin = torch.where((place >= 0) & (place < options.real_rows), place // band_rows, len(band))
    may_skip = torch.nn.functional.pad(may_skip, (0, 1)).scatter_(1, band_of_pin, False)[:, :-1]

    units = (share / budget * BUDGET_UNITS).nan_to_num(0).ceil()
    cost = torch.where(may_skip & (share <= budget), units, BUDGET_UNITS).int()
    key = cost * MAX_BANDS + band  # orders the bands by cost, without ties
    ordered = key.sort(dim=1).values
    affordable = (ordered // MAX_BANDS).cumsum(1, dtype=torch.int32) <= AFFORDABLE_UNITS
    heaviest_skipped = torch.where(affordable, ordered, -1).amax(1, keepdim=True)
    keep = ((key > heaviest_skipped) & grad.live[:, None]).T

    # Where too few tokens can drop a band for that to save time, it stays whole, and exact.
    pays = keep.sum(1) < grad.live.sum() * break_even
    return torch.where(pays[:, None], keep, grad.live).contiguous()


def share_of(keep: Tensor, grad: LogitGrad, options: Options) -> float:
    """The share of the exact backward's multiplications that `keep` leaves. This waits for the device."""
    band_rows = band_rows_of(options)
    rows = (options.real_rows - torch.arange(len(keep), device=keep.device) * band_rows).clamp(max=band_rows)
    return (keep.sum(1) * rows).sum().item() / max(1, grad.live.sum().item() * options.real_rows)
