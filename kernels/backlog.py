"""Lets the kernels of a pass compile at the same time. This file needs no Triton.

A launch whose kernel is not compiled yet waits in the *backlog*. So do all launches after it, while the pass goes on to
find its next kernels. Before any torch function that could touch their memory, and at the latest when the pass ends,
the kernels compile in threads and the launches run in their order. A pass whose kernels are compiled has no backlog.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# The torch functions that read and write no existing element. `__get__` stands for properties, such as the shape.
_PROPERTIES = {"__get__", "__len__", "data_ptr", "dim", "get_device", "is_contiguous", "numel", "stride"}
_NEW_TENSORS_AND_VIEWS = {"new_empty", "zeros", "zeros_like", "detach", "split", "unbind", "unsqueeze", "view"}


def _touches_no_element(function: Any, args: tuple) -> bool:
    name = getattr(function, "__name__", None)
    if name == "__getitem__":
        return all(type(x) in (int, slice) for x in (args[1] if type(args[1]) is tuple else args[1:]))
    return name in _PROPERTIES or name in _NEW_TENSORS_AND_VIEWS


def _in_threads(compilations: Iterable[Callable[[], None]]) -> None:
    """If one fails, or no thread can start, its launch compiles the kernel and raises any error."""
    # Triton swaps the warning filters while it compiles, and its threads would leave them mixed up.
    with warnings.catch_warnings(), contextlib.suppress(RuntimeError), ThreadPoolExecutor() as threads:
        for compilation in compilations:
            threads.submit(compilation)


class _Backlog(TorchFunctionMode):
    def __init__(self) -> None:
        self.compilations: dict[Hashable, Callable[[], None]] = {}
        self.launches: list[Callable[[], None]] = []

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if not _touches_no_element(function, args):
            self.run()
        return function(*args, **(kwargs or {}))

    def run(self) -> None:
        launches, self.launches = self.launches, []
        if self.compilations:
            _in_threads(self.compilations.values())
            self.compilations = {}
        for launch in launches:
            launch()


class _Pass(threading.local):
    cleanup: contextlib.ExitStack | None = None  # None outside a pass
    backlog: _Backlog | None = None


_pass = _Pass()


@contextlib.contextmanager
def compiling_together() -> Iterator[None]:
    """Marks a pass. It may reach its tensors' memory only through torch functions and `launcher.launch`."""
    assert _pass.cleanup is None, "passes do not nest"
    with contextlib.ExitStack() as _pass.cleanup:
        try:
            yield
            run_backlog()
        finally:
            _pass.cleanup = _pass.backlog = None


def has_backlog() -> bool:
    return _pass.backlog is not None and bool(_pass.backlog.launches)


def run_backlog() -> None:
    if _pass.backlog is not None:
        _pass.backlog.run()


def launch_later(launch: Callable[[], None], kernel: Hashable, compile_kernel: Callable[[], None] | None) -> None:
    """Outside a pass, or where torch functions cannot be watched, it launches at once."""
    if _pass.cleanup is not None and _pass.backlog is None:
        _pass.backlog = _pass.cleanup.enter_context(_Backlog())
    backlog = _pass.backlog
    if backlog is None or not torch._C._is_torch_function_mode_enabled():
        run_backlog()
        launch()
        return
    if compile_kernel is not None:
        backlog.compilations[kernel] = compile_kernel
    backlog.launches.append(launch)
