"""The one-pass loss: score a chunk of tokens, get the loss's gradient for it at once, and reuse its logits."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...kernels.backlog import compiling_together
from ..backends.choice import get_backend
from ..grad_sink import WeightAndGradSink
from .autograd import eager_backward, needs_of
from .backward import slabs
from .chunks import cast_weights, one_pass_chunks
from .collectives import gather_hidden
from .driver import Driver, wanted_of
from .forward import forward
from .types import Inputs, Needs, Options, Outputs

# From a chunk's tokens, inputs and outputs to its loss, and that loss's gradient for each output.
ChunkLoss = Callable[[slice, Inputs, Outputs], tuple[Tensor, Outputs]]


def saves_a_matmul(inputs: Inputs, options: Options) -> bool:
    """Whether the call has a backward matmul to save, and the kept logits are precise enough to replace it."""
    # The kept exponents lose the logits far below the maximum, where the mean logit still needs the softcap's slope.
    if options.fused and options.mean_logit and options.softcap is not None and options.beta is None:
        return False
    if options.skip_mass:  # on a trained model's tokens, a sparse backward costs less than two dense matmuls
        return False
    return any(needs_of(inputs)) and options.dense and inputs.weight is not None and inputs.token_count > 0


def one_pass_loss(inputs: Inputs, options: Options, wiring: WeightAndGradSink, chunk_loss: ChunkLoss) -> Tensor:
    """The sum of the chunks' losses."""
    return _OnePass.apply(
        inputs.hidden, inputs.weight, inputs.bias, needs_of(inputs), inputs, options, wiring, chunk_loss
    )


def _save_tree(ctx: Any, tree: Any) -> None:
    """Saved tensors, unlike attributes of ctx, are freed by backward even if the caller keeps the loss."""
    leaves, ctx.structure = tree_flatten(tree)
    ctx.constants = [None if isinstance(x, Tensor) else x for x in leaves]
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in leaves))


def _saved_tree(ctx: Any) -> Any:
    leaves = [constant if x is None else x for x, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)]
    return tree_unflatten(leaves, ctx.structure)


class _OnePass(torch.autograd.Function):
    """Forward computes the gradients for an upstream gradient of 1, and backward scales them.

    Unless the weight is frozen, the last chunk's two matmuls wait for backward, where they apply that scale and write
    the gradients in their final place and dtype. So a batch of one chunk needs no fp32 dH or dW at all. Nor does
    one whose chunks the backend joins into one slab.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        needs: Needs,
        inputs: Inputs,
        options: Options,
        wiring: WeightAndGradSink,
        chunk_loss: ChunkLoss,
    ) -> Tensor:
        ctx.wanted, ctx.options, ctx.wiring = wanted_of(inputs, needs), options, wiring
        inputs = cast_weights(gather_hidden(inputs, options), options)
        chunks = one_pass_chunks(inputs, options)
        joined = get_backend(options).joined_slab(inputs, options) if needs.weight and len(chunks) > 1 else None
        deferred = chunks[-1] if needs.weight else None
        early_tokens = inputs.token_count if deferred is None else deferred.start
        driver = Driver(ctx.wanted._replace(hidden_shape=(early_tokens, hidden.shape[1])), options, wiring)

        loss, slab = inputs.inv_temperature.new_zeros(()), None
        ctx.has_gradient = False
        for tokens in chunks:
            slab = kept = None  # frees them before the next chunk's are made
            chunk = inputs.chunk(tokens)
            outputs, kept = forward(chunk, options, keep=True)
            value, upstream = chunk_loss(tokens, chunk, outputs)
            loss += value
            ctx.has_gradient |= any(x is not None for x in upstream)
            with compiling_together():
                if joined is not None:
                    joined.add(tokens, upstream, outputs, kept)
                elif slab := next(slabs(upstream, outputs, chunk, options, kept), None):
                    slab = slab._replace(tokens=tokens, closes_rows=tokens is deferred, is_last=tokens is deferred)
                    if tokens is not deferred:
                        driver.add(slab)
        if joined is not None:
            kept = None  # frees it before the weight may be copied
            slab = joined.finish()

        any_scored = (inputs.labels != options.ignore_index).any()
        _save_tree(ctx, (weight, driver.sums, None if deferred is None else slab, any_scored))
        return loss

    @staticmethod
    @eager_backward
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.has_gradient:
            raise RuntimeError(
                "the loss that loss_fn returns does not require grad: it uses no differentiable field of its LogProbs. "
                "sum_p_squared, top_log_probs and teacher_log_probs have no gradient; pass top_ids as score_ids for one"
            )
        weight, sums, slab, any_scored = _saved_tree(ctx)
        scale = torch.where(any_scored, scale, 0)  # a mean over no tokens has a scale of inf
        driver = Driver(ctx.wanted, ctx.options, dataclasses.replace(ctx.wiring, weight=weight), sums, scale)
        if slab is not None:
            with compiling_together():
                driver.add(slab)
        gradients = driver.result()
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))
