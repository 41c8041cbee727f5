"""Warnings that a training loop would otherwise repeat at every step."""

import functools
import warnings


class FallbackWarning(UserWarning):
    """A call takes a slower way than the fused one: it makes full logits, or runs without the kernels."""


FallbackWarning.__module__ = "logitless"


@functools.cache
def warn_once(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns the first time that this process has `message` to give. `warn_once.cache_clear()` forgets them all."""
    warnings.warn(message, category, stacklevel=2)


def warn_fallback(message: str) -> None:
    """Warns once. Under a filter that turns `FallbackWarning` into an error it raises each time."""
    if any(action == "error" and issubclass(FallbackWarning, kind) for action, _, kind, *_ in warnings.filters):
        warnings.warn(message, FallbackWarning, stacklevel=2)
    else:
        warn_once(message, FallbackWarning)
