"""Where the tokens lie in the slabs: the same in all of them (`Dense`), or band by band (`Banded`)."""

from typing import NamedTuple

from torch import Tensor

from ....kernels.backward.bands import BandPlan, plan_bands
from ....kernels.backward.choose_bands import choose_bands
from ....kernels.backward.coefficients import Listing
from ....kernels.matmul.launch import Extent
from ....kernels.operands import empty_operand
from ....kernels.packing import PackedHidden, Slots, pack
from ...core.bands import rule_of
from ...core.types import LogitGrad, Options
from .head import Head


class Placement(NamedTuple):
    """The tokens of one slab, and the extents of its three kinds of matmul."""

    hidden: list[PackedHidden]  # for each head
    listing: Listing
    logits: Extent
    hidden_grad: Extent
    weight_grad: Extent


class Dense:
    """Every slab has all the live tokens, in the order of their slots."""

    def __init__(self, heads: list[Head], slots: Slots) -> None:
        hidden = [pack(head.hidden, slots, head.tiles.tma) for head in heads]
        listing = Listing(slots.token, slots.slot, band_rows=2**30, stride=0)
        self._placement = Placement(hidden, listing, slots, slots, slots)

    def enter(self, slab: int) -> Placement:
        return self._placement


def band_plan(weight: Tensor, slots: Slots, grad: LogitGrad, options: Options, width: int, spare: int) -> BandPlan:
    """For slabs of `width` vocabulary rows, and an arena with `spare` rows after those of the slots."""
    assert grad.band_share is not None
    rule = rule_of(options)
    keep = choose_bands(grad.band_share, grad.pin_ids, grad.live, rule, options.first_id, options.real_rows)
    return plan_bands(keep, slots, weight, rule, width // rule.band_rows, spare)


class Banded:
    """Each band has the tokens that keep it. kernels/backward/bands.py describes the arena."""

    def __init__(
        self, heads: list[Head], slots: Slots, grad: LogitGrad, options: Options, width: int, spare: int
    ) -> None:
        plan = band_plan(heads[0].weight, slots, grad, options, width, spare)
        self._heads, self._slots, self._band_rows = heads, slots, rule_of(options).band_rows
        by_slab = {name: x.unbind() for name, x in plan._asdict().items() if name not in ("token", "row")}
        slab_bands = width // self._band_rows
        self._by_slab = BandPlan(token=plan.token.split(slab_bands), row=plan.row.split(slab_bands), **by_slab)

        slot_count = len(slots.token)
        arenas = [empty_operand(head.hidden, slot_count + spare, head.hidden.shape[1]) for head in heads]
        for head, arena in zip(heads, arenas, strict=True):
            pack(head.hidden, slots, may_skip=False, buffer=arena[:slot_count])
        self._arenas, self._spare_rows = [PackedHidden(x) for x in arenas], [x[slot_count:] for x in arenas]

    def enter(self, slab: int) -> Placement:
        """Packs the slab's hidden states."""
        plan = BandPlan(*(x[slab] for x in self._by_slab))
        spare_slots = self._slots._replace(live_count=plan.arena_count, token=plan.arena_token)
        for head, rows in zip(self._heads, self._spare_rows, strict=True):
            pack(head.hidden, spare_slots, may_skip=False, buffer=rows)
        listing = Listing(plan.token, plan.row, self._band_rows, stride=plan.token.shape[1])
        return Placement(self._arenas, listing, plan.logits, plan.hidden_grad, plan.weight_grad)
