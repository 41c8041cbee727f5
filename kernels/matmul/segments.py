"""K-segments: the matmul's product is a sum of a @ b over pairs of operands, each pair with a type of its own.

- A plain head is one 16-bit segment, and a low-rank term a second.
- An int8 segment comes first, sums in int32, and is then multiplied by its operands' scales.
- An fp32 operand is split into bf16 parts. Its segment runs over K once for each *term*, a product of two parts.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import PART_MULTIPLE
from ..operands import Operand
from .tiling import Form, Task, Work

_PART_MULTIPLE = tl.constexpr(PART_MULTIPLE)
_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.int8: tl.int8}


class Segment(NamedTuple):
    a: Operand
    b: Operand
    precision: int = 1  # parts i and j are multiplied if i + j is less than this. Each unit is worth 8 bits.


class SegmentType(NamedTuple):
    """What the kernel knows of a segment at compile time."""

    dtype: tl.dtype
    k: int  # of one pipeline step, which has the same bytes in every type
    terms: int
    a_parts: int  # which part of a each term takes, in two bits a term
    b_parts: int


@functools.cache
def segment_type(dtype: torch.dtype, a_parts: int, b_parts: int, precision: int, k_in_16_bits: int) -> SegmentType:
    """The least terms come first: the tensor cores would cut them off if the sum were already large."""
    terms = [(i, j) for i in range(a_parts) for j in range(b_parts) if i + j < precision]
    terms.sort(key=sum, reverse=True)
    a_bits, b_bits = (sum(term[side] << 2 * place for place, term in enumerate(terms)) for side in (0, 1))
    return SegmentType(_DTYPES[dtype], k_in_16_bits * 2 // dtype.itemsize, len(terms), a_bits, b_bits)


@triton.jit
def parts_of_term(term: tl.tensor, SEGMENT: SegmentType) -> tl.tuple:
    zero = term * 0  # makes tensors of the constants, which could not be shifted by one
    return (zero + SEGMENT.a_parts) >> (term * 2) & 3, (zero + SEGMENT.b_parts) >> (term * 2) & 3


@triton.jit
def _padded(columns: tl.tensor) -> tl.tensor:
    return (columns + _PART_MULTIPLE - 1) // _PART_MULTIPLE * _PART_MULTIPLE


@triton.jit
def task_of_term(task: Task, term: tl.tensor, steps: tl.tensor, work: Work, SEGMENT: SegmentType, FORM: Form) -> Task:
    """`task`, with each operand moved along its columns to the term's part. `steps` are the segment's, in this task."""
    i, j = parts_of_term(term, SEGMENT)
    column, a_row, a_k, b_k = task.column, task.a_row, task.a_k, task.b_k
    k = _padded(work.k if FORM.gradient else steps * SEGMENT.k)
    if FORM.a_transposed:
        a_row += i * _padded(work.m)
    else:
        a_k += i * k
    if FORM.b_transposed:
        b_k += j * k
    else:
        column += j * _padded(work.n)
    return Task(task.row, column, a_row, a_k, b_k, task.k_steps, task.after)


class Scales(NamedTuple):
    """Those of an int8 segment's operands."""

    row: Tensor | None  # None if the epilogue applies this and the shift
    shift: Tensor | None
    column: Tensor  # with room for whole tiles
    token: Tensor | None  # the lists by which a is gathered


@triton.jit
def dequantize(product: tl.tensor, scales: Scales, a_rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Loading the scales before the mainloop measures slower."""
    x = product.to(tl.float32) * tl.load(scales.column + columns)[None, :]
    if scales.row is not None:
        at = a_rows if scales.token is None else tl.load(scales.token + a_rows)
        row, shift = tl.load(scales.row + at, mask=at >= 0, other=0), tl.load(scales.shift + at, mask=at >= 0, other=0)
        x = tl.fma(x, row[:, None], shift[:, None])  # explicit, so that each logit has the same bits in every kernel
    return x
