"""Multiplies a slab out. A gradient is summed in fp32 until its last term, whose matmul writes it in place."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.backward import products
from ...kernels.backward.products import Output
from ...kernels.launcher import Launcher
from ...kernels.matmul.segments import Segment
from ..plan import Plan
from ..types import Gradients
from .slabs import BIAS_COLUMNS, PinSlab, Slab


class Destination(NamedTuple):
    """Where the gradient of W, b or the bias goes: scale·(base + product) is written to `out`, or added to it."""

    out: Tensor
    add: bool = False
    base: Tensor | None = None  # fp32, shaped like out


def zeroed_token_grads(plan: Plan, like: Tensor, n: int, in_fp32: bool) -> tuple[Tensor | None, Tensor | None]:
    """For dH and du of n tokens. du has few tiles, so its matmul always splits K and adds in fp32."""
    problem = plan.problem
    dtype = torch.float32 if in_fp32 else problem.dtype_of("hidden")
    dh = like.new_zeros((n, problem.h), dtype=dtype) if problem.needs.hidden else None
    return dh, like.new_zeros((n, problem.rank), dtype=torch.float32) if problem.needs.u else None


def vocab_destinations(
    plan: Plan, like: Tensor, dw_buffer: Tensor | None, in_fp32: bool = False
) -> list[Destination | None]:
    """For dW, db and the bias's gradient: the trainer's buffer, or a new matrix that is zero past the real rows."""
    problem, real_rows = plan.problem, plan.options.real_rows
    dtypes = (torch.float32,) * 3 if in_fp32 else (problem.dtype_of("weight"), problem.dtype_of("b"), torch.float32)
    destinations: list[Destination | None] = [] if dw_buffer is None else [Destination(dw_buffer, add=True)]
    wanted = zip(problem.needs[2:], (problem.h, problem.rank, BIAS_COLUMNS), dtypes, strict=True)
    for need, width, dtype in list(wanted)[len(destinations) :]:
        out = like.new_empty((problem.weight_rows, width), dtype=dtype) if need else None
        if out is not None and real_rows < problem.weight_rows:
            out[real_rows:].zero_()
        destinations.append(None if out is None else Destination(out))
    return destinations


def gradients_of(token_grads: Sequence[Tensor | None], vocab_grads: Sequence[Tensor | None]) -> Gradients:
    (dh, du), (dw, db, of_bias) = token_grads, vocab_grads
    return Gradients(dh, du, dw, db, None if of_bias is None else of_bias[:, 0].contiguous())


def add_token_grads(
    launch: Launcher, slab: Slab | PinSlab, outs: Sequence[Tensor | None], scale: Tensor | None = None
) -> None:
    """slab @ W and slab @ b, into the live tokens' rows. An fp32 matrix is added to, and any other is written."""
    for i, out in enumerate(outs):
        if out is None:
            continue
        write_to, add_to = (None, out) if out.dtype == torch.float32 else (out, None)
        if isinstance(slab, PinSlab):
            output = Output(write_to, add_to, out.shape[1], scale)
            products.pinned_hidden_grad(launch, slab.rows, slab.values, slab.weights[i], output)
        else:
            token, extent = slab.layout.listing.token, slab.layout.hidden_grad
            output = Output(write_to, add_to, out.shape[1], scale, row_factor=slab.row_factor, token=token)
            products.hidden_grad(launch, Segment(slab.values, slab.weights[i], slab.precision), extent, output)


def write_vocab_grads(
    launch: Launcher,
    slab: Slab | PinSlab,
    destinations: Sequence[Destination | None],
    rows: slice,
    scale: Tensor | None = None,
    share_sms: bool = False,
) -> None:
    """slab.T @ hidden, slab.T @ u and the sum over the tokens, into these `rows`."""
    for i, destination in enumerate(destinations):
        if destination is None:
            continue
        out, add, base = destination
        if rows.stop - rows.start != out.shape[0]:
            out, base = out[rows], None if base is None else base[rows]
        output = Output(None if add else out, out if add else None, out.shape[1], scale, base)
        if isinstance(slab, PinSlab):
            hidden = slab.hiddens[i]
            assert hidden is not None
            products.pinned_weight_grad(launch, slab.rows, slab.values, hidden, out.shape[0], output)
        else:
            factor, layout = slab.hiddens[i], slab.layout
            assert factor is not None
            operand = factor.operand if layout.gather_by is None else factor.operand._replace(token=layout.gather_by)
            output = output if factor.scale is None else output._replace(factor=factor.scale)
            products.weight_grad(
                launch, Segment(slab.values, operand, slab.precision), layout.weight_grad, output, share_sms
            )
