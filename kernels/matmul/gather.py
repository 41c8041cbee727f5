"""An operand whose rows are the hidden states of listed tokens. The matmul gathers them as it loads."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Gathered(NamedTuple):
    matrix: Tensor  # [N, columns]
    token: Tensor  # int32: the token in each row of the operand, or -1 for a row of zeros
    columns: int  # a multiple of 16, since a thread copies 16 bytes or nothing
    stride: int


@triton.jit
def tokens_of(x: Gathered, rows: tl.tensor) -> tl.tensor:
    return tl.load(x.token + rows, mask=rows >= 0, other=-1)


@triton.jit
def pointers_of(x: Gathered, tokens: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """A block's pointers, and which of them lie inside the operand."""
    pointers = x.matrix + tokens.to(tl.int64)[:, None] * x.stride + columns[None, :]
    return pointers, (tokens >= 0)[:, None] & (columns < x.columns)[None, :]
