"""Swap an attribute for the length of a block, and tell when someone else has swapped one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


def origin(function: Any) -> str:
    """The module and name of the code that a call runs. A wrapper cannot copy these, as it does `__module__`."""
    function = getattr(function, "func", function)  # a partial
    if not hasattr(function, "__code__"):
        return f"{type(function).__module__}.{type(function).__name__}"
    return f"{function.__globals__.get('__name__')}.{function.__code__.co_name}"
