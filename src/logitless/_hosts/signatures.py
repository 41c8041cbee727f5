"""The signatures of a host's functions, for code that runs in every step."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

# Weak, since a function may be a closure over a model.
_of_functions: WeakKeyDictionary[Any, inspect.Signature] = WeakKeyDictionary()
_of_methods: WeakKeyDictionary[Any, inspect.Signature] = WeakKeyDictionary()


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, which takes as long as several kernel launches, once for each function."""
    known, key = (_of_methods, function.__func__) if isinstance(function, MethodType) else (_of_functions, function)
    if (signature := known.get(key)) is None:
        signature = known[key] = inspect.signature(function)
    return signature
