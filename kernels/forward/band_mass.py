"""Sums the tiles' probability mass over bands of the vocabulary, for the sparse backward to choose from."""

import triton
import triton.language as tl
from torch import Tensor

from ..constants import ceil_div
from ..launcher import Launcher
from ..numerics import ABSENT
from ..packing import Slots
from ..statistics import PartialSums, rows_of
from .reduction import TileSums


@triton.jit(do_not_specialize=["first_slot", "n", "tile_count", "tiles_per_band"])
def _sum_bands(
    tile_sums: TileSums,
    shard_sums: tl.tensor,
    slots: Slots,
    band_mass: tl.tensor,
    first_slot: tl.int32,
    n: tl.int64,
    tile_count: tl.int32,
    tiles_per_band: tl.int32,
    stride: int,
    ROW_OF: PartialSums,
    BLOCK: tl.constexpr,
) -> None:
    band, slot = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = (slot < stride) & (first_slot + slot < tl.load(slots.live_count))
    token = tl.load(slots.token + first_slot + slot, mask=live, other=0)
    rate = tl.load(slots.rate + first_slot + slot, mask=live, other=0)
    maximum = tl.load(shard_sums + ROW_OF.m * n + token, mask=live, other=0)
    mass = tl.zeros([BLOCK], tl.float32)
    for tile in range(band * tiles_per_band, tl.minimum((band + 1) * tiles_per_band, tile_count)):
        at = tl.cast(tile, tl.int64) * stride + slot
        weight = tl.exp2((tl.load(tile_sums.m + at, mask=live, other=ABSENT) - maximum) * rate)
        mass += weight * tl.load(tile_sums.s + at, mask=live, other=0)
    tl.store(band_mass + band * n + token, mass, mask=live)


def sum_bands(
    launch: Launcher,
    tile_sums: TileSums,
    shard_sums: Tensor,
    slots: Slots,
    chunk: slice,
    tiles_per_band: int,
    band_mass: Tensor,
) -> None:
    """Fills `band_mass`, [bands, N], for the tokens in a `chunk` of the slots, with each band's part of s."""
    tile_count, stride = tile_sums.m.shape
    bands, n = band_mass.shape
    launch(
        _sum_bands,
        (ceil_div(chunk.stop - chunk.start, 512), bands),
        tile_sums,
        shard_sums,
        slots,
        band_mass,
        chunk.start,
        n,
        tile_count,
        tiles_per_band,
        stride,
        ROW_OF=rows_of(PartialSums),
        BLOCK=512,
    )
