"""Checks of the arguments. Each error names the argument, the value it got and the fix."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .torch_private import FakeTensor, inside_dual_level, inside_torch_func, is_traced_by_make_fx

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
BACKENDS = ("auto", "fused", "unfused")
INTEGERS = (torch.int64, torch.int32)
_PLAIN = (Tensor, torch.nn.Parameter)
_FP32 = torch.finfo(torch.float32)


def is_pending(value: Any) -> bool:
    """Whether it is the AsyncCollectiveTensor that a functional collective returns."""
    return hasattr(value, "trigger_wait")


def check_tensor(name: str, value: Any, dtypes: tuple[torch.dtype, ...] | None, hidden: Tensor | None) -> None:
    """A plain dense tensor, of one of `dtypes`, on hidden's device."""
    if type(value) not in _PLAIN:
        _check_subclass(name, value)
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} is a nested or sparse tensor. Pass a dense one, such as {name}.values()")
    if dtypes is not None and value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}. Convert it to one of {', '.join(map(str, dtypes))}")
    if hidden is not None and value.device != hidden.device:
        raise ValueError(f"{name} is on {value.device} but hidden is on {hidden.device}. Move them to one device")


def _check_subclass(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if hasattr(value, "placements"):
        raise TypeError(
            f"{name} is a DTensor, but weight is not one that is split by rows over a mesh of one dimension. If the "
            f"ranks hold the same tokens, pass {name}.full_tensor(). If they hold different tokens (FSDP), pass "
            "weight.full_tensor(grad_placements=[Partial('avg')])"
        )
    if hasattr(value, "__tensor_flatten__") and not is_pending(value) and not value.is_nested:
        raise TypeError(f"{name} is a {type(value).__name__}, which wraps other tensors. Pass a plain, dequantized one")


def check_number(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")


def check_skip_mass(value: Any) -> None:
    check_number("skip_mass", value)
    if not 0 <= float(value) < 1:
        raise ValueError(f"skip_mass must be at least 0 and less than 1, got {value}. With 0 the gradient is exact")


def check_tolerance(value: Any) -> None:
    check_number("tolerance", value)
    if not 0 <= float(value) < 1:
        raise ValueError(f"tolerance must be at least 0 and less than 1, got {value}. With 0 every logit is exact")


def check_memory_budget(value: Any) -> None:
    if value is not None:
        check_integer("memory_budget", value, 0, 2**63 - 1, " bytes")


def check_positive(name: str, value: Any) -> None:
    check_number(name, value)
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be finite and greater than 0, got {value}")


def check_factor(name: str, value: Any) -> None:
    """A number that the kernels multiply or divide by."""
    check_positive(name, value)
    if not _FP32.tiny <= float(value) <= _FP32.max:
        raise ValueError(f"{name} must be in fp32's range, {_FP32.tiny:.1e} to {_FP32.max:.1e}, got {value}")


def check_no_tangents(**values: Any) -> None:
    for name, value in values.items() if inside_dual_level() else ():
        if isinstance(value, Tensor) and unpack_dual(value).tangent is not None:
            raise ValueError(f"{name} has a forward-mode tangent, but {NO_FORWARD_MODE}")


def check_integer(name: str, value: Any, low: int, high: int, why: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}{why}, got {value}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_head(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None, prefix: str = "", may_be_empty: bool = False
) -> None:
    """`prefix` goes before the arguments' names. A rank's shard of a DTensor `may_be_empty`."""
    check_tensor(f"{prefix}hidden", hidden, FLOATS, None)
    if hidden.is_meta:
        raise ValueError(f"{prefix}hidden is on meta, which holds no values. Move it to a real device")
    if hidden.dim() == 0 or hidden.shape[-1] == 0:
        raise ValueError(f"{prefix}hidden must be [..., H] with H > 0, got shape {tuple(hidden.shape)}")
    rows = hidden.shape[-1]
    if weight is not None:
        check_tensor(f"{prefix}weight", weight, FLOATS, hidden)
        if weight.dim() != 2 or weight.shape[1] != hidden.shape[-1] or not (weight.shape[0] or may_be_empty):
            raise ValueError(
                f"{prefix}weight has shape {tuple(weight.shape)} but must be [V, H] with V > 0 and {prefix}hidden's "
                f"H = {hidden.shape[-1]}, as in torch.nn.Linear"
            )
        rows = weight.shape[0]
    if bias is not None:
        check_tensor(f"{prefix}bias", bias, FLOATS, hidden)
        if bias.shape != (rows,):
            raise ValueError(
                f"{prefix}bias has shape {tuple(bias.shape)} but must be ({rows},), one per row of {prefix}weight"
            )


def check_low_rank(low_rank: Any, hidden: Tensor, weight: Tensor | None) -> None:
    if not (isinstance(low_rank, (tuple, list)) and len(low_rank) == 2):
        raise TypeError(f"low_rank must be a pair (u, b) of tensors, got {type(low_rank).__name__}")
    if weight is None:
        raise ValueError("low_rank was passed with logits that exist already. Add u @ b.T to them")
    u, b = low_rank
    check_tensor("low_rank's u", u, FLOATS, hidden)
    check_tensor("low_rank's b", b, FLOATS, hidden)
    if u.dim() != hidden.dim() or u.shape[:-1] != hidden.shape[:-1] or u.shape[-1] == 0:
        raise ValueError(
            f"low_rank's u has shape {tuple(u.shape)} but must have hidden's {tuple(hidden.shape[:-1])} and then r > 0"
        )
    if b.shape != (weight.shape[0], u.shape[-1]):
        raise ValueError(
            f"low_rank's b has shape {tuple(b.shape)} but must be [V, r] = {(weight.shape[0], u.shape[-1])}"
        )


def check_no_transform(*tensors: Any) -> None:
    """Refuses the ways of running PyTorch code under which the kernels would not get real memory, or not be seen."""
    if torch.compiler.is_compiling():
        return
    if inside_torch_func():
        raise RuntimeError(
            "logitless does not work inside torch.func or vmap. It takes any leading dimensions, so pass the whole "
            "batch, and differentiate with backward or torch.autograd.grad"
        )
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record logitless. Use torch.compile or torch.export")
    if any(isinstance(x, FakeTensor) for x in tensors) and not is_traced_by_make_fx():
        raise TypeError(
            "logitless got a fake tensor, which holds no values. Pass real tensors, or trace the call with "
            "torch.compile, torch.export or make_fx"
        )


def check_labels(labels: Tensor, hidden: Tensor, sequence_ranks: int) -> None:
    check_tensor("labels", labels, INTEGERS, hidden)
    expected = list(hidden.shape[:-1])
    if sequence_ranks > 1:
        if not expected:
            raise ValueError("sequence_parallel splits hidden along dim 0, so hidden needs two dimensions or more")
        expected[0] *= sequence_ranks
    if list(labels.shape) != expected:
        whole = f", with dim 0 whole over {sequence_ranks} sequence-parallel ranks" if sequence_ranks > 1 else ""
        raise ValueError(
            f"labels has shape {tuple(labels.shape)} but hidden {tuple(hidden.shape)} needs {tuple(expected)}: "
            f"one label per hidden state{whole}"
        )


def check_broadcast(name: str, value: Tensor, labels: Tensor) -> None:
    """One element, or labels' number of dimensions with each size equal or 1."""
    if value.numel() == 1:
        return
    if value.dim() != labels.dim():
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, which is ambiguous against labels {tuple(labels.shape)}. "
            f"Give it as many dimensions as labels: {name}[:, None] is per sample, {name}[None] per position"
        )
    if any(size != 1 and size != full for size, full in zip(value.shape, labels.shape, strict=True)):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, which does not broadcast to labels {tuple(labels.shape)}. "
            "Make each size equal to labels' or 1"
        )


def check_id_list(name: str, ids: Tensor, labels: Tensor, limit: int) -> None:
    check_tensor(name, ids, INTEGERS, labels)
    if ids.dim() != labels.dim() + 1 or ids.shape[:-1] != labels.shape:
        raise ValueError(
            f"{name} has shape {tuple(ids.shape)} but must have labels' shape {tuple(labels.shape)} and then K"
        )
    if not 1 <= ids.shape[-1] <= limit:
        raise ValueError(f"{name} has {ids.shape[-1]} ids per token, but must have 1 to {limit}; -1 is padding")


def check_on_device(all_valid: Tensor, message: str) -> None:
    """Raises on the CPU. On a GPU it is an asynchronous assertion, so that the host does not wait.

    CUDA refuses a longer message even if all is valid. It is cut on the CPU too, so that the tests there see the same.
    """
    torch._assert_async(all_valid, message[:254])


NO_FORWARD_MODE = "logitless has no forward-mode derivative. Differentiate with backward"
BAD_LABEL = "labels: a scored label is outside the vocabulary. Use ids in [0, vocab_size), ignore_index or mask"
