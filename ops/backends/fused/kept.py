"""The one slab of a chunk whose logits the forward pass has kept."""

from typing import Any

from ....kernels.backward.exponentials import factors_of
from ....kernels.backward.kept_slab import close_up, slab_from_exponents
from ....kernels.backward.slab import pin, recompute_slab
from ....kernels.backward.teacher_slab import Formula, StoredLogits, slab_from_logits
from ....kernels.forward.pair_scan import ComparedTiles
from ....kernels.forward.scan import KeptExponentials
from ....kernels.operands import aligned
from ....kernels.packing import Slots, pack
from ...core.types import Inputs, KeptPair, LogitGrad, Options
from .head import Head
from .layouts import Dense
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


def values_from_kept(
    head: Head, slots: Slots, inputs: Inputs, options: Options, grad: LogitGrad, kept: Any
) -> StoredValues:
    """The slab takes the place of what was kept."""
    if isinstance(kept, KeptExponentials):
        return _from_exponentials(head, slots, inputs, options, grad, kept)
    grad, unscale = fit_fp16(grad, options)
    coefficients, divergence = coefficients_of(grad, inputs, options)
    placement = Dense([head], slots).enter(0)
    if isinstance(kept, KeptPair):
        logits, earlier = kept.student
        slab = logits.view(options.dtype)[:, : options.real_rows]
        close_up(logits, earlier, slots)
        stored = StoredLogits(logits, kept.teacher.logits, teacher_row=earlier.slot)
        slab_from_logits(stored, Formula(coefficients, divergence, placement.listing), options.softcap, slab)
    else:
        student, gaps = (kept.exponents, kept.gaps) if isinstance(kept, ComparedTiles) else (kept, None)
        assert student is not None
        slab = student.exponents.view(options.dtype)
        slab_from_exponents(
            student, gaps, slots, coefficients, divergence, options.beta, options.softcap, head.tiles, slab
        )
    pin(aligned(grad.pin_ids), aligned(grad.pin_values), placement.listing, options.first_id, slab)
    return StoredValues(slab, unscale, placement, head.weight, head.tiles)
