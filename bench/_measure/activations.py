"""A saved batch of real activations: the file that --activations reads and --save-activations writes."""

import functools
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

IGNORED = -100
_REQUIRED, _OPTIONAL = ("hidden", "weight", "labels"), ("mask",)
_HOW_TO_SAVE = 'write it with torch.save({"hidden": hidden, "weight": weight, "labels": labels}, FILE)'


@dataclass(frozen=True, eq=False)
class Activations:
    """Scored tokens only."""

    hidden: Tensor  # [N, H] bf16
    weight: Tensor  # [V, H] bf16
    labels: Tensor  # [N] int64

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            torch.save(vars(self), file)

    @classmethod
    def load(cls, path: Path) -> "Activations":
        try:
            return _checked(_read(path))
        except ValueError as error:
            raise ValueError(f"--activations got {path}, where {error}") from None

    def widened(self, width: int, device: torch.device) -> "Activations":
        """On `device`, with H = `width` and the same logits."""
        return _widened(self, width, device)


@functools.lru_cache(maxsize=1)  # every round of every cell asks again
def _widened(narrow: Activations, width: int, device: torch.device) -> Activations:
    """The new columns are noise in the weight and 0 in the hidden states. A rotation then mixes them with the rest."""
    hidden, weight, labels = (x.to(device) for x in (narrow.hidden, narrow.weight, narrow.labels))
    if extra := width - hidden.shape[1]:
        rng = torch.Generator(device).manual_seed(0)
        rotation = torch.linalg.qr(torch.randn(width, width, generator=rng, device=device)).Q
        noise = torch.randn(len(weight), extra, generator=rng, device=device).mul_(weight.std())
        old, new = rotation.split([hidden.shape[1], extra])
        hidden, weight = hidden.float() @ old, (weight.float() @ old).addmm_(noise, new)
    return Activations(hidden.bfloat16(), weight.bfloat16(), labels)


def _read(path: Path) -> object:
    if not zipfile.is_zipfile(path):  # a zip archive ends with its index
        raise ValueError(
            "the file is cut short, or is not the zip archive that torch.save writes; copy or save it again"
        )
    try:
        # Mapped, so that the contenders' processes share one copy.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        found = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path)))
        raise ValueError(
            f"the content is more than plain tensors ({found or 'or has a newer pickle_protocol than 2'}); "
            "convert it first, as torch.from_numpy or a DTensor's full_tensor() does"
        ) from None
    except (OSError, RuntimeError) as error:
        raise ValueError(f"the archive is damaged or not torch's ({error}); {_HOW_TO_SAVE}") from None


def _checked(saved: object) -> Activations:
    if not isinstance(saved, dict):
        raise ValueError(f"the content is a {type(saved).__name__}, not a dict; {_HOW_TO_SAVE}")
    saved = {key: value for key, value in saved.items() if value is not None}
    for key in _REQUIRED:
        if key not in saved:
            raise ValueError(f"{key!r} is missing or None; {_HOW_TO_SAVE}")
    for key, value in saved.items():
        if key not in (*_REQUIRED, *_OPTIONAL):
            raise ValueError(f"{key!r} would be ignored; keep only {', '.join((*_REQUIRED, *_OPTIONAL))}")
        if type(value) not in (Tensor, torch.nn.Parameter):
            raise ValueError(f"{key} is a {type(value).__name__}; save a plain tensor")
        if value.is_nested or value.layout != torch.strided:
            raise ValueError(f"{key} is nested or sparse; save a dense tensor")
        if value.is_meta:
            raise ValueError(f"{key} was on the meta device, so it has no values; load or gather it before saving")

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
