"""What the plan needs to know of a card: its SMs and its tile sizes. Nothing is searched at run time.

This file imports without Triton.
"""

import functools
import importlib
from typing import NamedTuple

import torch

# These releases get the Gluon kernel of matmul/hopper/. Gluon places barriers differently in each, so add a release
# only once the GPU tests and racecheck have passed on it.
_GLUON_RELEASES = ("3.6.", "3.9.")


class Tiles(NamedTuple):
    """The tile matmul's configuration."""

    m: int
    n: int
    k: int  # of one pipeline step, in 16-bit elements
    warps: int
    stages: int
    tma: bool = False  # operands are tensor descriptors, not pointers
    persistent: bool = False  # one CTA for each SM, which loops over tiles
    warp_specialized: bool = False  # the kernel of matmul/hopper/, where `warps` are those of one consumer
    group: int = 16  # rows of tiles that run together, so that both operands are reused from L2
    narrow_h: int = 0  # up to this H, `group_for` gives other groups
    pieces: int = 1  # into which a tile is cut while an epilogue combines two products, so that it fits the registers
    shrinkage: float = 0.0  # the mean relative loss of a product, for each element of K; measured


class Card(NamedTuple):
    sms: int
    tiles: Tiles
    fast_int8: bool  # whether its int8 matmul is twice as fast as the 16-bit one


def is_interpreted() -> bool:
    import triton

    return triton.knobs.runtime.interpret


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can."""
    try:
        interpreted = is_interpreted()
        if device.type != "cuda" and not (interpreted and device.type == "cpu"):
            return f"the tensors are on {device}, and the kernels need a GPU (or TRITON_INTERPRET=1 on a CPU)"
        importlib.import_module(".matmul.launch", __package__)
    except (ImportError, AttributeError) as error:
        return f"Triton does not import ({error})"
    if not (interpreted or torch.version.hip) and (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return f"the kernels need compute capability 8.0 or later, and this card has {capability[0]}.{capability[1]}"
    return None


@functools.cache
def card_of(device: torch.device, dtype: torch.dtype) -> Card:
    if is_interpreted():  # descriptors for 16 bits and pointers for 32, so that the tests cover both
        tiles = Tiles(128, 256, 64, warps=4, stages=1, tma=dtype.itemsize == 2, persistent=True, group=2)
        return Card(2, tiles._replace(narrow_h=256, pieces=2), fast_int8=True)
    properties = torch.cuda.get_device_properties(device)
    arch = None if torch.version.hip else properties.major * 10 + properties.minor
    return card_for(arch, properties.multi_processor_count)


def card_for(arch: int | None, sms: int) -> Card:
    """`arch` is NVIDIA's compute capability, such as 90, or None for an AMD card."""
    if arch is None:
        return Card(sms, Tiles(128, 128, 64, warps=8, stages=2), fast_int8=False)
    tiles = Tiles(128, 128, 64, warps=8, stages=3)  # fits the 99 KiB of consumer cards
    if arch in (90, 100, 103):
        tiles = Tiles(128, 256, 64, warps=8, stages=3, tma=True, persistent=True)
    if arch == 90:
        tiles = tiles._replace(narrow_h=1024, shrinkage=0.97e-9)
        if has_tested_gluon():
            tiles = tiles._replace(warp_specialized=True, warps=4, pieces=8)
    return Card(sms, tiles, fast_int8=arch <= 90)


def has_tested_gluon() -> bool:
    """A build from git has a release's `__version__` too, but not its distribution's, which ends in +git<hash>."""
    from importlib import metadata

    import triton

    try:
        if metadata.version("triton") != triton.__version__ or not triton.__version__.startswith(_GLUON_RELEASES):
            return False
        importlib.import_module(".matmul.hopper.kernel", __package__)
    except (ImportError, AttributeError):
        return False
    return True


def group_for(tiles: Tiles, h: int, gradient: bool, int8: bool) -> int:
    """The rows of tiles that run together, in a product of logits or of a gradient. For two heads, `h` is their sum."""
    if h > tiles.narrow_h and not int8:
        return tiles.group
    # L2 has room for twice the hidden states, so the weight is read half as often. A gradient's wave spans whole rows
    # of tiles anyway, and a group that two waves shared would have its part of the slab read twice.
    return 1 if gradient else 2 * tiles.group
