"""The one launcher of the tile matmul. Every large product is this matmul, with an epilogue of its own."""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from ..constants import ceil_div
from ..launcher import launch
from ..packing import PackedHidden, Slots
from . import portable
from .gather import Gathered
from .schedule import MAX_WAVES_TO_SPLIT, Form
from .tiles import Tiles, group_for, target_of

# What a launch computes of its product: the live slots, or the strips of a work list.
Extent = Slots | Tensor
Hidden = PackedHidden | Gathered


class Epilogue(NamedTuple):
    """What becomes of each tile of the product: two Triton functions, and their arguments.

    They run under Gluon too, where a new tensor needs a layout. So they only derive tensors from those they are given.
    """

    before: Any  # (args, Tile) -> per_row: loads whose latency the product hides
    after: Any  # (args, per_row, product, Tile) -> the tile to store in `out`
    args: tuple
    # With a teacher, `after` first gets `args.teacher` and its product, then `args.student` and the student's.
    # Then `combine` gets the two results piece by piece, along with a state that it hands on to the next piece.
    prepare: Any = None  # (args, the first piece's Tile) -> state
    combine: Any = None  # (args, state, the student's piece, the teacher's, their Tile) -> the piece of `out`, state


class _Variant(NamedTuple):
    module: Any  # `portable` or `hopper`
    blocks: list[list[int]]  # what one load or store moves of each of the kernel's matrices, in their order
    constants: dict[str, Any]


@functools.cache
def _variant(
    form: Form, tiles: Tiles, group: int, listed: bool, gathers: bool, has_out: bool, has_teacher: bool
) -> _Variant:
    tiles = tiles._replace(group=group)
    module: Any = portable
    m, options = tiles.m, {"num_stages": tiles.stages}
    if tiles.warp_specialized:
        from . import hopper

        module, tiles = hopper, hopper.adapt(tiles, has_out, has_teacher)
        m, options = hopper.team_rows(tiles.warps), {"maxnreg": hopper.REGISTERS}
    a = [tiles.k, m] if form.a_transposed else [m, tiles.k]
    b = [tiles.n, tiles.k] if form.b_transposed else [tiles.k, tiles.n]
    blocks = [a, b, b if form.tokens_along_k else a, a, b, [m, tiles.n]]
    form = form._replace(listed=listed, gathers=gathers)
    return _Variant(module, blocks, {"FORM": form, "TILES": tiles, "num_warps": tiles.warps, **options})


def would_split(product: Tensor, tiles: Tiles) -> bool:
    """Whether a product of this shape has so few tiles that it may gain from a form that `adds`."""
    m, n = product.shape
    return ceil_div(m, tiles.m) * ceil_div(n, tiles.n) < MAX_WAVES_TO_SPLIT * target_of(product.device).processors


def _shape(x: Tensor | Gathered) -> tuple[int, ...]:
    return (x.token.shape[1], x.columns) if isinstance(x, Gathered) else x.shape


def matmul(
    form: Form,
    a: Tensor | Hidden,
    b: Tensor | Hidden,
    extent: Extent,
    epilogue: Epilogue,
    tiles: Tiles,
    out: Tensor | None = None,
    share_device: bool = False,
    teacher: tuple[Hidden, Tensor] | None = None,
) -> None:
    """Runs `epilogue` on each tile of a @ b that lies in `extent`.

    With `share_device` each tile is a block of its own, which takes whatever processor a collective leaves free.
    `teacher` is a second a and b, of the same dtype, whose product the epilogue combines with that of the first.
    """
    unpacked, first_slot, token_count = None, 0, 0
    if isinstance(a, PackedHidden):
        a, unpacked, first_slot, token_count = a
    if isinstance(b, PackedHidden):
        b, unpacked, first_slot, token_count = b
    gathered = a if isinstance(a, Gathered) else b if isinstance(b, Gathered) else None
    if gathered is not None and tiles.warp_specialized and teacher is None:
        unpacked, token_count = gathered.hidden, gathered.hidden.shape[0]  # TMA is faster, where nothing is left out
    teacher_a, teacher_b = teacher or (None, None)
    matrices = a, b, unpacked, teacher_a.packed if isinstance(teacher_a, PackedHidden) else teacher_a, teacher_b, out
    counters = extent.live_count if isinstance(extent, Slots) else extent

    m, k = reversed(_shape(a)) if form.a_transposed else _shape(a)
    n = _shape(b)[0 if form.b_transposed else 1]
    blocks, processors = ceil_div(m, tiles.m) * ceil_div(n, tiles.n), target_of(counters.device).processors
    if form.adds:
        blocks = max(blocks, processors)  # the parts of K are tiles too
    if tiles.persistent and not share_device:
        blocks = min(blocks, processors)

    features = counters is extent, gathered is not None, out is not None, teacher is not None
    teacher_k = 0 if teacher_b is None else teacher_b.shape[1]
    group = group_for(tiles, n if form.gradient else k + teacher_k, form.gradient)
    module, shapes, constants = _variant(form, tiles, group, *features)
    launch(
        module.tile_matmul,
        (blocks,),
        *[module.describe(x, y, tiles) if isinstance(x, Tensor) else x for x, y in zip(matrices, shapes, strict=True)],
        counters,
        first_slot,
        token_count,
        m,
        n,
        k,
        teacher_k,
        epilogue.args,
        BEFORE=epilogue.before,
        AFTER=epilogue.after,
        PREPARE=epilogue.prepare,
        COMBINE=epilogue.combine,
        **constants,
    )
