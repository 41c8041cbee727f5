"""Launches a Triton kernel with little Python.

On each launch Triton works out again which compiled variant the arguments need, and that takes longer than a small
kernel runs. So the variant that it chose is remembered here, under a key that is quicker to make.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .matmul.tiles import INTERPRETED, IS_TESTED_RELEASE

# `kind_of` must tell apart all that Triton does. On AMD cards that includes the size of each tensor's storage.
REMEMBERS = IS_TESTED_RELEASE and not INTERPRETED and not torch.version.hip

_variants: dict[tuple, tuple[Any, list[Any]]] = {}


def kind_of(x: Any) -> Any:
    """What Triton looks at in an argument when it chooses a variant."""
    kind = type(x)
    if kind is int:
        return x == 1, x % 16 == 0, x.bit_length() if not -(2**31) <= x < 2**31 else 0
    if x is None or kind is float:
        return kind
    if isinstance(x, tuple):
        return kind, *map(kind_of, x)
    if isinstance(x, Tensor):
        return x.dtype, x.data_ptr() % 16 == 0
    return kind, x.base.dtype, *x.block_shape  # a tensor descriptor


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """`kernel[grid](*args, **constants)`. All compile-time arguments come last, and by name.

    A constant that is a named tuple becomes a tuple of constants.
    """
    if not REMEMBERS:
        _through_triton(kernel, grid, args, constants)
        return
    key = kernel.fn, triton.runtime.driver.active.get_current_device(), *map(kind_of, args), *constants.items()
    if variant := _variants.get(key):
        compiled, trailing = variant
        compiled[(*grid, 1, 1)](*args, *trailing)
        return
    assert not any(parameter.is_constexpr for parameter in kernel.params[: len(args)])
    trailing = [_static(constants[name]) for name in kernel.arg_names[len(args) :]]
    _variants[key] = _through_triton(kernel, grid, args, constants), trailing


def _through_triton(kernel: Any, grid: tuple[int, ...], args: tuple, constants: dict[str, Any]) -> Any:
    # Fused multiply-adds are no longer the default from Triton 3.10 on.
    return kernel[grid](*args, **{name: _static(x) for name, x in constants.items()}, enable_fp_fusion=True)


@functools.lru_cache(maxsize=None, typed=True)
def _static(constant: Any) -> Any:
    return type(constant)(*map(tl.constexpr, constant)) if isinstance(constant, tuple) else constant
