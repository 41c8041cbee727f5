"""Refuses a version of a host that lacks a seam: a function or attribute that an adapter hooks into."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Host:
    name: str  # as its users write it
    module: str  # the top-level module, which has `__version__`
    advice: str  # what to do about an unsupported version

    def require(self, owner: Any, name: str, *parameters: str) -> None:
        """Raises unless the module or class `owner` has `name`, and that takes all of `parameters`."""
        found = getattr(owner, name, None)
        if found is None or parameters and not set(parameters) <= inspect.signature(found).parameters.keys():
            signature = f"({', '.join(parameters)})" if parameters else ""
            raise self.unsupported(f"it needs {owner.__name__}.{name}{signature}")

    def unsupported(self, reason: str) -> RuntimeError:
        """Not an ImportError, which a trainer may take for a missing optional package and swallow."""
        version = getattr(sys.modules.get(self.module), "__version__", "as installed")
        return RuntimeError(f"logitless does not fit {self.name} {version}: {reason}. {self.advice}.")
