"""Get the adapter into every process that trains, and verl's engines into no other.

verl imports `external_lib` wherever it builds a model config, rollout servers and agent workers too. So each
engine is patched when verl itself imports it, and not before.
"""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from logitless.ops.warn import warn_fallback

from . import _fsdp, _megatron
from ._host import VERL

# The adapter of each engine, by the names that verl's configs have for it.
_ADAPTERS = {"fsdp": _fsdp, "fsdp2": _fsdp, "megatron": _megatron}
# Why an engine could not be patched. verl imports all its engines, so only a job that builds that one is refused.
_refusals: dict[ModuleType, RuntimeError] = {}


def activate() -> None:
    """Pickled configs name this function, so it must keep its name and its module."""
    spec = importlib.util.find_spec("verl")
    if spec is None or spec.origin is None:
        return  # linear_cross_entropy works without verl
    _after_import("verl.workers.engine.base", _check_new_engines)
    _after_import("verl.workers.config.model", _travel_with_config)
    for adapter in (_fsdp, _megatron):
        with _refused_later(adapter):
            _after_import(adapter.ENGINE_MODULE, _refused_later(adapter)(adapter.patch_engine))


def _after_import(name: str, patch: Callable[[ModuleType], None]) -> None:
    verl: Any = importlib.util.find_spec("verl")
    if name in sys.modules:
        patch(sys.modules[name])
    elif Path(verl.origin).parents[1].joinpath(*name.split(".")).with_suffix(".py").exists():
        sys.meta_path.insert(0, _AfterImport(name, patch))
    else:
        raise VERL.unsupported(f"it needs the module {name}")


@contextmanager
def _refused_later(adapter: ModuleType) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        _refusals[adapter] = error


def _check_new_engines(module: ModuleType) -> None:
    VERL.require(module, "EngineRegistry")
    VERL.require(module.EngineRegistry, "new", "model_type", "backend")
    stock_new = module.EngineRegistry.new

    @functools.wraps(stock_new)
    def new(model_type: str, backend: str, *args: Any, **kwargs: Any) -> Any:
        if model_type == "language_model":
            if backend not in _ADAPTERS:
                warn_fallback(f"logitless leaves verl's {backend} engine as it is: it serves {', '.join(_ADAPTERS)}")
            elif _ADAPTERS[backend] in _refusals:
                raise _refusals[_ADAPTERS[backend]]
        return stock_new(model_type, backend, *args, **kwargs)

    module.EngineRegistry.new = staticmethod(new)


def _travel_with_config(module: ModuleType) -> None:
    """The Ray SFT trainer builds its config in the driver; its workers unpickle it, which imports nothing."""
    VERL.require(module, "HFModelConfig")
    # A function is pickled by name, so whoever loads this state imports the adapter.
    module.HFModelConfig.__getstate__ = lambda config: vars(config) | {"_logitless": activate}


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls `patch(module)` each time the named module has been executed."""

    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self.name, self.patch = name, patch

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self.name:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            self.patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec
