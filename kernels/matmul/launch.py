"""The one launcher of the tile matmul. Every large product is this matmul, with an epilogue of its own."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import triton
from torch import Tensor

from ..cards import Tiles, group_for
from ..constants import ceil_div
from ..launcher import Launcher
from ..operands import Operand
from . import portable
from .gather import Gathered
from .segments import Scales, Segment, SegmentType, segment_type
from .tiling import Form


class Epilogue(NamedTuple):
    """What becomes of each tile of the product: two Triton functions, and their arguments.

    They run under Gluon too, where a new tensor needs a layout. So they only derive tensors from those they are given.
    """

    before: triton.JITFunction  # (args, Tile) -> per_row: loads whose latency the mainloop hides
    after: triton.JITFunction  # (args, per_row, product, Tile) -> the tile to store in `out`
    args: tuple
    # With a teacher, `after` first gets `args.teacher` and its product, then `args.student` and the student's.
    # Then `combine` gets the two results piece by piece, along with a state that it hands on to the next piece.
    prepare: triton.JITFunction = None  # (args, the first piece's Tile) -> state
    combine: triton.JITFunction = None  # (args, state, student's piece, teacher's, Tile) -> the piece of `out`, state


class _Variant(NamedTuple):
    kernel: triton.JITFunction
    describe: Callable[[Tensor, list[int]], object]
    blocks: list[tuple[list[int], list[int]]]  # for each segment, what one load moves of a and of b
    out_block: list[int]
    constants: dict[str, object]


@functools.cache
def _variant(
    form: Form, tiles: Tiles, group: int, listed: bool, gathers: bool, has_out: bool, *types: SegmentType | None
) -> _Variant:
    first, second, teacher = types
    assert first is not None
    tiles = tiles._replace(group=group, k=first.k)
    module: ModuleType = portable
    m, options = tiles.m, {"num_stages": tiles.stages}
    if tiles.warp_specialized:
        from .hopper import kernel as module

        tiles = module.adapt(tiles, has_out, teacher is not None)
        m, options = module.consumer_rows(tiles.warps), {"maxnreg": module.REGISTERS}
    ks = [0 if x is None else x.k for x in types]
    blocks = [
        ([k, m] if form.a_transposed else [m, k], [tiles.n, k] if form.b_transposed else [k, tiles.n]) for k in ks
    ]
    form = form._replace(listed=listed, gathers=gathers)
    constants = {"FIRST": first, "SECOND": second, "TEACHER": teacher, "FORM": form, "TILES": tiles}
    describe = module.descriptor if tiles.tma else portable.pointers
    return _Variant(
        module.tile_matmul, describe, blocks, [m, tiles.n], constants | options | {"num_warps": tiles.warps}
    )


def _type_of(segment: Segment | None, tiles: Tiles) -> SegmentType | None:
    if segment is None:
        return None
    a, b, precision = segment
    return segment_type(b.matrix.dtype, a.parts, b.parts, precision, tiles.k)


def _rows(x: Operand) -> int:
    return x.matrix.shape[0] if x.token is None else x.token.shape[1]


def matmul(
    launch: Launcher,
    form: Form,
    segments: Sequence[Segment],
    extent: Tensor,
    epilogue: Epilogue,
    out: Tensor | None = None,
    teacher: Segment | None = None,
    row_map: Tensor | None = None,
    share_sms: bool = False,
) -> None:
    """Runs `epilogue` on the tiles of the sum of a @ b over one or two `segments`.

    Args:
        extent: Which tiles: the count of live slots, or a work list, which is a matrix.
        out: A 16-bit matrix, to which the matmul stores the epilogue's tiles in the background.
        teacher: A second product, which the epilogue combines with the first.
        row_map: With a work list, the row that the epilogue sees for each row of a.
        share_sms: Makes each tile a CTA of its own, which takes whatever SM a collective leaves free.
    """
    tiles, first, second = launch.tiles, segments[0], segments[1] if len(segments) > 1 else None
    a, b, _ = first
    m, k = (a.columns, _rows(a)) if form.a_transposed else (_rows(a), a.columns)
    n = _rows(b) if form.b_transposed else b.columns
    ctas = ceil_div(m, tiles.m) * ceil_div(n, tiles.n)
    if form.split_k:
        ctas = max(ctas, launch.sms)  # the splits of K are tiles too
    if tiles.persistent and not share_sms:
        ctas = min(ctas, launch.sms)

    tokens = b if form.tokens_along_k else a
    gathers, unpacked, token_count = tokens.token is not None, tokens.unpacked, tokens.token_count
    if gathers and tiles.warp_specialized and teacher is None and row_map is None:
        unpacked, token_count = tokens.matrix, tokens.matrix.shape[0]  # TMA is faster, where nothing is left out
    scales = None if b.scale is None else Scales(a.scale, a.shift, b.scale, a.token)
    teacher_k = 0 if teacher is None else teacher.a.columns
    group = group_for(tiles, n if form.gradient else k + teacher_k, form.gradient, scales is not None)
    types = _type_of(first, tiles), _type_of(second, tiles), _type_of(teacher, tiles)
    kernel, describe, blocks, out_block, constants = _variant(
        form, tiles, group, extent.dim() == 2, gathers, out is not None, *types
    )

    matrices: list[object] = []
    for segment, shapes in zip((first, second, teacher), blocks, strict=True):
        if segment is None:
            matrices += None, None
            continue
        for operand, block in zip(segment, shapes, strict=False):
            x, token = operand.matrix, operand.token  # type: ignore[attr-defined]
            matrices.append(describe(x, block) if token is None else Gathered(x, token, x.shape[1], x.stride(0)))
    launch(
        kernel,
        (ctas,),
        *matrices,
        None if unpacked is None else describe(unpacked, blocks[0][form.tokens_along_k]),
        None if out is None else describe(out, out_block),
        scales,
        row_map,
        extent,
        tokens.first_slot,
        token_count,
        m,
        n,
        k,
        0 if second is None else ceil_div(second.a.columns, tiles.k),
        ceil_div(teacher_k, tiles.k),
        epilogue.args,
        BEFORE=epilogue.before,
        AFTER=epilogue.after,
        PREPARE=epilogue.prepare,
        COMBINE=epilogue.combine,
        **constants,
    )
