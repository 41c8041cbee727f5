"""An operand whose rows are the hidden states of listed tokens. The matmul gathers them as it loads."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import round_up


class Gathered(NamedTuple):
    hidden: Any  # [N, columns]
    token: Any  # [bands, slots] int32: the token in each row of the operand, or -1 for a row of zeros
    columns: Any
    stride: Any


def padding_to_gather(h: int) -> int:
    """Threads copy 16 bytes or nothing, so a ragged H is padded with zeros to a size whose factors Triton knows."""
    return round_up(h, 16) - h


def gatherable(hidden: Tensor) -> Tensor:
    padding = padding_to_gather(hidden.shape[1])
    return torch.nn.functional.pad(hidden, (0, padding)) if padding else hidden


def gathered(hidden: Tensor, token: Tensor) -> Gathered:
    """`hidden` comes from `gatherable`."""
    return Gathered(hidden, token, hidden.shape[1], hidden.stride(0))


@triton.jit
def tokens_of(x: Gathered, rows: tl.tensor) -> tl.tensor:
    return tl.load(x.token + rows, mask=rows >= 0, other=-1)


@triton.jit
def pointers_of(x: Gathered, tokens: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """A block's pointers, and which of them lie inside the operand."""
    pointers = x.hidden + tokens.to(tl.int64)[:, None] * x.stride + columns[None, :]
    return pointers, (tokens >= 0)[:, None] & (columns < x.columns)[None, :]
