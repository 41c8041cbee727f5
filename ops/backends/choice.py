"""Chooses between the Triton kernels and plain PyTorch."""

import functools
from typing import cast

import torch

from ..core.types import Backend, Options
from ..warn import warn_fallback
from . import unfused


def get_backend(options: Options) -> Backend:
    if not options.fused:
        return cast(Backend, unfused)
    from . import fused  # it imports Triton, which may be missing

    return cast(Backend, fused)


def use_fused(backend: str, device: torch.device) -> bool:
    if backend == "unfused":
        return False
    obstacle = _obstacle(device)
    if obstacle is None:
        return True
    if backend == "fused":
        raise RuntimeError(f"backend='fused' cannot run: {obstacle}. Use backend='auto' or 'unfused'.")
    if device.type != "cpu":
        warn_fallback(f"logitless is using its slower, unfused backend: {obstacle}.")
    return False


# What torch.compiler.assume_constant_result sets; calling it would import the compiler along with logitless.
use_fused._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can."""
    try:
        from ...kernels.matmul.tiles import unsupported_reason
    except ImportError as error:
        return f"Triton does not import ({error})"
    return unsupported_reason(device)
