"""The matrices that the tile matmul multiplies, and the alignment for which Triton compiles each kernel only once."""

from typing import NamedTuple

import torch
from torch import Tensor

from .constants import COLUMN_MULTIPLE, round_up


class Operand(NamedTuple):
    """A matrix in a form that the tensor cores take: 16 bits, bf16 parts that add up to it, or int8 with scales."""

    matrix: Tensor
    columns: int  # of one part, before its padding
    parts: int = 1  # side by side in `matrix`, the greatest first
    # For int8, a vector over the rows each. A product is scale_a·scale_b·(a @ b.T) + shift_a.
    scale: Tensor | None = None
    shift: Tensor | None = None
    # The rest is for a matrix whose rows are tokens. Either the matmul gathers them by these lists,
    token: Tensor | None = None  # [lists, slots] int32; -1 is a row of zeros
    # or `matrix` has the packed rows from `first_slot` on.
    first_slot: int = 0
    unpacked: Tensor | None = None  # serves in place of `matrix`, which is left unwritten, if all tokens are live
    token_count: int = 0  # how many that would be


def aligned(x: Tensor) -> Tensor:
    """Contiguous from a 16-byte boundary; Triton would compile a kernel again for any other address."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def empty_matrix(like: Tensor, rows: int, columns: int, dtype: torch.dtype, multiple: int = 64) -> Tensor:
    """Its stride is a `multiple`; by default each row starts on a 128-byte boundary."""
    padded = like.new_empty((rows, round_up(columns, multiple)), dtype=dtype)
    return padded[:, :columns] if columns % multiple else padded


def empty_logits(like: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """A matrix whose rows have room for whole tiles, so that an epilogue can store them without a mask."""
    return empty_matrix(like, rows, columns, dtype, COLUMN_MULTIPLE)


def has_aligned_rows(x: Tensor) -> bool:
    """As TMA and wide loads need them."""
    stride, step = x.stride()
    return step == 1 and stride >= x.shape[1] and (x.data_ptr() | stride) % 16 == 0


def with_aligned_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The matrix in `dtype` and aligned. It is copied only if it is not so already."""
    if x.dtype == dtype and has_aligned_rows(x):
        return x
    return empty_matrix(x, x.shape[0], x.shape[1], dtype).copy_(x)
