"""The Hopper kernel's entry point, which sets the pipeline up and starts the producer and the consumers."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...cards import Tiles
from ..segments import Scales, SegmentType
from ..tile_scheduler import choose_schedule
from ..tiling import Form, work_of
from .consumer import allocate_staging, consume
from .layouts import swizzled
from .pipeline import allocate_pipeline, consumer_rows, producer_warps
from .producer import produce

__all__ = ["REGISTERS", "adapt", "consumer_rows", "descriptor", "tile_matmul"]

REGISTERS = 168  # of a thread at the launch: 65536 over three warpgroups
_LAYOUTS = {size: swizzled(8 * size) for size in (1, 2)}


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Leaves out Triton's slow checks. The driver makes its own when it encodes the descriptor."""


def descriptor(x: Tensor, block: list[int]) -> TensorDescriptor:
    return _Descriptor(x, x.shape, x.stride(), block, _LAYOUTS[x.itemsize])


def adapt(tiles: Tiles, has_out: bool, has_teacher: bool) -> Tiles:
    if has_teacher:  # one consumer, since each has its own copy of the code, and two overflow the instruction cache
        return tiles._replace(warps=8)
    return tiles if has_out else tiles._replace(stages=tiles.stages + 1)  # in the place of the buffer that stages `out`


@gluon.jit(do_not_specialize=["first_slot", "token_count", "m", "n", "k", "second_steps", "teacher_steps"])
def tile_matmul(
    a: gl.base_value,
    b: gl.base_value,
    second_a: gl.base_value,
    second_b: tma.tensor_descriptor,
    teacher_a: gl.base_value,
    teacher_b: tma.tensor_descriptor,
    unpacked: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    scales: Scales,
    row_map: gl.tensor,
    extent: gl.tensor,
    first_slot: gl.int32,
    token_count: gl.int32,
    m: gl.int32,
    n: gl.int32,
    k: gl.int32,
    second_steps: gl.int32,
    teacher_steps: gl.int32,
    args: gl.tuple,
    BEFORE: gl.constexpr,
    AFTER: gl.constexpr,
    PREPARE: gl.constexpr,
    COMBINE: gl.constexpr,
    FIRST: SegmentType,
    SECOND: SegmentType,
    TEACHER: SegmentType,
    FORM: Form,
    TILES: Tiles,
) -> None:
    live = gl.load(extent)
    work = work_of(extent, live - first_slot, m, n, k, second_steps, teacher_steps, FORM, TILES)
    # Were this in the producer, ptxas would take the warps for divergent, and their loops would be 3% slower.
    schedule = choose_schedule(work, FORM)
    pipeline = allocate_pipeline(FIRST, FORM, TILES)
    staging = allocate_staging(out, pipeline, TEACHER, TILES)
    in_place = (live == token_count) & (work.listed == 0)
    # Triton keeps constants only in a tuple that is written out where it is used.
    # fmt: off
    if TILES.warps == 8:
        gl.warp_specialize(
            [
                (consume, (out, staging, scales, row_map, args, pipeline, work, 0,
                           BEFORE, AFTER, PREPARE, COMBINE, FIRST, SECOND, TEACHER, FORM, TILES)),
                (produce, (a, b, second_a, second_b, teacher_a, teacher_b, unpacked, in_place, pipeline, work, schedule,
                           FIRST, SECOND, TEACHER, FORM, TILES)),
            ],
            worker_num_warps=[producer_warps(FORM.gathers)],
            worker_num_regs=[40],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (out, staging, scales, row_map, args, pipeline, work, 0,
                           BEFORE, AFTER, PREPARE, COMBINE, FIRST, SECOND, TEACHER, FORM, TILES)),
                (consume, (out, staging, scales, row_map, args, pipeline, work, 1,
                           BEFORE, AFTER, PREPARE, COMBINE, FIRST, SECOND, TEACHER, FORM, TILES)),
                (produce, (a, b, second_a, second_b, teacher_a, teacher_b, unpacked, in_place, pipeline, work, schedule,
                           FIRST, SECOND, TEACHER, FORM, TILES)),
            ],
            worker_num_warps=[4, producer_warps(FORM.gathers)],
            worker_num_regs=[232, 40],
        )
    # fmt: on
