"""Warnings that a training loop would otherwise repeat at every step."""

import functools
import warnings


@functools.cache
def warn_once(message: str) -> None:
    """Warns the first time that this process has `message` to give. `warn_once.cache_clear()` forgets them all."""
    warnings.warn(message, stacklevel=2)
