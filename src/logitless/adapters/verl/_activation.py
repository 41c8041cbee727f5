"""Get the adapter into every process that trains, and Megatron into no other.

verl imports `external_lib` wherever it builds a model config, rollout servers and agent workers too. So the
engine is patched when verl itself imports it, and not before.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ._engine import missing_seam, patch_engine

_ENGINE = "verl.workers.engine.megatron.transformer_impl"
_CONFIG = "verl.workers.config.model"


def activate() -> None:
    spec = importlib.util.find_spec("verl")
    if spec is None or spec.origin is None:
        return  # linear_cross_entropy works without verl
    for name, patch in ((_ENGINE, patch_engine), (_CONFIG, _travel_with_config)):
        if name in sys.modules:
            patch(sys.modules[name])
        elif Path(spec.origin).parents[1].joinpath(*name.split(".")).with_suffix(".py").exists():
            sys.meta_path.insert(0, _AfterImport(name, patch))
        else:
            raise missing_seam(f"the module {name}")


def _travel_with_config(module: ModuleType) -> None:
    """The Ray SFT trainer builds its config in the driver; its workers unpickle it, which imports nothing."""
    if not hasattr(module, "HFModelConfig"):
        raise missing_seam(f"{_CONFIG}.HFModelConfig")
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
