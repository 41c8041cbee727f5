"""The backward pass: rebuild the logit gradient a slab at a time, and multiply each out."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.choice import get_backend
from .collectives import gather_hidden, reduces_hidden_grad, start_hidden_reduction
from .logit_grad import logit_grad
from .types import Differentiable, Inputs, Options, Sink, Slab
from .wiring import WiredWeight

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of hidden, weight and bias


def slabs(
    upstream: Differentiable,
    statistics: Tensor,
    picked: Tensor | None,
    inputs: Inputs,
    options: Options,
    kept: Any = None,
) -> Iterator[Slab]:
    if inputs.labels.shape[0] and options.real_rows:
        grad = logit_grad(upstream, statistics, picked, inputs, options)
        yield from get_backend(options).slabs(inputs, options, grad, kept)


def weight_sink(weight: Tensor, wiring: WiredWeight | None, written_rows: int) -> Sink:
    """Where dW goes: the trainer's buffer, or a new tensor that is zero past the rows that will be written."""
    if wiring is None or wiring.grad_buffer is None:
        out = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
        out[written_rows:].zero_()
        return Sink(out)
    buffer = wiring.grad_buffer()
    if buffer.dtype != torch.float32 or buffer.shape != weight.shape or not buffer.is_contiguous():
        raise ValueError(
            f"the weight's gradient buffer is {buffer.dtype} {tuple(buffer.shape)}, "
            f"but must be contiguous torch.float32 {tuple(weight.shape)}"
        )
    return Sink(buffer, add=True)


def weight_result(sink: Sink | None, wiring: WiredWeight | None) -> Tensor | None:
    """What autograd gets for the weight, once `sink` is filled."""
    if sink is None:
        return None
    return wiring.placeholder() if sink.add and wiring else sink.out


def backward(
    upstream: Differentiable,
    statistics: Tensor,
    picked: Tensor | None,
    inputs: Inputs,
    options: Options,
    needs: Sequence[bool],
    wiring: WiredWeight | None = None,
) -> Gradients:
    hidden, weight, bias = inputs[:3]
    inputs = gather_hidden(inputs, options)
    written_rows = options.real_rows if inputs.labels.shape[0] else 0
    d_weight = weight_sink(weight, wiring, written_rows) if weight is not None and needs[1] else None
    d_bias = bias.new_zeros(bias.shape) if bias is not None and needs[2] else None

    new_d_hidden = functools.partial(hidden.new_zeros, inputs.hidden.shape) if needs[0] else None
    wait = _multiply_out(slabs(upstream, statistics, picked, inputs, options), new_d_hidden, d_weight, d_bias, options)
    # The slab's memory is free again by now, so this cast does not raise the peak.
    return None if wait is None else wait().to(hidden.dtype), weight_result(d_weight, wiring), d_bias


def _multiply_out(
    slabs: Iterator[Slab],
    new_d_hidden: Callable[..., Tensor] | None,
    d_weight: Sink | None,
    d_bias: Tensor | None,
    options: Options,
) -> Callable[[], Tensor] | None:
    """Fills the gradients. The reduction of dH starts before the last slab's dW, and is returned unfinished."""
    d_hidden = wait = None
    for slab in slabs:
        rows = slice(slab.start, slab.stop)
        if new_d_hidden is not None:
            add = d_hidden is not None
            if d_hidden is None:  # fp32, unless this slab gives its only term
                whole = slab.start == 0 and not reduces_hidden_grad(options)
                d_hidden = new_d_hidden(dtype=None if whole else torch.float32)
            slab.hidden_grad(Sink(d_hidden, add))
            if slab.start == 0:
                wait = start_hidden_reduction(d_hidden, options)
        if d_weight is not None:
            share_device = wait is not None and reduces_hidden_grad(options)
            slab.weight_grad(d_weight._replace(out=d_weight.out[rows], share_device=share_device))
        if d_bias is not None:
            d_bias[rows] = slab.bias_grad()
    if new_d_hidden is not None and wait is None:  # a rank with nothing to add still takes part
        wait = start_hidden_reduction(new_d_hidden(dtype=torch.float32), options)
    return wait
