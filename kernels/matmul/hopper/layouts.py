"""How the Hopper kernel's tiles lie in shared memory and in registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..tiling import Tile

# Straight from the accumulator's layout, a store would fill only 16 or 32 bytes of each cache line.
WIDE = gl.constexpr(gl.BlockedLayout([1, 4], threads_per_warp=[4, 8], warps_per_cta=[4, 1], order=[1, 0]))


@gluon.constexpr_function
def swizzled(bits: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=bits, rank=2)


@gluon.constexpr_function
def accumulator(columns: int, warps: int, operand_bits: int) -> gl.NVMMADistributedLayout:
    """Triton 3.6 refuses an int8 instruction that is 256 wide. Two of 128 leave each element in the same register."""
    width = min(columns, 128) if operand_bits == 8 else columns
    return gl.NVMMADistributedLayout([3, 0], warps_per_cta=[warps, 1], instr_shape=[16, width, 256 // operand_bits])


@gluon.constexpr_function
def gathering(bits: int) -> gl.BlockedLayout:
    """A thread copies 16 bytes at a time, and eight threads a cache line."""
    return gl.BlockedLayout([1, 128 // bits], threads_per_warp=[4, 8], warps_per_cta=[4, 1], order=[1, 0])


@gluon.constexpr_function
def vector(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], threads_per_warp=[32], warps_per_cta=[warps], order=[0])


@gluon.constexpr_function
def _runs_of_four(rows: int, columns: int) -> gl.DistributedLinearLayout:
    """The tensor cores' layout, once each thread has traded half of its pairs of columns with its neighbour.

    Each warp has 16 rows, and there are at least 16 columns.
    """
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0], *([0, 16 << i] for i in range((columns // 32).bit_length()))],
        lane_bases=[[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16 << i, 0] for i in range((rows // 32).bit_length())],
        block_bases=[],
        shape=[rows, columns],
    )


@gluon.jit
def in_runs_of_four(tile: Tile, x: gl.tensor) -> gl.tuple:
    """With a thread's own two adjacent columns it takes twice the stores, and in 16 bits each fills half a sector."""
    LAYOUT: gl.constexpr = _runs_of_four(x.shape[0], x.shape[1])
    rows = gl.convert_layout(tile.rows, gl.SliceLayout(1, LAYOUT))
    columns = tile.first_column + gl.arange(0, x.shape[1], gl.SliceLayout(0, LAYOUT))
    return Tile(rows, columns, tile.first_column, tile.m, tile.n), gl.convert_layout(x, LAYOUT)
