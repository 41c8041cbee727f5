"""Where the tokens lie in the slabs: the same in all of them (`Dense`), or band by band (`Banded`)."""

from typing import NamedTuple

from torch import Tensor

from ....kernels.backward.bands import BandPlan, plan_bands
from ....kernels.backward.choose_bands import choose_bands
from ....kernels.backward.coefficients import Listing
from ....kernels.matmul.gather import gatherable, gathered
from ....kernels.matmul.launch import Extent, Hidden
from ....kernels.packing import Slots, pack
from ...core.bands import rule_of
from ...core.types import LogitGrad, Options
from .head import Head


class Placement(NamedTuple):
    """The tokens of one slab, and the extents of its three kinds of matmul."""

    hidden: list[Hidden]  # for each head
    listing: Listing
    logits: Extent
    hidden_grad: Extent
    weight_grad: Extent


def listing_of(slots: Slots) -> Listing:
    """One band, as wide as any vocabulary."""
    return Listing(slots.token, slots.slot, band_rows=2**30, stride=0)


class Dense:
    """Every slab has all the live tokens, in the order of their slots."""

    def __init__(self, heads: list[Head], slots: Slots) -> None:
        self.packed = [pack(head.hidden, slots, may_skip=head.tiles.tma and len(heads) == 1) for head in heads]
        self._placement = Placement([*self.packed], listing_of(slots), slots, slots, slots)

    def enter(self, slab: int) -> Placement:
        return self._placement


def band_plan(weight: Tensor, slots: Slots, grad: LogitGrad, options: Options, width: int) -> BandPlan:
    """For slabs of `width` vocabulary rows."""
    assert grad.band_share is not None
    rule = rule_of(options)
    keep = choose_bands(grad.band_share, grad.pin_ids, grad.live, rule, options.first_id, options.real_rows)
    return plan_bands(keep, slots, weight, rule, width // rule.band_rows)


class Banded:
    """Each band has the tokens that keep it."""

    def __init__(self, heads: list[Head], slots: Slots, grad: LogitGrad, options: Options, width: int) -> None:
        plan = band_plan(heads[0].weight, slots, grad, options, width)
        self._hidden, self._band_rows = [gatherable(head.hidden) for head in heads], rule_of(options).band_rows
        by_slab = {name: x.unbind() for name, x in plan._asdict().items() if name not in ("token", "row")}
        slab_bands = width // self._band_rows
        self._by_slab = BandPlan(token=plan.token.split(slab_bands), row=plan.row.split(slab_bands), **by_slab)

    def enter(self, slab: int) -> Placement:
        plan = BandPlan(*(x[slab] for x in self._by_slab))
        listing = Listing(plan.token, plan.row, self._band_rows, stride=plan.token.shape[1])
        hidden: list[Hidden] = [gathered(x, plan.token) for x in self._hidden]
        return Placement(hidden, listing, plan.logits, plan.hidden_grad, plan.weight_grad)
