"""The one-pass loss: score a chunk of tokens, get the loss's gradient for it at once, and reuse its logits.

Forward computes the gradients for an upstream gradient of 1, and backward scales them. Unless the weight is frozen, the
last chunk's matmuls wait for backward, where they apply that scale and write the gradients in their final place and
dtype. So a batch of one chunk needs no fp32 dW at all. Nor does one whose chunks are joined into one slab.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.backward.kept_slab import compact_rows
from ...kernels.launcher import Launcher
from ...kernels.operands import aligned, empty_logits, with_aligned_rows
from ...kernels.statistics import TokenStats, Upstream, rows_of
from ..autograd import eager_backward
from ..collectives import gather_hidden, start_reduction
from ..grad_sink import WeightAndGradSink
from ..plan import Plan, only_pins
from ..types import Gradients, Group, Inputs, Outputs, Saved, map_tensors
from . import slabs
from .forward import forward
from .gradients import (
    Destination,
    add_token_grads,
    gradients_of,
    vocab_destinations,
    write_vocab_grads,
    zeroed_token_grads,
)
from .head import head_of, slots_for, with_cast_weights
from .passes import run_pass, variant_of
from .slabs import Kept, PinSlab, Slab

# From a chunk's tokens, inputs and outputs to its loss, and that loss's gradient for each output.
ChunkLoss = Callable[[slice, Inputs, Outputs], tuple[Tensor, Upstream]]


class _Sums(NamedTuple):
    """The fp32 gradients of the chunks that do not wait for backward."""

    of_tokens: tuple[Tensor | None, ...]  # dH and du, for those chunks' tokens
    of_vocabulary: tuple[Tensor | None, ...]  # dW, db and the bias's


class OnePass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        plan: Plan,
        inputs: Inputs,
        group: Group,
        sink: WeightAndGradSink,
        chunk_loss: ChunkLoss,
        *leaves: Tensor,
    ) -> Tensor:
        """`leaves` are the differentiable inputs, which autograd has to see."""
        options, n, like, weight = plan.options, inputs.token_count, inputs.inv_temperature, inputs.weight
        inputs = with_cast_weights(gather_hidden(inputs, options, group), options)
        waiting = plan.chunks if plan.joined else plan.chunks[-1:] if plan.problem.needs.weight else []
        early_tokens = waiting[0].start if waiting else n
        sums = _Sums((None, None), (None, None, None))
        if early_tokens:
            of_vocabulary = [None if x is None else x.out for x in vocab_destinations(plan, like, None, in_fp32=True)]
            sums = _Sums(zeroed_token_grads(plan, like, early_tokens, in_fp32=True), tuple(of_vocabulary))
        joined = empty_logits(like, plan.problem.slots, options.real_rows, options.dtype) if plan.joined else None

        losses, token_rows, slab, ctx.has_gradient = [], [], None, False
        for tokens in plan.chunks:
            slab = kept = None  # frees them before the next chunk's are made
            chunk, size = inputs.chunk(tokens), tokens.stop - tokens.start
            outputs, kept = run_pass(forward, plan, size, chunk, group, True)
            loss, upstream = chunk_loss(tokens, chunk, outputs)
            losses.append(loss)
            ctx.has_gradient |= any(x is not None for x in upstream)
            given, variant = (chunk, outputs.saved(), upstream, kept), (variant_of(upstream), size, tokens.start == 0)
            if joined is not None:
                token_rows.append(run_pass(_fill_joined, plan, variant, *given, joined, tokens))
            elif plan.slabs:
                early = None if tokens.start >= early_tokens else sums
                slab = run_pass(_chunk_slab, plan, (variant, early is None), *given, early, tokens)
            del given
        if joined is not None:
            kept = None
            slab = run_pass(_finish_joined, plan, None, inputs, joined, torch.cat(token_rows))

        ctx.plan, ctx.group, ctx.sink, ctx.sizes = plan, group, sink, (n, early_tokens)
        _save(ctx, (weight, sums, slab if waiting else None, (inputs.labels != options.ignore_index).any()))
        return losses[0] if len(losses) == 1 else torch.stack(losses).sum()

    @staticmethod
    @eager_backward
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.has_gradient:
            raise RuntimeError(
                "the loss that loss_fn returns does not require grad: it uses no differentiable field of its LogProbs. "
                "sum_p_squared, top_log_probs and teacher_log_probs have no gradient; pass top_ids as score_ids for one"
            )
        plan, (weight, sums, slab, any_scored) = ctx.plan, _saved(ctx)
        scale = torch.where(any_scored, scale, 0)  # a mean over no tokens has a scale of inf
        dw_buffer = ctx.sink.buffer_for(weight) if plan.problem.needs.weight else None
        variant = variant_of(Upstream(), dw_buffer), isinstance(slab, PinSlab)
        found = run_pass(_scaled_gradients, plan, variant, ctx.group, ctx.sizes, sums, slab, scale, dw_buffer)
        found = found if dw_buffer is None else found._replace(weight=None)
        grads = Gradients(
            *[None if x is None else x.to(dtype) for x, dtype in zip(found, plan.problem.dtypes, strict=False)]
        )
        return *[None] * 5, *(grads if dw_buffer is None else grads._replace(weight=ctx.sink.placeholder()))


def _save(ctx: Any, tree: tuple) -> None:
    """Saved tensors, unlike attributes of ctx, are freed by backward even if the caller keeps the loss."""
    tensors: list[Tensor] = []
    marker = torch.empty(0, device="cpu")
    ctx.structure = map_tensors(lambda x: tensors.append(x) or marker, tree)  # type: ignore[func-returns-value]
    ctx.save_for_backward(*tensors)


def _saved(ctx: Any) -> tuple:
    """A hook that offloads saved tensors may drop their rows' padding, or their alignment."""
    tensors = iter(ctx.saved_tensors)
    weight, sums, slab, any_scored = map_tensors(lambda _: next(tensors), ctx.structure)
    if isinstance(slab, PinSlab):
        slab = PinSlab(aligned(slab.rows), aligned(slab.values), *map_tensors(_realigned, slab[2:]))
    else:
        slab = map_tensors(_realigned, slab)
    return weight, map_tensors(aligned, sums), slab, any_scored


def _realigned(x: Tensor) -> Tensor:
    return with_aligned_rows(x, x.dtype) if x.dim() == 2 else aligned(x)


def _chunk_slab(
    launch: Launcher,
    plan: Plan,
    chunk: Inputs,
    saved: Saved,
    upstream: Upstream,
    kept: Kept,
    sums: _Sums | None,
    tokens: slice,
) -> Slab | PinSlab:
    """Multiplies the slab out into `sums`, if they are given."""
    head, grad = head_of(plan, chunk, plan.options), slabs.logit_grad(launch, plan, upstream, saved, chunk)
    slab: Slab | PinSlab
    if not only_pins(upstream):
        grad, log_probs = slabs.for_slabs(grad, saved, plan), aligned(saved.stats[rows_of(TokenStats).log_probs])
        slots = slots_for(launch, chunk, plan.options, grad.live)
        slab = slabs.slab_from_kept(launch, plan, head, plan.problem.needs, grad, log_probs, slots, kept)
    else:
        slab = slabs.pin_slab(plan, head, grad)
    if sums is not None:
        add_token_grads(launch, slab, [None if x is None else x[tokens] for x in sums.of_tokens])
        destinations = [None if x is None else Destination(x, add=tokens.start > 0) for x in sums.of_vocabulary]
        write_vocab_grads(launch, slab, destinations, plan.slabs[0])
    return slab


def _fill_joined(
    launch: Launcher,
    plan: Plan,
    chunk: Inputs,
    saved: Saved,
    upstream: Upstream,
    kept: Kept,
    joined: Tensor,
    tokens: slice,
) -> Tensor:
    """Fills the rows from the chunk's first token's on. Returns each token's row, or -1 if it is not live."""
    if only_pins(upstream):  # its pins need rows to lie in
        upstream = upstream._replace(log_probs=torch.zeros_like(chunk.inv_temperature))
    grad = slabs.logit_grad(launch, plan, upstream, saved, chunk)
    slots = slots_for(launch, chunk, plan.options, grad.live)
    slabs.convert(launch, plan, kept, grad, slots, joined[tokens])
    return torch.where(grad.live, slots.slot[: chunk.token_count] + tokens.start, -1)


def _finish_joined(launch: Launcher, plan: Plan, inputs: Inputs, joined: Tensor, row: Tensor) -> Slab:
    """Closes the gaps between the chunks. If every token is live, each is in its slot already, and nothing moves."""
    head, live = head_of(plan, inputs, plan.options), row >= 0
    slots = slots_for(launch, inputs, plan.options, live)
    compact_rows(launch, joined, slots._replace(slot=row, live_count=row.new_full((1,), len(row))), slots)
    hiddens = slabs.weight_grad_factors(launch, head, plan.problem.needs, None, live, slots)
    return slabs.finished_slab(launch, joined, slabs.dense_layout(slots), None, head, hiddens)


def _scaled_gradients(
    launch: Launcher,
    plan: Plan,
    group: Group,
    sizes: tuple[int, int],
    sums: _Sums,
    slab: Slab | PinSlab | None,
    scale: Tensor,
    dw_buffer: Tensor | None,
) -> Gradients:
    """The saved sums stay as they are, so that backward can run again."""
    options, (n, early_tokens) = plan.options, sizes
    # Where dH is not reduced, only the waiting tokens' part is in fp32, and only if its matmul splits K.
    apart = early_tokens > 0 and plan.sums_dh and not options.reduces
    token_grads = zeroed_token_grads(plan, scale, n, options.reduces or (plan.sums_dh and not apart))
    for total, early in zip(token_grads, sums.of_tokens, strict=True):
        if total is not None and early is not None:
            torch.mul(early, scale, out=total[:early_tokens])
    if slab is not None:
        outs = [None if x is None else x[early_tokens:] for x in token_grads]
        parts = zeroed_token_grads(plan, scale, n - early_tokens, in_fp32=True) if apart else outs
        add_token_grads(launch, slab, parts, scale)
        for out, part in zip(outs, parts, strict=True):
            if out is not None and part is not None and apart:
                out.copy_(part)
    wait = start_reduction(token_grads, options, group)

    if not plan.problem.needs.weight and plan.slabs:  # no chunk has waited
        return gradients_of(wait(), [None if x is None else x * scale for x in sums.of_vocabulary])
    destinations = vocab_destinations(plan, scale, dw_buffer)
    if slab is not None:
        with_bases = [
            None if x is None else x._replace(base=base)
            for x, base in zip(destinations, sums.of_vocabulary, strict=True)
        ]
        write_vocab_grads(launch, slab, with_bases, plan.slabs[0], scale, share_sms=options.reduces)
    return gradients_of(wait(), [None if x is None else x.out for x in destinations])
