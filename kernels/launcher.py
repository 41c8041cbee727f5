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

from .backlog import has_backlog, launch_later, run_backlog
from .matmul.tiles import INTERPRETED, IS_TESTED_RELEASE

# The key must tell apart all that Triton does. On AMD cards that would include the size of each tensor's storage.
REMEMBERS = IS_TESTED_RELEASE and not INTERPRETED and not torch.version.hip

_variants: dict[tuple, tuple[Any, list[Any]]] = {}


def add_to_key(key: list[Any], args: tuple) -> None:
    """Adds what Triton looks at in each argument when it chooses a variant."""
    for x in args:
        kind = type(x)
        if x is None or kind is float:
            key.append(kind)
        elif kind is int:
            key += x == 1, x % 16 == 0, -(2**31) <= x < 2**31
        elif isinstance(x, tuple):
            key.append(kind)
            add_to_key(key, x)
        elif isinstance(x, Tensor):
            key += x.dtype, x.data_ptr() % 16 == 0
        elif kind is tl.constexpr:
            key += kind, x.value
        else:  # a tensor descriptor
            key += kind, x.base.dtype, *x.block_shape


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """`kernel[grid](*args, **constants)`. All compile-time arguments come last, and by name.

    A constant that is a named tuple becomes a tuple of constants.
    """
    hook = triton.knobs.runtime.launch_enter_hook  # Triton's profiler sets it
    if not REMEMBERS or getattr(hook, "calls", hook):
        run_backlog()
        _through_triton(kernel, grid, args, constants)
        return
    device = torch._C._cuda_getDevice()
    parts = [kernel.fn, device, *constants.items()]
    add_to_key(parts, args)
    key = tuple(parts)
    variant = _variants.get(key)
    if variant is not None and not has_backlog():
        compiled, trailing = variant
        x, y, z, *_ = *grid, 1, 1
        stream = torch._C._cuda_getCurrentRawStream(device)
        compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, None, None, None, *args, *trailing)
    else:
        _launch_in_turn(kernel, grid, args, constants, key)


def _launch_in_turn(kernel: Any, grid: tuple[int, ...], args: tuple, constants: dict[str, Any], key: tuple) -> None:
    """Through the backlog. It also remembers the variant."""
    assert not any(parameter.is_constexpr for parameter in kernel.params[: len(args)])
    stream = torch.cuda.current_stream()
    driver = triton.runtime.driver.active  # starts it, which several threads must not do at once
    # Triton names a kernel's cached files by a hash that depends on which functions it has hashed before. Threads would
    # vary that order, and the next process would compile again. `key` has hashed the epilogues.
    hash(kernel)

    def compile_kernel() -> None:
        with torch.cuda.device(stream.device):
            compiled = _through_triton(kernel, grid, args, constants, warmup=True)
        # Triton 3.6 runs a C compiler for each launcher, and keeps the result.
        driver.launcher_cls(compiled.src, compiled.metadata)

    def launch_now() -> None:
        trailing = [_static(constants[name]) for name in kernel.arg_names[len(args) :]]
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            _variants[key] = _through_triton(kernel, grid, args, constants), trailing

    launch_later(launch_now, key, None if key in _variants else compile_kernel)


def _through_triton(
    kernel: Any, grid: tuple[int, ...], args: tuple, constants: dict[str, Any], warmup: bool = False
) -> Any:
    """With `warmup` it only compiles."""
    static = {name: _static(x) for name, x in constants.items()}
    # Fused multiply-adds are no longer the default from Triton 3.10 on.
    return kernel.run(*args, **static, grid=grid, warmup=warmup, enable_fp_fusion=True)


@functools.lru_cache(maxsize=None, typed=True)
def _static(constant: Any) -> Any:
    return type(constant)(*map(tl.constexpr, constant)) if isinstance(constant, tuple) else constant
