"""The backward pass: make the logit gradient a slab at a time, and multiply each out."""

import torch
from torch import Tensor

from ...kernels.backward.early_dh import EarlyDH, finish_dh
from ...kernels.launcher import Launcher
from ...kernels.operands import aligned, empty_logits
from ...kernels.statistics import Upstream
from ..collectives import Reduction, start_reduction
from ..logit_grad import skippable_share
from ..plan import Plan
from ..types import Gradients, Group, Inputs, Saved, teacher_call
from . import slabs
from .forward import scan_shard
from .gradients import add_token_grads, gradients_of, vocab_destinations, write_vocab_grads, zeroed_token_grads
from .head import head_of, slots_for


def backward(
    launch: Launcher,
    plan: Plan,
    inputs: Inputs,
    group: Group,
    saved: Saved,
    upstream: Upstream,
    kept: slabs.Kept | EarlyDH | None,
    dw_buffer: Tensor | None,
) -> Gradients:
    """dH and du may still be in fp32. Their reduction over the ranks starts before the last dW, which then hides it."""
    options, n, like = plan.options, inputs.token_count, saved.stats
    head, source = head_of(plan, inputs, options), plan.gradient_source(upstream)
    if kept is None and plan.keep is not None and source == plan.kept_for:
        _, kept = scan_shard(launch, plan, head.rows(slice(0, plan.kept_rows)), inputs._replace(ids=None), keep=True)
    grad = slabs.logit_grad(launch, plan, upstream, saved, inputs)
    if isinstance(kept, EarlyDH):
        dtype = torch.float32 if options.reduces else plan.problem.dtype_of("hidden")
        dh = like.new_empty((n, plan.problem.h), dtype=dtype)
        finish_dh(launch, kept, grad, head.weights[0], options.first_id, dh)
        return Gradients(*start_reduction([dh], options, group)())

    token_grads = zeroed_token_grads(plan, like, n, plan.sums_dh)
    destinations = vocab_destinations(plan, like, dw_buffer)

    def multiply_out(slab: slabs.Slab | slabs.PinSlab, rows: slice, is_last: bool) -> Reduction | None:
        add_token_grads(launch, slab, token_grads)
        wait = start_reduction(token_grads, options, group) if is_last else None
        write_vocab_grads(launch, slab, destinations, rows, share_sms=is_last and options.reduces)
        return wait

    wait = None
    if plan.slabs and source == "pins":
        wait = multiply_out(slabs.pin_slab(plan, head, grad), slice(0, options.real_rows), is_last=True)
    elif plan.slabs:
        grad = slabs.for_slabs(grad, saved, plan)
        slots = slots_for(launch, inputs, options, grad.live)
        layout, lists, packed = slabs.dense_layout(slots), None, None if plan.bands else slots
        if plan.bands:
            lists = slabs.band_lists(launch, plan, skippable_share(upstream, saved), grad, slots)
        recomputation = None
        if kept is None or len(plan.slabs) > 1:
            teacher = None if grad.divergence is None else head_of(plan, *teacher_call(inputs, options))
            redone = None if saved.redone is None else aligned(saved.redone)
            recomputation = slabs.Recomputation(launch, plan, head, teacher, packed, redone)
        made = recomputation.exact if recomputation and (recomputation.redone is None or plan.bands) else ()
        hiddens = slabs.weight_grad_factors(launch, head, plan.problem.needs, grad.factor, grad.live, packed, made)

        width = max([rows.stop - rows.start for rows in plan.slabs])
        buffer = (
            empty_logits(like, plan.problem.slots, width, options.dtype)
            if kept is None
            else slabs.memory_of(kept, plan)
        )
        for rows in plan.slabs:
            part, weights = head.rows(rows), None
            values = buffer if rows.stop - rows.start == width else buffer[:, : rows.stop - rows.start]
            layout = layout if lists is None else slabs.banded_layout(plan, lists, rows)
            if kept is not None and rows.start == 0:
                slabs.convert(launch, plan, kept, grad, slots, values)
            elif recomputation is not None:
                weights = recomputation.fill(values, part, rows, layout, grad)
            slab = slabs.finished_slab(launch, values, layout, grad.factor, part, hiddens, weights)
            wait = multiply_out(slab, rows, is_last=rows is plan.slabs[-1])
            del slab, weights  # before the next slab's operands are split
    wait = wait or start_reduction(token_grads, options, group)  # a rank without rows still takes part
    return gradients_of(wait(), [None if x is None else x.out for x in destinations])


def kept_bands(launch: Launcher, plan: Plan, inputs: Inputs, saved: Saved, upstream: Upstream) -> Tensor:
    """[bands, N] bool: the tokens for which the sparse backward computes each band."""
    grad = slabs.logit_grad(launch, plan, upstream, saved, inputs)
    slots = slots_for(launch, inputs, plan.options, grad.live)
    return (
        slabs.band_lists(launch, plan, skippable_share(upstream, saved), grad, slots).row[:, : inputs.token_count] >= 0
    )
