"""The tile matmul for Hopper, in Gluon, with warps that `load` and eight that `multiply`.

The loader takes the tiles, fills a `ring` of shared-memory stages, and runs ahead across tile boundaries. The eight
warps form two *teams*, each with half of a tile's rows and its own pace, so one can use the tensor cores while the
other is in its epilogue. With a teacher they are one team.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..schedule import Form, plan
from ..tiles import Tiles
from ..turns import agree_on_way
from .load import load
from .multiply import allocate_staging, multiply
from .ring import OPERAND_LAYOUT, allocate_ring, loader_warps, team_rows

__all__ = ["REGISTERS", "adapt", "describe", "team_rows", "tile_matmul"]

REGISTERS = 168  # of a thread at the launch: 65536 over three warp groups


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Leaves out Triton's slow checks. The driver makes its own when it encodes the descriptor."""


def adapt(tiles: Tiles, has_out: bool, has_teacher: bool) -> Tiles:
    if has_teacher:  # one team, since each has its own copy of the code, and two would overflow the instruction cache
        return tiles._replace(warps=8)
    return tiles if has_out else tiles._replace(stages=tiles.stages + 1)  # in the place of the buffer that stages `out`


def describe(x: Tensor, block: list[int], tiles: Tiles) -> Any:
    return _Descriptor(x, x.shape, x.stride(), block, OPERAND_LAYOUT)


@gluon.jit(do_not_specialize=["first_slot", "token_count", "m", "n", "k", "teacher_k"])
def tile_matmul(
    a: gl.base_value,
    b: gl.base_value,
    unpacked: tma.tensor_descriptor,
    teacher_a: gl.base_value,
    teacher_b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    extent: gl.tensor,
    first_slot: gl.int32,
    token_count: gl.int32,
    m: gl.int32,
    n: gl.int32,
    k: gl.int32,
    teacher_k: gl.int32,
    args: gl.tuple,
    BEFORE: gl.constexpr,
    AFTER: gl.constexpr,
    PREPARE: gl.constexpr,
    COMBINE: gl.constexpr,
    FORM: Form,
    TILES: Tiles,
) -> None:
    live = gl.load(extent)
    work = plan(extent, live - first_slot, m, n, k, teacher_k, FORM, TILES)
    # Were this in the loader, ptxas would take the warps for divergent, and their loops would be 3% slower.
    way = agree_on_way(work, FORM)
    ring = allocate_ring(a.dtype if FORM.tokens_along_k else b.dtype, FORM, TILES)
    staging = allocate_staging(out, ring, COMBINE, TILES)
    in_place = (live == token_count) & (work.listed == 0)
    if TILES.warps == 8:
        gl.warp_specialize(
            [
                (multiply, (out, staging, args, ring, work, 0, BEFORE, AFTER, PREPARE, COMBINE, FORM, TILES)),
                (load, (a, b, unpacked, in_place, teacher_a, teacher_b, ring, work, way, FORM, TILES)),
            ],
            worker_num_warps=[loader_warps(FORM.gathers)],
            worker_num_regs=[40],
        )
    else:
        gl.warp_specialize(
            [
                (multiply, (out, staging, args, ring, work, 0, BEFORE, AFTER, PREPARE, COMBINE, FORM, TILES)),
                (multiply, (out, staging, args, ring, work, 1, BEFORE, AFTER, PREPARE, COMBINE, FORM, TILES)),
                (load, (a, b, unpacked, in_place, teacher_a, teacher_b, ring, work, way, FORM, TILES)),
            ],
            worker_num_warps=[4, loader_warps(FORM.gathers)],
            worker_num_regs=[232, 40],
        )
