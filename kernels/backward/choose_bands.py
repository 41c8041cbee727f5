"""Chooses the bands that each token keeps in the sparse backward.

A token drops its lightest bands while their mass stays within its budget. The bands of its pins stay, so that those
entries are exact, and so does any band that is not well below the mean density.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import AFFORDABLE_UNITS, BUDGET_UNITS, MAX_BANDS, BandRule, ceil_div
from ..launcher import Launcher
from ..operands import aligned

_BANDS, _UNITS, _AFFORDABLE = tl.constexpr(MAX_BANDS), tl.constexpr(BUDGET_UNITS), tl.constexpr(AFFORDABLE_UNITS)
_KEY_BITS = tl.constexpr((BUDGET_UNITS * MAX_BANDS).bit_length())


@triton.jit(do_not_specialize=["n", "pins_per_token", "first_id", "vocab_rows"])
def _choose_bands(
    band_share: tl.tensor,
    pin_ids: tl.tensor,
    live: tl.tensor,
    keep: tl.tensor,
    rule: BandRule,
    n: tl.int64,
    pins_per_token: tl.int32,
    first_id: tl.int32,
    vocab_rows: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    token, band = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, _BANDS)[:, None]
    rows = tl.minimum(vocab_rows - band * rule.band_rows, rule.band_rows)
    inside = (token < n) & (rows > 0)
    share = tl.load(band_share + band * n + token, mask=inside, other=float("inf"))
    may_skip = (share < rows * rule.density) & (share <= rule.budget)
    for pin in range(pins_per_token):
        place = tl.load(pin_ids + token * pins_per_token + pin, mask=token < n, other=-1) - first_id
        may_skip &= band != tl.where((place >= 0) & (place < vocab_rows), place.to(tl.int32) // rule.band_rows, -1)

    units = tl.where(share == 0, 0, tl.minimum(tl.ceil(share / rule.budget * _UNITS), _UNITS))
    cost = tl.where(may_skip, units, _UNITS).to(tl.int32)
    key = cost * _BANDS + band
    # Finds, bit by bit, the highest key below which the token can afford to skip all bands.
    lightest_kept = tl.zeros([1, BLOCK], tl.int32)
    for bit in range(_KEY_BITS - 1, -1, -1):
        trial = lightest_kept + (1 << bit)
        affordable = tl.sum(tl.where(key < trial, cost, 0), 0, keep_dims=True) <= _AFFORDABLE
        lightest_kept = tl.where(affordable, trial, lightest_kept)
    is_live = tl.load(live + token, mask=token < n, other=0) != 0
    tl.store(keep + band * n + token, (key >= lightest_kept) & is_live, mask=inside)


def choose_bands(
    launch: Launcher, band_share: Tensor, pin_ids: Tensor, live: Tensor, rule: BandRule, first_id: int, vocab_rows: int
) -> Tensor:
    """[bands, N] bool, before any band is made whole."""
    keep, n = band_share.new_empty(band_share.shape, dtype=torch.bool), len(live)
    tensors = aligned(band_share), aligned(pin_ids), aligned(live), keep
    launch(_choose_bands, (ceil_div(n, 64),), *tensors, rule, n, pin_ids.numel() // n, first_id, vocab_rows, BLOCK=64)
    return keep
