"""The one slab of a chunk whose logits the forward pass has kept."""

from typing import Any

from torch import Tensor

from ....kernels.backward.exponentials import factors_of
from ....kernels.backward.kept_slab import close_up, slab_from_exponents
from ....kernels.backward.slab import pin, recompute_slab
from ....kernels.backward.teacher_slab import Formula, StoredLogits, slab_from_logits
from ....kernels.forward.pair_scan import ComparedTiles, KeptGaps
from ....kernels.forward.scan import KeptExponentials
from ....kernels.operands import aligned
from ....kernels.packing import Slots, pack
from ...core.types import Inputs, KeptPair, LogitGrad, Options
from .head import Head, tiles_of
from .layouts import Dense, listing_of
from .logit_grad import coefficients_of, fit_fp16
from .values import StoredValues


def _from_exponentials(
    head: Head, slots: Slots, inputs: Inputs, options: Options, grad: LogitGrad, kept: KeptExponentials
) -> StoredValues:
    dense, slab, (coefficients, _) = Dense([head], slots), kept.exponentials, coefficients_of(grad, inputs, options)
    placement, packed = dense.enter(0), dense.packed[0]
    factors = factors_of(coefficients, aligned(grad.pin_values), aligned(grad.stats.log_probs), slots)
    close_up(slab, kept.slots, slots)
    extent = slots._replace(live_count=factors.recomputed)
    recompute_slab(packed, head.weight, extent, coefficients, placement.listing, head.transform, head.tiles, slab)
    pin(aligned(grad.pin_ids), factors.pin, placement.listing, options.first_id, slab)
    scaled = pack(head.hidden, slots, may_skip=False, buffer=packed.packed, factor=factors.factor)
    return StoredValues(slab, None, placement._replace(hidden=[scaled]), head.weight, head.tiles, factors.factor)


def fill_from_kept(slab: Tensor, slots: Slots, inputs: Inputs, options: Options, grad: LogitGrad, kept: Any) -> None:
    """From fp32 logits or from exponents, which `slab` may lie over."""
    (coefficients, divergence), listing = coefficients_of(grad, inputs, options), listing_of(slots)
    if isinstance(kept, KeptPair):
        assert options.beta is not None
        logits, earlier = kept.student
        close_up(logits, earlier, slots)
        stored = StoredLogits(logits, kept.teacher.logits, teacher_row=earlier.slot)
        slab_from_logits(stored, Formula(coefficients, divergence, listing), options.beta, options.softcap, slab)
    else:
        (student, gaps), tiles = _exponents_and_gaps(kept), tiles_of(slab.device, options)
        slab_from_exponents(student, gaps, slots, coefficients, divergence, options.beta, options.softcap, tiles, slab)
    pin(aligned(grad.pin_ids), aligned(grad.pin_values), listing, options.first_id, slab)


def _exponents_and_gaps(kept: Any) -> tuple[Any, KeptGaps | None]:
    return (kept.exponents, kept.gaps) if isinstance(kept, ComparedTiles) else (kept, None)


def values_from_kept(
    head: Head, slots: Slots, inputs: Inputs, options: Options, grad: LogitGrad, kept: Any
) -> StoredValues:
    """The slab takes the place of what was kept."""
    if isinstance(kept, KeptExponentials):
        return _from_exponentials(head, slots, inputs, options, grad, kept)
    grad, unscale = fit_fp16(grad, options)
    memory = kept.student.logits if isinstance(kept, KeptPair) else _exponents_and_gaps(kept)[0].exponents
    slab = memory.view(options.dtype)[:, : options.real_rows]
    fill_from_kept(slab, slots, inputs, options, grad, kept)
    return StoredValues(slab, unscale, Dense([head], slots).enter(0), head.weight, head.tiles)
