"""Puts tensors into a form for which Triton compiles each kernel only once."""

import torch
from torch import Tensor

from .constants import COLUMN_MULTIPLE, round_up


def aligned(x: Tensor) -> Tensor:
    """Contiguous from a 16-byte boundary; Triton would compile a kernel again for any other address."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def empty_operand(like: Tensor, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
    """A matrix whose rows start on 128-byte boundaries."""
    padded = like.new_empty(rows, round_up(columns, 64), dtype=dtype)
    return padded if padded.shape[1] == columns else padded[:, :columns]


def empty_logits(like: Tensor, rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A matrix whose rows have room for whole tiles, so that an epilogue can store them without a mask."""
    return like.new_empty(rows, round_up(columns, COLUMN_MULTIPLE), dtype=dtype)[:, :columns]


def is_operand(x: Tensor) -> bool:
    """Whether the matrix is aligned as TMA and wide loads need it."""
    stride, step = x.stride()
    return step == 1 and stride >= x.shape[1] and (x.data_ptr() | stride) % 16 == 0


def as_operand(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The matrix in `dtype` and aligned. It is copied only if it is not so already."""
    if x.dtype == dtype and is_operand(x):
        return x
    return empty_operand(x, x.shape[0], x.shape[1], dtype).copy_(x)
