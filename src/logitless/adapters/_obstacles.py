"""Reasons to leave a call to the trainer's own code, which a later release or a user's patch may give."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from logitless._hosts.replaced import origin


def why_unknown(name: str, given: Mapping[str, Any], known: Collection[str], defaults: Mapping[str, Any]) -> str | None:
    """Names what `given` asks of `name` that the adapter would ignore: any other argument, unless it is left off."""
    asked = [key for key, value in given.items() if key not in known and not _is_neutral(value, defaults.get(key))]
    return f"it does not know the {', '.join(asked)} that {name} is given" if asked else None


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def why_replaced(package: str, owner: Any, *names: str) -> str | None:
    """Names a function of `owner` that is no longer the package's own. A fused step would never call it."""
    for name in names:
        if function := getattr(owner, name, None):
            own = inspect.unwrap(function, stop=lambda f: not origin(f).startswith("torch."))  # compiled, say
            if not origin(own).startswith(f"{package}."):
                return f"{owner.__name__}.{name} has been replaced"
    return None


def _is_neutral(value: Any, default: Any) -> bool:
    if default is None:
        return value is None or value is False
    return value is default or isinstance(value, int | float | str) and value == default
