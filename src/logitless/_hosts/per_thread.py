"""Redirect a method for the length of a block, for one thread only, so that several may run one model at once."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Function = Callable[..., Any]

# While any thread redirects an attribute, that attribute is a dispatcher, which looks up the caller's own target.
_targets: ContextVar[dict[Function, Function]] = ContextVar("logitless_targets")
_open_blocks: Counter[Function] = Counter()  # for each dispatcher
_lock = threading.Lock()


@contextmanager
def redirected(owner: Any, name: str, target: Function) -> Iterator[None]:
    """Within the block, this thread's calls of `name` on the instance, class or module `owner` go to `target`."""
    with _lock:
        if not _is_dispatcher(dispatcher := vars(owner).get(name)):
            dispatcher = _new_dispatcher(getattr(owner, name), shadows=name in vars(owner))
            setattr(owner, name, dispatcher)
        _open_blocks[dispatcher] += 1
    token = _targets.set(_targets.get({}) | {dispatcher: target})
    try:
        yield
    finally:
        _targets.reset(token)
        with _lock:
            _open_blocks[dispatcher] -= 1
            if not _open_blocks[dispatcher]:
                del _open_blocks[dispatcher]
                if dispatcher.shadows:
                    setattr(owner, name, dispatcher.__wrapped__)
                else:
                    delattr(owner, name)


def current(function: Any) -> Any:
    """What a call of `function` runs in this thread: `function` itself, unless some thread is redirecting it."""
    return _targets.get({}).get(function, function.__wrapped__) if _is_dispatcher(function) else function


def _new_dispatcher(original: Function, shadows: bool) -> Any:
    @functools.wraps(original, updated=())  # Megatron reads the signature of its loss method
    def dispatcher(*args: Any, **kwargs: Any) -> Any:
        return current(dispatcher)(*args, **kwargs)

    vars(dispatcher).update(dispatcher=dispatcher, shadows=shadows)
    return dispatcher


def _is_dispatcher(function: Any) -> bool:
    """False for someone else's wrapper of one, although `functools.wraps` gives it the same attributes."""
    return function is not None and getattr(function, "dispatcher", None) is function
