"""Why any head has to run for real.

No reason depends on whether gradients are on. RL compares the log-probs of a pass with gradients and one without, and
real 16-bit logits are rounded, so both passes have to go the same way.
"""

import functools
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from logitless.ops.checks import FLOATS, is_pending
from logitless.ops.dtensors import is_dtensor, is_split_by_rows
from logitless.ops.torch_private import inside_torch_func, is_traced_by_make_fx

from .graph import inside_function

_PRIVATE_NAMES = (
    *("_C.DisableTorchFunctionSubclass", "_C.TensorBase", "_C._VariableFunctions", "_C._nn.linear"),
    *("_C._autograd._top_saved_tensors_default_hooks", "autograd._unsafe_preserve_version_counter"),
    "_C._is_fwd_grad_enabled",
    *("_C._set_storage_data_ptr_access_error_msg", "_efficientzerotensor"),
    *("Tensor._is_zerotensor", "Tensor._make_wrapper_subclass"),
)


@functools.cache
def why_torch_does_not_fit() -> str | None:
    for name in _PRIVATE_NAMES:
        try:
            attrgetter(name)(torch)
        except AttributeError:
            return f"torch {torch.__version__} lacks torch.{name}, which the stand-in for logits needs"
    return None


def why_module_needs_logits(head: nn.Module) -> str | None:
    every_module = nn.modules.module
    if every_module._global_backward_hooks or every_module._global_backward_pre_hooks:
        return "global module hooks see the gradient of the logits"
    if any(part._backward_hooks or part._backward_pre_hooks for part in head.modules()):
        return "the output layer has hooks that see the gradient of its logits"
    return why_torch_does_not_fit()


def why_call_needs_logits(tensors: dict[str, Tensor]) -> str | None:
    """`tensors` are the inputs of the head's matmul, by name."""
    if inside_function():  # only a real tensor can carry a gradient out of it
        return (
            "its output layer runs inside a torch.autograd.Function, as in a quantized layer or a reentrant checkpoint"
        )
    if inside_torch_func() or torch.jit.is_tracing() or is_traced_by_make_fx():
        return "it runs under torch.func or a tracer"
    for name, x in tensors.items():
        if is_dtensor(x) and name != "hidden":
            if x.device_mesh.ndim > 1 or not is_split_by_rows(x):  # type: ignore[attr-defined]
                return f"its output layer's {name} is a DTensor that is not split by rows over one mesh dimension"
        elif type(x) not in (Tensor, nn.Parameter) and not is_pending(x):
            return f"its output layer's {name} is a {type(x).__name__}, not a plain tensor"
        if x.dtype not in FLOATS or x.is_meta or x.is_nested or x.layout != torch.strided:
            return f"its output layer's {name} is not dense fp32, bf16 or fp16 memory ({x.dtype} on {x.device.type})"
        if unpack_dual(x).tangent is not None:
            return "it runs under forward-mode differentiation"
    return None
