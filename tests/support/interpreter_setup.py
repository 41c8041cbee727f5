"""Importing this makes Triton's interpreter several times faster, and its matmul as repeatable as a GPU's."""

import functools
import importlib.util
import inspect

if importlib.util.find_spec("triton"):
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    _launch, _patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    _init_block_type, _init_tensor = tl.block_type.__init__, tl.tensor.__init__
    _convert_float, _np_dtype = interpreter._convert_float, functools.cache(interpreter._get_np_dtype)
    _broadcast = interpreter.interpreter_semantic.broadcast_impl_value
    _patched, _block_types, _tensors, _builtins = set(), {}, {}, {}

    def _launch_afresh(*args, **kwargs):
        _patched.clear()
        return _launch(*args, **kwargs)

    def _patch_once_a_launch(function):
        """The interpreter patches triton.language again at every call from one jit function to another."""
        if function.__module__ in _patched:
            return None
        _patched.add(function.__module__)
        return _patch_language(function)

    def _patch_known_builtins(owner, *args):
        """It would search all of triton.language for them at every launch."""
        if owner not in _builtins:
            _builtins[owner] = [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)]
        for name in _builtins[owner]:
            if tl.core.is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, *args)

    def _broadcast_unless_alike(a, b):
        is_alike = a.handle.data.shape == b.handle.data.shape and a.type.is_block() == b.type.is_block()
        return (a, b) if is_alike else _broadcast(a, b)

    def _copy_block_type(self, element_ty, shape):
        """Each operation builds several types and tensors, which takes longer than its arithmetic."""
        key = element_ty.name, *map(int, shape)
        if key not in _block_types:
            _init_block_type(self, element_ty, shape)
            _block_types[key] = dict(vars(self))
        vars(self).update(_block_types[key])

    def _copy_tensor(self, handle, type):
        if type.name not in _tensors:
            _init_tensor(self, None, type)
            _tensors[type.name] = dict(vars(self))
        vars(self).update(_tensors[type.name], handle=handle)

    def _widen_bf16_by_a_shift(data, source, target, rounding):
        if source.is_bf16() and target.is_fp32():
            return data.view(np.uint16).astype(np.uint32) << 16
        return _convert_float(data, source, target, rounding)

    def _dot_in_fp64(self, a, b, acc, *_):
        """On some CPUs numpy's fp32 matmul orders a row's sum by its place in the tile. Tensor cores do not."""
        with np.errstate(all="ignore"):
            product = np.matmul(a.data, b.data, dtype=np.float64).astype(acc.data.dtype)
            return interpreter.TensorHandle(product + acc.data, acc.dtype.scalar)

    tl.block_type.__init__, tl.tensor.__init__ = _copy_block_type, _copy_tensor
    interpreter.InterpreterBuilder.create_dot = _dot_in_fp64
    interpreter.GridExecutor.__call__ = _launch_afresh
    interpreter._patch_lang = _patch_once_a_launch
    interpreter._patch_builtin = _patch_known_builtins
    interpreter.interpreter_semantic.broadcast_impl_value = _broadcast_unless_alike
    interpreter._convert_float = _widen_bf16_by_a_shift
    interpreter._get_np_dtype = lambda dtype: _np_dtype(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)
    # It would compute an overflow check for every integer operation, which it then ignores.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
