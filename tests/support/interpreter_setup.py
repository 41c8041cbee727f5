"""Importing this makes Triton's interpreter several times faster, and its matmul as repeatable as a GPU's."""

import importlib.util

if importlib.util.find_spec("triton"):
    import numpy as np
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

    def _dot_in_fp64(self, a, b, acc, *_):
        """On some CPUs numpy's fp32 matmul orders a row's sum by its place in the tile. Tensor cores do not."""
        with np.errstate(all="ignore"):
            product = np.matmul(a.data, b.data, dtype=np.float64).astype(acc.data.dtype)
            return interpreter.TensorHandle(product + acc.data, acc.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = _dot_in_fp64
    interpreter.GridExecutor.__call__ = _launch_afresh
    interpreter._patch_lang = _patch_once_a_launch
    # It would compute an overflow check for every integer operation, which it then ignores.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
