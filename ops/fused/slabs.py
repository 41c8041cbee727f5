"""The forms in which a block of the logit gradient comes, and how each is made.

A `Slab` is a matrix of the live tokens over a run of vocabulary rows. It is converted from logits that forward kept,
or recomputed. A `PinSlab` is all that there is when only the picked ids have a gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.backward.bands import BandLists, list_bands
from ...kernels.backward.choose_bands import choose_bands
from ...kernels.backward.coefficients import Listing
from ...kernels.backward.exponentials import exponential_factors
from ...kernels.backward.kept_slab import compact_rows, slab_from_exponents
from ...kernels.backward.slab import pin, slab_epilogue
from ...kernels.backward.teacher_slab import Formula, KeptLogits, pair_slab_epilogue, slab_from_logits
from ...kernels.backward.token_terms import token_terms
from ...kernels.divergence import mixture_of
from ...kernels.forward.pair import ComparedTiles
from ...kernels.forward.reduction import KeptExponentials, KeptExponents
from ...kernels.launcher import Launcher
from ...kernels.matmul.launch import matmul
from ...kernels.matmul.tiling import LOGITS
from ...kernels.operands import Operand
from ...kernels.packing import Slots
from ...kernels.screen.quantize import mean_row, quantize
from ...kernels.statistics import LogitGrad, Upstream
from .. import logit_grad as in_pytorch
from ..plan import Plan, only_pins
from ..types import Inputs, Needs, Saved
from .head import Head, hidden_operands, listing_of, redo_exactly, segments, split, token_rows, weight_operands

Kept = KeptExponents | KeptExponentials | ComparedTiles | KeptLogits
BIAS_COLUMNS = 16  # the bias is a weight whose input is 1, and this is the narrowest matrix that a matmul takes


class Layout(NamedTuple):
    """Where a slab's tokens lie, and the extents of its three kinds of matmul."""

    listing: Listing
    logits: Tensor
    hidden_grad: Tensor
    weight_grad: Tensor
    gather_by: Tensor | None  # the lists of the sparse backward; None if the hidden states are packed


class Factor(NamedTuple):
    """What a slab is multiplied with, for one gradient."""

    operand: Operand
    scale: Tensor | None = None  # one element, which multiplies the product


class Slab(NamedTuple):
    values: Operand  # [slots, vocabulary rows]
    layout: Layout
    row_factor: Tensor | None  # by token, if `values` lacks one. `hiddens` have it already.
    weights: tuple[Operand, ...]  # W and b, for dH and du
    hiddens: tuple[Factor | None, ...]  # hidden, u and ones, for dW, db and the bias's gradient; None if not needed
    precision: int


class PinSlab(NamedTuple):
    rows: Tensor  # [N, 1 + P], counted from this rank's first vocabulary row; -1 for none
    values: Tensor  # [N, 1 + P] fp32
    weights: tuple[Tensor, ...]
    hiddens: tuple[Tensor | None, ...]


def logit_grad(launch: Launcher, plan: Plan, upstream: Upstream, saved: Saved, inputs: Inputs) -> LogitGrad:
    """One kernel in place of dozens of PyTorch's, unless picked ids have a gradient and their pins need sorting."""
    options = plan.options
    if upstream.picked is not None or only_pins(upstream):
        return in_pytorch.logit_grad(upstream, saved, inputs, options)
    return token_terms(
        launch,
        upstream,
        (saved.stats, saved.teacher_stats, saved.kls),
        inputs.labels,
        inputs.inv_temperature,
        ignore_index=options.ignore_index,
        vocab_size=options.vocab_size,
        scale=options.logit_scale,
        softcap=options.softcap,
        beta=options.beta or 0.0,
    )


def for_slabs(grad: LogitGrad, saved: Saved, plan: Plan) -> LogitGrad:
    return in_pytorch.fit_fp16(grad, saved) if plan.options.dtype == torch.float16 else grad


def _per_token_factors(head: Head, needs: Needs, dtype: torch.dtype) -> list[Tensor | None]:
    hidden = head.hiddens[0]
    ones = hidden.new_ones((hidden.shape[0], BIAS_COLUMNS), dtype=dtype) if needs.bias else None
    return [hidden if needs.weight else None, head.hiddens[1] if needs.b else None, ones]


def pin_slab(plan: Plan, head: Head, grad: LogitGrad) -> PinSlab:
    rows = grad.pin_ids - plan.options.first_id
    inside = grad.live[:, None] & (rows >= 0) & (rows < plan.options.real_rows)
    hiddens = _per_token_factors(head, plan.problem.needs, torch.float32)
    return PinSlab(torch.where(inside, rows, -1), grad.pin_values, head.weights, tuple(hiddens))


def dense_layout(slots: Slots) -> Layout:
    """All the live tokens, in the order of their slots."""
    return Layout(listing_of(slots), slots.live_count, slots.live_count, slots.live_count, None)


def band_lists(launch: Launcher, plan: Plan, share: Tensor, grad: LogitGrad, slots: Slots) -> BandLists:
    rule, options = plan.bands, plan.options
    assert rule is not None
    keep = choose_bands(launch, share, grad.pin_ids, grad.live, rule, options.first_id, options.real_rows)
    return list_bands(launch, keep, slots, rule, _bands_per_slab(plan), options.real_rows, plan.problem.h)


def _bands_per_slab(plan: Plan) -> int:
    assert plan.bands is not None
    return -(-plan.slabs[-1].stop // plan.bands.band_rows)


def banded_layout(plan: Plan, lists: BandLists, rows: slice) -> Layout:
    """Each band has the tokens that keep it."""
    assert plan.bands is not None
    count, first = _bands_per_slab(plan), rows.start // plan.bands.band_rows
    token, row, slab = lists.token[first : first + count], lists.row[first : first + count], first // count
    listing = Listing(token, row, plan.bands.band_rows, stride=token.shape[1])
    return Layout(listing, lists.logits[slab], lists.hidden_grad[slab], lists.weight_grad[slab], token)


def weight_grad_factors(
    launch: Launcher,
    head: Head,
    needs: Needs,
    factor: Tensor | None,
    live: Tensor,
    slots: Slots | None,
    made: Sequence[Operand] = (),
) -> tuple[Factor | None, ...]:
    """The `hiddens` of a slab, packed into `slots` or ready to be gathered. Those `made` for the logits serve too."""
    dtype = head.hiddens[0].dtype if head.precision == 1 else torch.bfloat16
    factors: list[Factor | None] = []
    for i, x in enumerate(_per_token_factors(head, needs, dtype)):
        row_factor, scale = factor, None
        if x is None:
            factors.append(None)
        elif row_factor is None and i < len(made):
            factors.append(Factor(made[i]))
        else:
            if row_factor is not None and dtype == torch.float16:
                row_factor, scale = in_pytorch.fit_fp16_rows(x, row_factor, live)
            operand = token_rows(launch, x, min(2, head.precision), slots, factor=row_factor, may_skip=True)
            factors.append(Factor(operand, scale))
    return tuple(factors)


def finished_slab(
    launch: Launcher,
    values: Tensor,
    layout: Layout,
    row_factor: Tensor | None,
    part: Head,
    hiddens: tuple[Factor | None, ...],
    weights: Sequence[Operand] | None = None,
) -> Slab:
    """`part` has the slab's vocabulary rows, and `weights` are its operands if they have been made."""
    precision = min(2, part.precision)
    weights = weights or [split(launch, x, precision) for x in part.weights]
    return Slab(split(launch, values, precision), layout, row_factor, tuple(weights), hiddens, precision)


def memory_of(kept: Kept, plan: Plan) -> Tensor:
    """The slab takes the place of what was kept."""
    matrix = kept.exponents[0] if isinstance(kept, ComparedTiles) else kept[0]  # type: ignore[index]
    assert isinstance(matrix, Tensor)
    slab = matrix.view(plan.options.dtype)
    return slab if slab.shape[1] == plan.kept_rows else slab[:, : plan.kept_rows]


def convert(launch: Launcher, plan: Plan, kept: Kept, grad: LogitGrad, slots: Slots, values: Tensor) -> None:
    """Fills `values`, which may lie over the kept exponents or logits."""
    options = plan.options
    formula = Formula(grad.coefficients, grad.divergence, mixture_of(options.beta or 0.0))
    if isinstance(kept, KeptLogits):
        compact_rows(launch, kept.student, kept.slots, slots)
        slab_from_logits(launch, kept, slots, formula, options.softcap, values)
    else:
        exponents, gaps = (kept.exponents, kept.gaps) if isinstance(kept, ComparedTiles) else (kept, None)
        assert isinstance(exponents, KeptExponents)
        slab_from_exponents(launch, exponents, gaps, slots, formula, options.softcap, values)
    pin(launch, grad.pin_ids, grad.pin_values, listing_of(slots), options.first_id, values)


def slab_from_kept(
    launch: Launcher, plan: Plan, head: Head, needs: Needs, grad: LogitGrad, log_probs: Tensor, slots: Slots, kept: Kept
) -> Slab:
    """For logits that were kept over all of the head's rows."""
    values, layout = memory_of(kept, plan), dense_layout(slots)
    if isinstance(kept, KeptExponentials):
        factors = exponential_factors(launch, grad.coefficients, grad.pin_values, log_probs, slots)
        compact_rows(launch, values, kept.slots, slots)
        exact = segments(hidden_operands(launch, head, slots), weight_operands(launch, head), head.precision)
        epilogue = slab_epilogue(grad.coefficients, head.transform, layout.listing, None)
        matmul(launch, LOGITS, exact, factors.recomputed, epilogue, values)
        del exact  # before the scaled hidden states are made
        pin(launch, grad.pin_ids, factors.pin, layout.listing, plan.options.first_id, values)
        grad = grad._replace(factor=factors.factor)
    else:
        convert(launch, plan, kept, grad, slots, values)
    return finished_slab(
        launch,
        values,
        layout,
        grad.factor,
        head,
        weight_grad_factors(launch, head, needs, grad.factor, grad.live, slots),
    )


class Recomputation:
    """Fills slabs by the forward pass's matmul again, so that every logit has the bits that it had there."""

    def __init__(
        self, launch: Launcher, plan: Plan, head: Head, teacher: Head | None, slots: Slots | None, redone: Tensor | None
    ) -> None:
        """`teacher` is None unless the divergence has a gradient. Without `slots` the hidden states are gathered."""
        self.launch, self.plan, self.teacher, self.redone = launch, plan, teacher, redone
        self.exact = hidden_operands(launch, head, slots if redone is None else None, may_skip=teacher is None)
        self.hiddens = self.exact
        if teacher is not None:
            self.teacher_hiddens = hidden_operands(launch, teacher, slots, may_skip=False)
        if redone is not None:
            self.mean, chunk = mean_row(head.weights[0]), None if slots is None else slice(0, slots.token.shape[0])
            rounded = quantize(launch, head.hiddens[0], self.mean, False, slots, chunk).operand
            self.hiddens = [rounded, *[token_rows(launch, u, 1, slots) for u in head.hiddens[1:]]]

    def fill(self, values: Tensor, part: Head, rows: slice, layout: Layout, grad: LogitGrad) -> list[Operand]:
        """`part` has these vocabulary `rows`. Returns its weights' operands."""
        launch, listing, options = self.launch, layout.listing, self.plan.options
        weights = screened = weight_operands(launch, part)
        direct, out = (values, None) if values.itemsize > 2 else (None, values)  # the matmul stores only 16 bits
        transform, teacher = part.transform, None
        if self.redone is not None:
            screened = [quantize(launch, part.weights[0], self.mean, True).operand, *weights[1:]]
            transform = transform._replace(compensation=None)
        if self.teacher is None:
            epilogue = slab_epilogue(grad.coefficients, transform, listing, direct)
        else:
            other, formula = (
                self.teacher.rows(rows),
                Formula(grad.coefficients, grad.divergence, mixture_of(options.beta or 0.0)),
            )
            (teacher,) = segments(
                self.teacher_hiddens, weight_operands(launch, other), other.precision, layout.gather_by
            )
            epilogue = pair_slab_epilogue(transform, other.transform, formula, listing, direct)
        product = segments(self.hiddens, screened, part.precision, layout.gather_by)
        matmul(launch, LOGITS, product, layout.logits, epilogue, out, teacher)
        if self.redone is not None:
            epilogue = slab_epilogue(grad.coefficients, part.transform, listing, values)
            redo_exactly(launch, self.exact, part, rows, self.redone, listing, values.shape[0], epilogue)
        pin(launch, grad.pin_ids, grad.pin_values, listing, options.first_id + rows.start, values)
        return weights
