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


class _Variant(NamedTuple):
    module: Any  # `portable` or `hopper`
    blocks: list[list[int]]  # what one load or store moves of a, b, the unpacked hidden states and out
    constants: dict[str, Any]


@functools.cache
def _variant(form: Form, tiles: Tiles, listed: bool, has_out: bool) -> _Variant:
    m = tiles.m // 2 if tiles.warp_specialized else tiles.m  # each warp group has half of a tile's rows
    a = [tiles.k, m] if form.a_transposed else [m, tiles.k]
    b = [tiles.n, tiles.k] if form.b_transposed else [tiles.k, tiles.n]
    blocks, form = [a, b, b if form.tokens_along_k else a, [m, tiles.n]], form._replace(listed=listed)
    if not tiles.warp_specialized:
        options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
        return _Variant(portable, blocks, {"FORM": form, "TILES": tiles, **options})
    from . import hopper

    if not has_out:  # another stage fits in the place of the buffer that stages `out`
        tiles = tiles._replace(stages=tiles.stages + 1)
    # The registers are 65536 over three warp groups.
    return _Variant(hopper, blocks, {"FORM": form, "TILES": tiles, "num_warps": 4, "maxnreg": 168})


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
    a = a.packed if isinstance(a, PackedHidden) else a
    b = b.packed if isinstance(b, PackedHidden) else b
    m, k = reversed(a.shape) if form.a_transposed else a.shape
    n = b.shape[0 if form.b_transposed else 1]
    blocks, processors = ceil_div(m, tiles.m) * ceil_div(n, tiles.n), target_of(a.device).processors
    if form.adds:
        blocks = max(blocks, processors)  # the parts of K are tiles too
    if tiles.persistent and not share_device:
        blocks = min(blocks, processors)

    module, shapes, constants = _variant(form, tiles, not isinstance(extent, Slots), out is not None)
    operands = zip((a, b, hidden.unpacked, out), shapes, strict=True)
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
        **constants,
    )
