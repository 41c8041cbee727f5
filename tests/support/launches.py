"""Importing this checks the rule of kernels/launcher.py at every launch, in the interpreter as on a GPU.

A plan starts the compiled kernels of its first run again, so Triton must see the same arguments in each later one.
"""

import contextlib
import importlib.util

_listeners = []


@contextlib.contextmanager
def launched():
    """Collects the kernels' names, as the plan writes them."""
    _listeners.append(names := [])
    try:
        yield names
    finally:
        _listeners.pop()


def _name(kernel, constants):
    if "AFTER" in constants:
        return "matmul:" + (constants["COMBINE"] or constants["AFTER"]).fn.__name__.lstrip("_")
    return kernel.fn.__name__.lstrip("_")


def _as_triton_sees(x, specialized=True):
    if isinstance(x, tuple):
        return [_as_triton_sees(field) for field in x]
    if hasattr(x, "block_shape"):
        assert x.base.data_ptr() % 16 == 0 and x.strides[0] * x.base.itemsize % 16 == 0, "TMA cannot read it"
        return x.base.dtype, x.block_shape
    if hasattr(x, "data_ptr"):
        return x.dtype, specialized and x.data_ptr() % 16 == 0
    if type(x) is int:
        return specialized and (x == 1, x % 16 == 0, abs(x) < 2**31)
    return float if type(x) is float else repr(x)


def _signature(kernel, args, constants):
    settings = getattr(kernel, "kwargs", None) or vars(kernel)  # the interpreter's, or a compiled function's
    exempt = [*(settings.get("do_not_specialize") or ()), *(settings.get("do_not_specialize_on_alignment") or ())]
    seen = {name: _as_triton_sees(x, name not in exempt) for name, x in zip(kernel.arg_names, args, strict=False)}
    return kernel.fn, seen, constants


if importlib.util.find_spec("triton"):
    from logitless.kernels.launcher import Launcher
    from logitless.ops.fused import passes

    _launch, _call = Launcher.__call__, passes.call_pass

    def _watched_launch(self, kernel, grid, *args, **constants):
        if hasattr(self, "signatures"):
            self.signatures.append(_signature(kernel, args, constants))
            for names in _listeners:
                names.append(_name(kernel, constants))
        _launch(self, kernel, grid, *args, **constants)

    def _compared_with_the_first_run(function, plan, key, launch, args):
        launch.signatures = []
        result = _call(function, plan, key, launch, args)
        first = plan.launches.setdefault(("signatures", key), launch.signatures)
        for now, then in zip(launch.signatures, first, strict=True):
            assert now == then, f"{now[0].__name__} would need another compiled kernel than in the plan's first run"
        return result

    Launcher.__call__, passes.call_pass = _watched_launch, _compared_with_the_first_run
