"""A saved batch of real activations: the file that --activations reads and --save-activations writes."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

IGNORED = -100
_REQUIRED, _OPTIONAL = ("hidden", "weight", "labels"), ("mask",)
_HOW_TO_SAVE = 'write it with torch.save({"hidden": hidden, "weight": weight, "labels": labels}, FILE)'


@dataclass(frozen=True)
class Activations:
    """Scored tokens only, on the CPU."""

    hidden: Tensor  # [N, H] bf16
    weight: Tensor  # [V, H] bf16
    labels: Tensor  # [N] int64

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            torch.save(vars(self), file)

    @classmethod
    def load(cls, path: Path) -> "Activations":
        try:
            # Mapped, so that the contenders' processes share one copy.
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except (OSError, RuntimeError, pickle.UnpicklingError) as error:
            problem = f"does not open as a file of tensors ({type(error).__name__})"
            raise ValueError(f"--activations got {path}, which {problem}; {_HOW_TO_SAVE}") from None
        try:
            return _checked(saved)
        except ValueError as error:
            raise ValueError(f"--activations got {path}, where {error}") from None


def _checked(saved: Any) -> Activations:
    if not isinstance(saved, dict):
        raise ValueError(f"the content is a {type(saved).__name__}, not a dict; {_HOW_TO_SAVE}")
    for key in _REQUIRED:
        if key not in saved:
            raise ValueError(f"{key!r} is missing; {_HOW_TO_SAVE}")
    for key, value in saved.items():
        if key not in (*_REQUIRED, *_OPTIONAL):
            raise ValueError(f"{key!r} would be ignored; keep only {', '.join((*_REQUIRED, *_OPTIONAL))}")
        if not isinstance(value, Tensor):
            raise ValueError(f"{key} is a {type(value).__name__}; save a tensor")

    hidden, weight, labels = (saved[key].detach() for key in _REQUIRED)
    mask = saved.get("mask", torch.ones_like(labels))
    if weight.dim() != 2 or hidden.shape != (*labels.shape, weight.shape[1]) or mask.shape != labels.shape:
        shapes = ", ".join(f"{key} is {list(value.shape)}" for key, value in saved.items())
        raise ValueError(f"{shapes}; save hidden as [..., H], weight as [V, H], and labels and any mask as [...]")
    if labels.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"labels is {labels.dtype}; save int64 or int32")

    scored = (labels != IGNORED) & mask.bool()
    hidden, labels = hidden[scored], labels[scored].long()
    if not len(labels):
        raise ValueError(f"no token is scored; save one whose label is not {IGNORED} and that is not masked")
    if len(outside := labels[(labels < 0) | (labels >= len(weight))]):
        raise ValueError(f"labels has {int(outside[0])}; save ids below weight's {len(weight)} rows, or {IGNORED}")
    return Activations(_in_bf16("hidden", hidden), _in_bf16("weight", weight), labels)


def _in_bf16(key: str, values: Tensor) -> Tensor:
    if not values.is_floating_point():
        raise ValueError(f"{key} is {values.dtype}; save floating-point values")
    values = values.bfloat16().contiguous()
    if not values.isfinite().all():
        raise ValueError(f"{key} has a NaN or an inf; save finite values")
    return values
