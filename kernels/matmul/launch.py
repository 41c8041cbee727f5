"""The one launcher of the tile matmul. Every large product is this, with an epilogue of its own."""

import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..constants import ROW_MULTIPLE, ceil_div, round_up
from ..packing import Rows, gather_rows
from . import portable
from .schedule import Form
from .tiles import Tiles, target_of


class Epilogue(NamedTuple):
    """Two Triton functions and their arguments. Neither may create a tensor, which in Gluon needs a layout."""

    before: Any  # (args, Tile) -> per_row: work whose latency the product hides
    after: Any  # (args, per_row, product, Tile) -> the tile to store in `out`
    args: tuple


class Packed(NamedTuple):
    """The hidden states of a run of slots."""

    packed: Tensor  # left unwritten if `unpacked` can serve
    unpacked: Tensor | None  # the same rows of the source, which serve when every token is live
    first: int
    tokens: int


def empty_operand(like: Tensor, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
    """A matrix whose rows start on 128-byte boundaries."""
    padded = like.new_empty(rows, round_up(columns, 64), dtype=dtype)
    return padded if padded.shape[1] == columns else padded[:, :columns]


def is_aligned(x: Tensor) -> bool:
    """For TMA and for wide loads."""
    stride, step = x.stride()
    return step == 1 and stride >= x.shape[1] and (x.data_ptr() | stride) % 16 == 0


def as_operand(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x in `dtype` and aligned; a copy only if it is not."""
    if x.dtype == dtype and is_aligned(x):
        return x
    return empty_operand(x, x.shape[0], x.shape[1], dtype).copy_(x)


def pack(hidden: Tensor, rows: Rows, tiles: Tiles, first: int = 0, buffer: Tensor | None = None) -> Packed:
    tokens = hidden.shape[0]
    if buffer is None:
        buffer = empty_operand(hidden, round_up(tokens, ROW_MULTIPLE), hidden.shape[1])
    # Without TMA the source's row count would be an argument that Triton specializes on.
    unpacked = hidden[first : first + buffer.shape[0]] if tiles.tma else None
    return Packed(gather_rows(hidden, rows, buffer, first, unless_all=tiles.tma), unpacked, first, tokens)


@functools.cache
def _static(values: Any) -> Any:
    return type(values)(*map(tl.constexpr, values))


def _block_shapes(form: Form, tiles: Tiles) -> list[list[int]]:
    """What one load or store moves of a, b, the unpacked hidden states and out."""
    m = tiles.m // 2 if tiles.warp_specialized else tiles.m  # each warp group has half of a tile's rows
    a = [tiles.k, m] if form.a_transposed else [m, tiles.k]
    b = [tiles.n, tiles.k] if form.b_transposed else [tiles.k, tiles.n]
    return [a, b, b if form.tokens_along_k else a, [m, tiles.n]]


def matmul(
    form: Form,
    a: Tensor | Packed,
    b: Tensor | Packed,
    rows: Rows,
    epilogue: Epilogue,
    tiles: Tiles,
    out: Tensor | None = None,
    share_device: bool = False,
) -> None:
    """Runs `epilogue` on each tile of a @ b that has live slots.

    With `share_device` each tile is a block of its own, which takes whatever processor a collective leaves free.
    """
    hidden = a if isinstance(a, Packed) else b if isinstance(b, Packed) else None
    unpacked, first, tokens = (None, 0, 0) if hidden is None else hidden[1:]
    a, b = (x.packed if isinstance(x, Packed) else x for x in (a, b))
    m, k = reversed(a.shape) if form.a_transposed else a.shape
    n = b.shape[0 if form.b_transposed else 1]
    blocks = ceil_div(m, tiles.m) * ceil_div(n, tiles.n)
    if tiles.persistent and not share_device:
        blocks = min(blocks, target_of(a.device).processors)

    module: Any = portable
    launch = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    if tiles.warp_specialized:
        from . import hopper

        module, launch = hopper, {"num_warps": 4, "maxnreg": 168}  # 65536 registers over three warp groups
    operands = zip((a, b, unpacked, out), _block_shapes(form, tiles), strict=True)
    module.tile_matmul[(blocks,)](
        *(None if x is None else module.describe(x, shape, tiles) for x, shape in operands),
        rows.live_count,
        first,
        tokens,
        m,
        n,
        k,
        epilogue.args,
        epilogue.before,
        epilogue.after,
        _static(form),
        _static(tiles),
        **launch,
    )
