"""Launches the kernels of a pass with little Python, and compiles them at the same time.

On each launch Triton works out which compiled variant the arguments need, which takes longer than a small kernel runs.
But a plan fixes all that Triton specializes on. So its first run records the compiled kernels in their order, and later
runs start those directly.

That asks three things of the code that launches: it branches only on the plan, every pointer is `aligned`, and an
integer that follows the token count is in `do_not_specialize` or is a multiple of 16. The tests check each launch.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel

from .cards import Card, is_interpreted

# The releases whose compiled kernels are started as below. On AMD cards Triton also specializes on the size of each
# tensor's storage, which a plan does not fix.
REPLAYS = triton.__version__.startswith(("3.5.", "3.6.", "3.7.", "3.8.", "3.9.")) and not (
    is_interpreted() or torch.version.hip
)


class Launch(NamedTuple):
    kernel: triton.JITFunction
    compiled: CompiledKernel
    constants: tuple[object, ...]  # the arguments that were given by name, in the kernel's order


class Launcher:
    """Call it as `launch(kernel, grid, *args, **constants)`. The grid has one or two sizes, and all compile-time
    arguments come last, and by name.

    It appends to an empty `record`, and replays a full one.
    """

    def __init__(self, card: Card, record: list[Launch], device: int = -1, compile_only: bool = False) -> None:
        self.sms, self.tiles, self.record, self._compile_only = card.sms, card.tiles, record, compile_only
        hook = triton.knobs.runtime.launch_enter_hook if record else None  # a profiler's, which only Triton calls
        self._replay = iter(record) if record and not getattr(hook, "calls", hook) else None
        self._records = compile_only or (REPLAYS and not record)
        self._stream = None if self._replay is None else triton.runtime.driver.active.get_current_stream(device)

    def __call__(self, kernel: triton.JITFunction, grid: tuple[int, ...], *args: object, **constants: Any) -> None:
        if self._replay is not None:
            expected, compiled, trailing = next(self._replay)
            assert kernel is expected, "a plan's launches must not change"
            start = (
                grid[0],
                grid[1] if len(grid) > 1 else 1,
                1,
                self._stream,
                compiled.function,
                compiled.packed_metadata,
            )
            compiled.run(*start, None, None, None, *args, *trailing)
            return
        static = {name: _static(x) for name, x in constants.items()}
        # Fused multiply-adds are no longer the default from Triton 3.10 on.
        compiled = kernel.run(*args, **static, grid=grid, warmup=self._compile_only, enable_fp_fusion=True)
        if self._records:
            self.record.append(Launch(kernel, compiled, tuple(static[name] for name in kernel.arg_names[len(args) :])))


@functools.lru_cache(maxsize=None, typed=True)
def _static(constant: Any) -> object:
    """A named tuple becomes a tuple of constants."""
    return type(constant)(*map(tl.constexpr, constant)) if isinstance(constant, tuple) else constant


def compile_together(card: Card, device: int, rehearse: Callable[[Launcher], object]) -> None:
    """Compiles the kernels that `rehearse` launches, in threads. It should run the pass on meta tensors.

    This only saves time. If anything fails, the real launches compile their kernels and raise any error.
    """

    def rehearse_and_compile() -> None:
        launch, driver = Launcher(card, [], compile_only=True), triton.runtime.driver.active
        with ThreadPoolExecutor() as threads, torch.cuda.device(device):
            with triton.AsyncCompileMode(threads):
                rehearse(launch)
            # Up to Triton 3.6 each kernel also needs a launcher from the C compiler, which is kept on disk.
            for compiled in {x.compiled.result() for x in launch.record if hasattr(x.compiled, "result")}:
                threads.submit(driver.launcher_cls, compiled.src, compiled.metadata)

    # In a thread of its own, the rehearsal is hidden from the caller's dispatch modes, and an interrupt cannot leave
    # AsyncCompileMode on. Triton swaps the warning filters while it compiles, and threads would leave them mixed up.
    with warnings.catch_warnings(), contextlib.suppress(Exception), ThreadPoolExecutor(1) as thread:
        thread.submit(rehearse_and_compile).result()
