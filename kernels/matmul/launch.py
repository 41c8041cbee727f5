"""The one launcher of the tile matmul. Every large product is this matmul, with an epilogue of its own."""

from typing import Any, NamedTuple

from torch import Tensor

from ..constants import ceil_div
from ..operands import on_grid, static
from ..packing import PackedHidden, Slots
from . import portable
from .schedule import Form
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


def _block_shapes(form: Form, tiles: Tiles) -> list[list[int]]:
    """What one load or store moves of a, b, the unpacked hidden states and out."""
    m = tiles.m // 2 if tiles.warp_specialized else tiles.m  # each warp group has half of a tile's rows
    a = [tiles.k, m] if form.a_transposed else [m, tiles.k]
    b = [tiles.n, tiles.k] if form.b_transposed else [tiles.k, tiles.n]
    return [a, b, b if form.tokens_along_k else a, [m, tiles.n]]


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
    hidden = a if isinstance(a, PackedHidden) else b if isinstance(b, PackedHidden) else None
    a, b = (x.packed if isinstance(x, PackedHidden) else x for x in (a, b))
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
    operands = zip((a, b, hidden.unpacked if hidden else None, out), _block_shapes(form, tiles), strict=True)
    on_grid(module.tile_matmul, (blocks,))(
        *(None if x is None else module.describe(x, shape, tiles) for x, shape in operands),
        extent.live_count if isinstance(extent, Slots) else extent,
        hidden.first_slot if hidden else 0,
        hidden.token_count if hidden else 0,
        m,
        n,
        k,
        epilogue.args,
        epilogue.before,
        epilogue.after,
        static(form if isinstance(extent, Slots) else form._replace(listed=True)),
        static(tiles),
        **launch,
    )
