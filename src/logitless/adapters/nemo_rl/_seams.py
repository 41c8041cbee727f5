"""Refuses a NeMo-RL that lacks something the adapter hooks into."""

import inspect
from types import ModuleType

import nemo_rl


def require(module: ModuleType, name: str, *parameters: str) -> None:
    found = getattr(module, name, None)
    if found is None or parameters and not set(parameters) <= inspect.signature(found).parameters.keys():
        raise unsupported(f"it has no {module.__name__}.{name}({', '.join(parameters)})")


def unsupported(reason: str) -> RuntimeError:
    return RuntimeError(
        f"logitless does not support this NeMo-RL ({nemo_rl.__version__}): {reason}. "
        "Use a version that docs/nemo-rl.md names, or run without the adapter"
    )
