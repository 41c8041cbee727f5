"""The one launcher of the tile matmul. Every large product is this matmul, with an epilogue of its own."""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from ..constants import ceil_div
from ..launcher import launch
from ..packing import PackedHidden, Slots
from . import portable
from .schedule import MAX_WAVES_TO_SPLIT, Form
from .tiles import Tiles, target_of

# What a launch computes of its product: the live slots, or the strips of a work list.
Extent = Slots | Tensor


class Epilogue(NamedTuple):
    """What becomes of each tile of the product: two Triton functions, and their arguments.

    They run under Gluon too, where a new tensor needs a layout. So they only derive tensors from those they are given.
    """

    before: Any  # (args, Tile) -> per_row: loads whose latency the product hides
    after: Any  # (args, per_row, product, Tile) -> the tile to store in `out`
    args: tuple


@functools.cache
def _block_shapes(form: Form, tiles: Tiles) -> list[list[int]]:
    """What one load or store moves of a, b, the unpacked hidden states and out."""
    m = tiles.m // 2 if tiles.warp_specialized else tiles.m  # each warp group has half of a tile's rows
    a = [tiles.k, m] if form.a_transposed else [m, tiles.k]
    b = [tiles.n, tiles.k] if form.b_transposed else [tiles.k, tiles.n]
    return [a, b, b if form.tokens_along_k else a, [m, tiles.n]]


@functools.cache
def _kernel_for(tiles: Tiles) -> tuple[Any, dict[str, int]]:
    """The kernel's module, and the options of its launch."""
    if not tiles.warp_specialized:
        return portable, {"num_warps": tiles.warps, "num_stages": tiles.stages}
    from . import hopper

    return hopper, {"num_warps": 4, "maxnreg": 168}  # 65536 registers over three warp groups


def would_split(product: Tensor, tiles: Tiles) -> bool:
    """Whether a product of this shape has so few tiles that it may gain from a form that `adds`."""
    m, n = product.shape
    return ceil_div(m, tiles.m) * ceil_div(n, tiles.n) < MAX_WAVES_TO_SPLIT * target_of(product.device).processors


def matmul(
    form: Form,
    a: Tensor | PackedHidden,
    b: Tensor | PackedHidden,
    extent: Extent,
    epilogue: Epilogue,
    tiles: Tiles,
    out: Tensor | None = None,
    share_device: bool = False,
) -> None:
    """Runs `epilogue` on each tile of a @ b that lies in `extent`.

    With `share_device` each tile is a block of its own, which takes whatever processor a collective leaves free.
    """
    hidden = a if isinstance(a, PackedHidden) else b if isinstance(b, PackedHidden) else PackedHidden(a)
    a, b = (x.packed if isinstance(x, PackedHidden) else x for x in (a, b))
    m, k = reversed(a.shape) if form.a_transposed else a.shape
    n = b.shape[0 if form.b_transposed else 1]
    blocks, processors = ceil_div(m, tiles.m) * ceil_div(n, tiles.n), target_of(a.device).processors
    if form.adds:
        blocks = max(blocks, processors)  # the parts of K are tiles too
    if tiles.persistent and not share_device:
        blocks = min(blocks, processors)

    module, options = _kernel_for(tiles)
    operands = zip((a, b, hidden.unpacked, out), _block_shapes(form, tiles), strict=True)
    launch(
        module.tile_matmul,
        (blocks,),
        *[None if x is None else module.describe(x, shape, tiles) for x, shape in operands],
        extent.live_count if isinstance(extent, Slots) else extent,
        hidden.first_slot,
        hidden.token_count,
        m,
        n,
        k,
        epilogue.args,
        BEFORE=epilogue.before,
        AFTER=epilogue.after,
        FORM=form if isinstance(extent, Slots) else form._replace(listed=True),
        TILES=tiles,
        **options,
    )
