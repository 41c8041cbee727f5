"""Where the tokens lie in the slabs: the same in all of them (`Dense`), or band by band (`Banded`).

Both offer the same methods to `backward.slabs`. For a slab, `enter` packs the hidden states, and says where they are.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ....kernels.backward.bands import BandPlan, pin_in_bands, plan_bands
from ....kernels.backward.coefficients import Listing
from ....kernels.backward.slab import pin
from ....kernels.constants import SLOT_MULTIPLE, round_up
from ....kernels.matmul.launch import Extent
from ....kernels.operands import aligned, empty_operand
from ....kernels.packing import PackedHidden, Slots, pack
from ...core.bands import band_rows_of
from ...core.types import LogitGrad, Options
from .head import Head
from .values import BandedValues, DenseValues


class Placement(NamedTuple):
    """The tokens of one slab."""

    hidden: list[PackedHidden]  # for each head
    extent: Extent  # of the matmuls that make the logits
    listing: Listing | None  # None if a row's coefficients are those of its slot


def _by_listing(by_token: list[Tensor]) -> Tensor:
    """Stacks per-token vectors as a `Listing` indexes them: after a zero, and each on a 16-byte boundary."""
    n = len(by_token[0])
    return torch.nn.functional.pad(torch.stack(by_token), (1, round_up(n + 1, 4) - n - 1))


class Dense:
    """Every slab has all the live tokens, in the order of their slots."""

    always_adds = False

    def __init__(self, heads: list[Head], slots: Slots, grad: LogitGrad, first_id: int, listed: bool) -> None:
        """`listed` asks for a `Listing`, which the kernel that combines two heads needs."""
        self._slots, self._first_id = slots, first_id
        self._pins = aligned(grad.pin_ids), aligned(grad.pin_values)
        self._is_live = torch.arange(len(slots.token), device=slots.token.device) < slots.live_count[0]
        listing = Listing(torch.where(self._is_live, slots.token, -1), band_rows=2**30, stride=0) if listed else None
        self._placement = Placement([pack(head.hidden, slots, head.tiles.tma) for head in heads], slots, listing)

    def arrange(self, by_token: list[Tensor]) -> Tensor:
        """Stacks per-token vectors in the order in which the kernels index them."""
        if self._placement.listing is not None:
            return _by_listing(by_token)
        token = torch.where(self._is_live, self._slots.token, 0)
        return torch.where(self._is_live, torch.stack(by_token)[:, token], 0)

    def enter(self, vocab_rows: slice) -> Placement:
        return self._placement

    def finish(self, values: Tensor, unscale: Tensor | None, vocab_rows: slice, part: Head) -> DenseValues:
        """Pins the slab that has just been filled, and wraps it for the driver."""
        pin(*self._pins, self._slots, self._first_id + vocab_rows.start, values)
        return DenseValues(values, unscale, self._slots, self._placement.hidden[0], part.weight, part.tiles)


class Banded:
    """Each band has the tokens that `keep`, [bands, N], gives it. kernels/backward/bands.py describes the arena."""

    always_adds = True  # a token's first term of dH may come from any band

    def __init__(
        self, heads: list[Head], slots: Slots, grad: LogitGrad, options: Options, keep: Tensor, width: int, spare: int
    ) -> None:
        self._heads, self._slots, self._first_id, self._width = heads, slots, options.first_id, width
        self._band_rows = band_rows = band_rows_of(options)
        self._plan = plan_bands(keep, slots.live_count, heads[0].weight, band_rows, width // band_rows, spare)

        band_of_pin = ((grad.pin_ids - options.first_id) // band_rows).clamp(0, len(keep) - 1)
        rows = keep.cumsum(1, dtype=torch.int32).T.gather(1, band_of_pin) - 1
        self._pins = aligned(grad.pin_ids), aligned(grad.pin_values), aligned(torch.where(grad.live[:, None], rows, -1))

        self._arenas = [empty_operand(x.hidden, len(slots.token) + spare, x.hidden.shape[1]) for x in heads]
        for head, arena in zip(heads, self._arenas, strict=True):
            pack(head.hidden, slots, may_skip=False, buffer=arena[: len(slots.token)])

    def arrange(self, by_token: list[Tensor]) -> Tensor:
        return _by_listing(by_token)

    def _plan_of(self, vocab_rows: slice) -> BandPlan:
        plan, slab = self._plan, vocab_rows.start // self._width
        bands = slice(vocab_rows.start // self._band_rows, (vocab_rows.start + self._width) // self._band_rows)
        return BandPlan(
            token=plan.token[bands],
            arena_token=plan.arena_token[slab],
            arena_count=plan.arena_count[slab],
            logits=plan.logits[slab],
            weight_grad=plan.weight_grad[slab],
            hidden_grad=plan.hidden_grad[bands],
        )

    def enter(self, vocab_rows: slice) -> Placement:
        plan, slot_count = self._plan_of(vocab_rows), len(self._slots.token)
        spare_slots = self._slots._replace(live_count=plan.arena_count, token=plan.arena_token)
        for head, arena in zip(self._heads, self._arenas, strict=True):
            pack(head.hidden, spare_slots, may_skip=False, buffer=arena[slot_count:])
        listing = Listing(plan.token, self._band_rows, stride=slot_count)
        return Placement([PackedHidden(arena) for arena in self._arenas], plan.logits, listing)

    def finish(self, values: Tensor, unscale: Tensor | None, vocab_rows: slice, part: Head) -> BandedValues:
        pin_in_bands(*self._pins, self._first_id + vocab_rows.start, values)
        return BandedValues(values, unscale, self._plan_of(vocab_rows), self._arenas[0], part.weight, part.tiles)


def fit_arena(keep: Tensor, live: Tensor, slab_bands: int, spare: int) -> Tensor:
    """Each slab's bands get the arena's `spare` rows, those with the fewest tokens first. The rest become whole."""
    count = keep.sum(1)
    rows = torch.where(count == live.sum(), 0, (count + SLOT_MULTIPLE - 1) // SLOT_MULTIPLE * SLOT_MULTIPLE)
    ordered, order = torch.nn.functional.pad(rows, (0, -len(rows) % slab_bands)).view(-1, slab_bands).sort(stable=True)
    overflows = (ordered.cumsum(1) > spare).gather(1, order.argsort(1)).flatten()[: len(rows)]
    return torch.where(overflows[:, None], live, keep)
