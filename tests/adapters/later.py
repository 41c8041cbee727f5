"""Turns a trainer's function into one that a later release might have."""

import contextlib
import inspect
import textwrap

_PARTS = ("__code__", "__defaults__", "__kwdefaults__")


@contextlib.contextmanager
def rewritten(function, changes):
    """Within the block, `function` runs its source with the first match of each key of `changes` replaced."""
    source, names = textwrap.dedent(inspect.getsource(function)), {}
    for old, new in changes.items():
        assert old in source, old
        source = source.replace(old, new, 1)
    exec(source, function.__globals__, names)
    before = [getattr(function, part) for part in _PARTS]
    try:
        for part in _PARTS:
            setattr(function, part, getattr(inspect.unwrap(names[function.__name__]), part))
        yield
    finally:
        for part, value in zip(_PARTS, before, strict=True):
            setattr(function, part, value)
