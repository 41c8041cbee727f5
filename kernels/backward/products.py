"""Multiplies the gradient of the logits out into dH and dW.

An element of the output has one writer in a launch, or several in a fixed order. So even atomic adds are deterministic.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import ceil_div
from ..launcher import Launcher
from ..matmul.launch import Epilogue, matmul
from ..matmul.segments import Segment
from ..matmul.tiling import HIDDEN_GRAD, WEIGHT_GRAD, Tile, pointers_to
from ..numerics import narrow
from ..operands import has_aligned_rows

_ADDED_HIDDEN_GRAD = HIDDEN_GRAD._replace(split_k=True)
# The tensor cores truncate as they sum, by about 1e-9 for each element of K. That would show in an fp32 gradient.
_FP32_HIDDEN_GRAD = _ADDED_HIDDEN_GRAD._replace(max_steps=128)


class Output(NamedTuple):
    """scale·(base + factor·product) goes to a contiguous matrix: `write_to`, `add_to` or the matmul's own `out`."""

    write_to: tl.tensor | None
    add_to: Tensor | None  # fp32
    width: int
    scale: Tensor | None = None  # one element
    base: Tensor | None = None  # fp32, shaped like the output
    factor: Tensor | None = None  # one element
    row_factor: Tensor | None = None  # in its place, one for each row of the output
    token: Tensor | None = None  # the output row of each row of the product, or -1; None if they are the same


@triton.jit
def _write_grad(output: Output, rows: tl.tensor, x: tl.tensor, tile: Tile) -> tl.tensor:
    """`rows` are the output's, or -1."""
    tile, width = Tile(rows, tile.columns, tile.first_column, tile.m, tile.n), output.width
    inside = (rows >= 0)[:, None] & (tile.columns < width)[None, :]
    if output.factor is not None:
        x *= tl.load(output.factor)
    if output.row_factor is not None:
        x *= tl.load(output.row_factor + rows, mask=rows >= 0, other=0)[:, None]
    if output.base is not None:
        x += tl.load(pointers_to(output.base, width, tile), mask=inside)
    if output.scale is not None:
        x *= tl.load(output.scale)
    if output.add_to is not None:
        tl.atomic_add(pointers_to(output.add_to, width, tile), x, mask=inside, sem="relaxed")
    elif output.write_to is not None:
        tl.store(pointers_to(output.write_to, width, tile), narrow(x, output.write_to.dtype.element_ty), mask=inside)
    return x


@triton.jit
def _output_rows(output: Output, tile: Tile) -> tl.tensor:
    return tl.where(tile.rows < tile.m, tile.rows, -1) if output.token is None else tl.load(output.token + tile.rows)


def hidden_grad(launch: Launcher, slab_and_weight: Segment, extent: Tensor, output: Output) -> None:
    """`output.token` says whose each row of the product is. It takes no `base`: each split of K would add it."""
    form = HIDDEN_GRAD
    if output.add_to is not None:
        form = _FP32_HIDDEN_GRAD if slab_and_weight.precision > 1 else _ADDED_HIDDEN_GRAD
    matmul(launch, form, (slab_and_weight,), extent, Epilogue(_output_rows, _write_grad, output))


def weight_grad(launch: Launcher, slab_and_hidden: Segment, extent: Tensor, output: Output, share_sms: bool) -> None:
    out = output.write_to
    if launch.tiles.tma and out is not None and out.itemsize == 2 and has_aligned_rows(out):
        output = output._replace(write_to=None)  # the matmul stores it, in the background
    else:
        out = None
    epilogue = Epilogue(_output_rows, _write_grad, output)
    matmul(launch, WEIGHT_GRAD, (slab_and_hidden,), extent, epilogue, out, share_sms=share_sms)


@triton.jit
def _sparse_product(
    starts: tl.tensor,
    sources: tl.tensor,
    values: tl.tensor,
    matrix: tl.tensor,
    output: Output,
    stride: int,
    BLOCK_TERMS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    first_column = tl.program_id(1) * BLOCK_COLUMNS
    columns = first_column + tl.arange(0, BLOCK_COLUMNS)
    stop = tl.load(starts + row + 1)
    acc = tl.zeros([BLOCK_TERMS, BLOCK_COLUMNS], tl.float32)
    for start in range(tl.load(starts + row), stop, BLOCK_TERMS):
        term = start + tl.arange(0, BLOCK_TERMS)
        source = tl.load(sources + term, mask=term < stop, other=-1)[:, None]
        x = tl.load(
            matrix + source * stride + columns[None, :],
            mask=(source >= 0) & (columns[None, :] < output.width),
            other=0,
        )
        acc += tl.load(values + term[:, None], mask=source >= 0, other=0) * x.to(tl.float32)
    rows = row + tl.arange(0, 1)
    _write_grad(
        output, rows, tl.sum(acc, 0)[None, :], Tile(rows, columns, first_column, tl.num_programs(0), output.width)
    )


def _launch_sparse(
    launch: Launcher, starts: Tensor, sources: Tensor, values: Tensor, matrix: Tensor, output: Output
) -> None:
    """Output row r is the sum of values[i]·matrix[sources[i]] for i from starts[r] to starts[r + 1]."""
    grid = (starts.shape[0] - 1, ceil_div(output.width, 1024))
    launch(
        _sparse_product,
        grid,
        starts,
        sources,
        values,
        matrix,
        output,
        matrix.stride(0),
        BLOCK_TERMS=8,
        BLOCK_COLUMNS=1024,
    )


def pinned_hidden_grad(launch: Launcher, pin_rows: Tensor, values: Tensor, weight: Tensor, output: Output) -> None:
    """For a logit gradient that is `values` at the [N, P] vocabulary rows `pin_rows` (-1 for none) and 0 elsewhere."""
    starts = torch.arange(0, pin_rows.numel() + 1, pin_rows.shape[1], device=pin_rows.device)
    _launch_sparse(launch, starts, pin_rows, values, weight, output)


def pinned_weight_grad(
    launch: Launcher, pin_rows: Tensor, values: Tensor, hidden: Tensor, vocab_rows: int, output: Output
) -> None:
    """For the same logit gradient. Sorting the pins by vocabulary row gives each row of dW one writer."""
    ordered, order = pin_rows.flatten().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(vocab_rows + 1, device=pin_rows.device))
    _launch_sparse(launch, starts, order // pin_rows.shape[1], values.flatten()[order], hidden, output)
