"""The private names of torch that the op uses. Any of them may vanish, and then only the check that it served does."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(path: str, otherwise: Any = None) -> Any:
    found = torch
    for name in path.split("."):
        found = getattr(found, name, None)  # type: ignore[assignment]
    return otherwise if found is None else found


def _never(*_: object) -> bool:
    return False


inside_torch_func: Callable[[], bool] = _find("_C._are_functorch_transforms_active", _never)
is_zero_tensor: Callable[[Tensor], bool] = _find("Tensor._is_zerotensor", _never)
is_batched: Callable[[Tensor], bool] = _find("_C._functorch.is_legacy_batchedtensor", _never)
retains_graph: Callable[[], bool] = _find("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
FakeTensor: type = _find("_subclasses.fake_tensor.FakeTensor", type("NoFakeTensor", (), {}))

_PROXY = _find("_C._TorchDispatchModeKey.PROXY")
_mode = _find("_C._get_dispatch_mode", lambda _: None)
_pre_dispatch_mode = _find("_ops._get_dispatch_mode_pre_dispatch", lambda _: None)


def is_traced_by_make_fx() -> bool:
    return _PROXY is not None and (_mode(_PROXY) is not None or _pre_dispatch_mode(_PROXY) is not None)


def inside_dual_level() -> bool:
    """Whether some tensor may have a forward-mode tangent."""
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def constant_when_traced(function: Function) -> Function:
    """As torch.compiler.assume_constant_result, which would import the compiler along with logitless."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like torch.compiler.disable, but it never imports the compiler, which takes seconds."""
    disabled = _find("_disable_dynamo", lambda same: same)(function)

    def call(*args: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args)

    # The compiler must leave this frame alone too. Its guards would unpack the saved tensors, again and again.
    names = "_FrameExecStrategy", "_FrameAction.SKIP", "_FrameAction.DEFAULT", "set_code_exec_strategy"
    strategy, skip, default, set_strategy = found = [_find(f"_C._dynamo.eval_frame.{name}") for name in names]
    if None not in found:
        set_strategy(call.__code__, strategy(skip, default))
    return call
