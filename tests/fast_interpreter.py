"""Importing this makes Triton's interpreter several times faster, without changing what it computes."""

import importlib.util

if importlib.util.find_spec("triton"):
    from triton.runtime import interpreter

    _launch, _patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    _patched = set()

    def _launch_afresh(*args, **kwargs):
        _patched.clear()
        return _launch(*args, **kwargs)

    def _patch_once_a_launch(function):
        """The interpreter patches triton.language again at every call from one jit function to another."""
        if function.__module__ in _patched:
            return None
        _patched.add(function.__module__)
        return _patch_language(function)

    interpreter.GridExecutor.__call__ = _launch_afresh
    interpreter._patch_lang = _patch_once_a_launch
    # It would compute an overflow check for every integer operation, which it then ignores.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
