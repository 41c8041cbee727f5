"""The one-pass loss: score a chunk of tokens, call the user's loss on it, and take its gradient at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..kernels.constants import ROW_MULTIPLE, ceil_div, round_up
from .arguments import Call, parse, unwired
from .checks import check_tensor
from .core.autograd import eager_backward, needs_grad, outputs_of
from .core.backward import slabs, weight_result, weight_sink
from .core.collectives import gather_hidden, reduces_hidden_grad, start_hidden_reduction
from .core.forward import forward
from .core.types import Differentiable, Inputs, Scores, Sink, Slab
from .core.wiring import WiredWeight
from .logprobs import flat_logprobs, with_defaults
from .result import LogProbs, assemble, map_fields, unflatten

LossFunction = Callable[..., Tensor]

KEPT_BYTES = 1200 * 2**20  # of a chunk's logits


def linear_token_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    loss_fn: LossFunction,
    *per_token: Tensor,
    **options: Any,
) -> tuple[Tensor, LogProbs]:
    """A loss that is a sum over tokens, in three matmuls instead of the four of `linear_logprobs`.

    Args:
        hidden, weight, labels, **options: As in `linear_logprobs`.
        loss_fn: Called as `loss_fn(chunk, *per_token_chunks)` on flat chunks of n tokens, where `chunk` is a
            `LogProbs`. Returns n losses, each of which depends on its own token alone. Those of unscored
            tokens are dropped.
        *per_token: Tensors whose leading dimensions are labels', such as advantages. They get no gradient.

    Returns:
        The sum of the scored tokens' losses, differentiable in hidden, weight and bias; and the tokens'
        `LogProbs`, detached.
    """
    return wired_token_loss(hidden, unwired(weight), labels, loss_fn, *per_token, **options)


def wired_token_loss(
    hidden: Tensor, weight: WiredWeight, labels: Tensor, loss_fn: LossFunction, *per_token: Tensor, **options: Any
) -> tuple[Tensor, LogProbs]:
    """`linear_token_loss` for the Megatron patch and the adapters. See `wired_logprobs`."""
    if torch.compiler.is_dynamo_compiling():  # the chunk loop calls autograd, which a graph cannot hold
        return torch.compiler.disable(wired_token_loss)(hidden, weight, labels, loss_fn, *per_token, **options)
    if torch.compiler.is_exporting():
        raise RuntimeError("linear_token_loss calls autograd, which torch.export cannot record. Use linear_logprobs")
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (LogProbs, *per_token), got {type(loss_fn).__name__}")
    call = parse(hidden, weight, labels, **with_defaults(options))
    columns = [_flatten(f"per_token[{i}]", x, labels) for i, x in enumerate(per_token)]

    inputs = call.inputs
    if needs_grad(inputs) and call.options.dense and inputs.weight is not None and labels.numel():
        results: list[LogProbs] = []
        loss = _OnePass.apply(*inputs[:3], call, loss_fn, columns, results)
        result = map_fields(lambda *chunks: torch.cat(chunks), *results)
    else:  # there is no vocabulary matmul to save
        result = flat_logprobs(call)
        loss = _total_loss(loss_fn, result, columns, inputs.labels != call.options.ignore_index)
    return loss, unflatten(map_fields(Tensor.detach, result), labels.shape)


def _flatten(name: str, x: Tensor, labels: Tensor) -> Tensor:
    check_tensor(name, x, None, labels)
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad but would get none. Detach it, or use linear_logprobs")
    leading = x.shape[: labels.dim()]
    if len(leading) != labels.dim() or any(a not in (1, b) for a, b in zip(leading, labels.shape, strict=True)):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but its leading dimensions must be labels' "
            f"{tuple(labels.shape)}, or 1 where it broadcasts"
        )
    rest = x.shape[labels.dim() :]
    return x.expand(labels.shape + rest).reshape(labels.numel(), *rest)


def _total_loss(loss_fn: LossFunction, chunk: LogProbs, columns: Sequence[Tensor], scored: Tensor) -> Tensor:
    losses = loss_fn(map_fields(Tensor.clone, chunk), *columns)  # which may change its copy
    if not isinstance(losses, Tensor) or losses.shape != scored.shape:
        got = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise ValueError(f"loss_fn must return one loss per token, shape {tuple(scored.shape)}, but gave {got}")
    return torch.where(scored, losses.float(), 0).sum()


def _refuse_other_parameters(loss: Tensor, leaves: Sequence[Tensor]) -> None:
    """A tensor that loss_fn reaches through its closure would silently get no gradient."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and not any(node.variable is leaf for leaf in leaves):
            raise ValueError(
                f"loss_fn depends on another tensor that requires grad, of shape {tuple(node.variable.shape)}, "
                "which would get none. Detach it, or use linear_logprobs"
            )
        pending.extend(child for child, _ in node.next_functions)


def _with_version(x: Tensor) -> tuple[Tensor, int]:
    return x.detach(), x._version


@torch._disable_dynamo  # compiled autograd would trace the check away
def _if_unchanged(saved: tuple[Tensor, int]) -> Tensor:
    """Autograd's own check, which any saved-tensor hook turns off."""
    x, version = saved
    if x._version != version:
        raise RuntimeError(
            f"loss_fn changed a tensor in place, of shape {tuple(x.shape)}, that its gradient needs. "
            "Write `x = x * y` for `x *= y`"
        )
    return x


def _differentiate(
    loss_fn: LossFunction, scores: Scores, columns: Sequence[Tensor], chunk: Inputs, call: Call
) -> tuple[Tensor, LogProbs, Differentiable]:
    """A chunk's loss, its result, and the gradient of the one with respect to the other."""
    values = Differentiable(*outputs_of(scores)[:4])
    values = Differentiable(*(None if x is None else x.detach().requires_grad_() for x in values))
    leaves = [x for x in values if x is not None]
    # This small graph is used up here. The hooks hide it from those of activation checkpointing.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_with_version, _if_unchanged):
        result = assemble(values, scores, chunk, call.options, call.support_width)
        scored = chunk.labels != call.options.ignore_index
        loss = _total_loss(loss_fn, result, columns, scored)
    if not loss.requires_grad:
        return loss, result, Differentiable(None, None, None, None)
    _refuse_other_parameters(loss, leaves)
    grads = iter(torch.autograd.grad(loss, leaves, allow_unused=True))
    return loss.detach(), result, Differentiable(*(None if x is None else next(grads) for x in values))


def _chunks(call: Call) -> list[slice]:
    """Equal chunks whose logits fit KEPT_BYTES; the same on every rank."""
    n, itemsize = call.inputs.labels.shape[0], call.options.dtype.itemsize if call.options.fused else 4
    most = max(1, KEPT_BYTES // (call.inputs.shard_rows * itemsize * ROW_MULTIPLE)) * ROW_MULTIPLE
    size = round_up(ceil_div(n, ceil_div(n, most)), ROW_MULTIPLE)
    return [slice(start, start + size) for start in range(0, n, size)]


class _OnePass(torch.autograd.Function):
    """Forward computes the gradients for an upstream gradient of 1, and backward scales them.

    Unless the weight is frozen, the last chunk's two matmuls wait for backward, where they apply that scale and write
    the gradients in their final place and dtype. So a batch of one chunk needs no fp32 dH or dW at all.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        call: Call,
        loss_fn: LossFunction,
        columns: list[Tensor],
        results: list[LogProbs],
    ) -> Tensor:
        options, inputs = call.options, gather_hidden(call.inputs, call.options)
        if options.fused:  # under autocast, once and not for every chunk
            inputs = inputs._replace(weight=weight.to(options.dtype))
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        new = inputs.inv_temperature.new_zeros
        chunks = _chunks(call)
        deferred = chunks[-1] if needs_weight else slice(None)
        d_hidden = new(inputs.hidden[: deferred.start].shape) if needs_hidden else None
        d_bias = new(weight.shape[0]) if needs_bias else None
        d_weight = slab = None
        loss = new(())
        for rows in chunks:
            slab = kept = None  # frees them before the next chunk's are made
            chunk = inputs.chunk(rows)
            scores, kept = forward(chunk, options, keep=True)
            chunk_loss, result, upstream = _differentiate(loss_fn, scores, [x[rows] for x in columns], chunk, call)
            loss += chunk_loss
            results.append(map_fields(Tensor.detach, result))
            slab = next(slabs(upstream, scores.statistics, scores.picked, chunk, options, kept), None)
            if slab is not None and d_bias is not None:
                d_bias[: options.real_rows] += slab.bias_grad()
            if slab is None or rows is deferred:
                continue
            if d_hidden is not None:
                slab.hidden_grad(Sink(d_hidden[rows]))
            if needs_weight:
                add = d_weight is not None
                d_weight = loss.new_empty(options.real_rows, weight.shape[1]) if d_weight is None else d_weight
                slab.weight_grad(Sink(d_weight, add))

        # Saved rather than set on ctx, so that backward frees them even if the caller keeps the loss.
        leaves, ctx.slab_structure = tree_flatten(slab if needs_weight else None)
        ctx.slab_constants = [None if isinstance(x, Tensor) else x for x in leaves]
        slab_tensors = [x if isinstance(x, Tensor) else None for x in leaves]
        any_scored = (inputs.labels != options.ignore_index).any()
        ctx.save_for_backward(weight, d_hidden, d_weight, d_bias, any_scored, *slab_tensors)
        ctx.options, ctx.wiring, ctx.tokens = options, call.wiring, inputs.hidden.shape[0]
        ctx.dtypes = hidden.dtype, None if bias is None else bias.dtype
        return loss

    @staticmethod
    @eager_backward
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        weight, d_hidden, d_weight, d_bias, any_scored, *slab_tensors = ctx.saved_tensors
        scale = torch.where(any_scored, scale, 0)  # a mean over no tokens has a scale of inf
        leaves = [c if x is None else x for x, c in zip(slab_tensors, ctx.slab_constants, strict=True)]
        slab: Slab | None = tree_unflatten(leaves, ctx.slab_structure)
        options, (hidden_dtype, bias_dtype) = ctx.options, ctx.dtypes

        # Nothing saved is changed in place, so that backward may run again.
        wait = sink = None
        reduces = d_hidden is not None and reduces_hidden_grad(options)
        if d_hidden is not None:
            scaled = d_hidden.new_empty(ctx.tokens, weight.shape[1], dtype=torch.float32 if reduces else hidden_dtype)
            torch.mul(d_hidden, scale, out=scaled[: len(d_hidden)])
            last = scaled[len(d_hidden) :].zero_()
            if slab is not None:
                slab.hidden_grad(Sink(last, scale=scale))
            wait = start_hidden_reduction(scaled, options)
        if ctx.needs_input_grad[1]:
            sink = weight_sink(weight, ctx.wiring, options.real_rows)
            if slab is not None:
                slab.weight_grad(Sink(sink.out[: options.real_rows], sink.add, d_weight, scale, share_device=reduces))
        return (
            None if wait is None else wait().to(hidden_dtype),
            weight_result(sink, ctx.wiring),
            None if d_bias is None else (d_bias * scale).to(bias_dtype),
            *[None] * 4,
        )
