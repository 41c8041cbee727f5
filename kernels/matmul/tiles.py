"""Tile sizes for each kind of card. Nothing is searched at run time."""

import functools
from typing import NamedTuple

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

# These releases get the kernel of hopper/ and the quick launches of launcher.py. Gluon places barriers differently
# in each, so add a release only once the GPU tests and racecheck have passed on it.
IS_TESTED_RELEASE: bool = triton.__version__.startswith(("3.6.", "3.9."))


class Target(NamedTuple):
    backend: str  # "cuda", "hip" or "interpreter"
    arch: int | str  # 90, "gfx942"
    processors: int


class Tiles(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    tma: bool = False  # operands are tensor descriptors, not pointers
    persistent: bool = False  # one block per processor, which loops over tiles
    warp_specialized: bool = False  # the kernel of hopper/, where `warps` are those of one team
    precision: str = "ieee"  # of fp32 operands
    group: int = 16  # tile rows that stay together, so that both operands are reused from L2
    narrow_h: int = 0  # up to this H, `group_for` gives other groups
    pieces: int = 1  # into which a tile is cut while an epilogue combines two products, so that it fits the registers
    shrinkage: float = 0.0  # the mean relative loss of a product, for each element of K; measured


@functools.cache
def target_of(device: torch.device) -> Target:
    if INTERPRETED:
        return Target("interpreter", 0, 2)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target("hip", properties.gcnArchName.split(":")[0], properties.multi_processor_count)
    return Target("cuda", properties.major * 10 + properties.minor, properties.multi_processor_count)


def unsupported_reason(device: torch.device) -> str | None:
    if device.type != "cuda" and not (INTERPRETED and device.type == "cpu"):
        return f"the tensors are on {device}, and the kernels need a GPU (or TRITON_INTERPRET=1 on a CPU)"
    target = target_of(device)
    if target.backend == "cuda" and int(target.arch) < 80:
        return f"the kernels need compute capability 8.0 or later, and this card has {int(target.arch) / 10}"
    return None


@functools.cache
def tiles_for(target: Target, dtype: torch.dtype, tf32: bool = False) -> Tiles:
    if target.backend == "interpreter":  # descriptors for 16 bits and pointers for 32, so that both are tested
        tma = dtype.itemsize == 2
        return Tiles(128, 256, 64, warps=4, stages=1, tma=tma, persistent=True, group=2, narrow_h=256, pieces=2)
    if dtype == torch.float32:
        precision = "tf32" if tf32 and target.backend == "cuda" else "ieee"
        return Tiles(64, 128, 32, warps=8, stages=2, precision=precision)
    if target.backend == "hip":
        return Tiles(128, 128, 64, warps=8, stages=2)
    if target.arch == 90:
        tiles = Tiles(128, 256, 64, warps=8, stages=3, tma=True, persistent=True, narrow_h=1024, shrinkage=0.97e-9)
        return tiles._replace(warp_specialized=True, warps=4, pieces=8) if IS_TESTED_RELEASE else tiles
    if target.arch in (100, 103):
        return Tiles(128, 256, 64, warps=8, stages=3, tma=True, persistent=True)
    return Tiles(128, 128, 64, warps=8, stages=3)  # fits the 99 KiB of consumer cards


def group_for(tiles: Tiles, h: int, gradient: bool = False) -> int:
    """The tile rows that stay together, in a product of logits or of a gradient. For two heads, `h` is their sum."""
    if h > tiles.narrow_h:
        return tiles.group
    # L2 has room for twice the hidden states, so the weight is read half as often. A gradient's wave spans whole rows
    # of tiles anyway, and a group that two waves shared would have its part of the slab read twice.
    return 1 if gradient else 2 * tiles.group
