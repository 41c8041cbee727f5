"""`Teacher`, and the checks that it fits the student's call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import checks
from .divergence import FORWARD_KL, REVERSE_KL

# For a teacher's weight that shares a live model's memory: a function that raises if the model has changed it since.
WEIGHT_CHECKS = WeakIdKeyDictionary()

_NAMED_DIVERGENCES = {"reverse_kl": REVERSE_KL, "forward_kl": FORWARD_KL}


@dataclass(frozen=True, eq=False)
class Teacher:
    """A frozen model's output layer and its input, from which the op makes the teacher's logits.

    Attributes:
        hidden: [..., H], one state for each of the student's. H and the dtype may differ from the student's.
        weight: [V, H]; this rank's rows under vocab parallelism.
        bias, logit_scale, softcap: As the options of `linear_logprobs`.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None


def beta_of(divergence: Any, teacher: Teacher | None) -> float | None:
    """The divergence as the teacher's weight in the mixture, or None if there is no teacher."""
    if isinstance(divergence, str):
        beta = _NAMED_DIVERGENCES.get(divergence)
    else:
        checks.check_number("divergence", divergence)
        beta = float(divergence) if 0 <= divergence <= 1 else None
    if beta is None:
        raise ValueError(f"divergence must be 'reverse_kl', 'forward_kl' or a number from 0 to 1, got {divergence!r}")
    if teacher is None and divergence != "reverse_kl":
        raise ValueError(f"divergence is {divergence!r}, but there is no teacher. Pass teacher=logitless.Teacher(...)")
    return None if teacher is None else beta


def check_unchanged(teacher: Teacher) -> None:
    if isinstance(teacher.weight, Tensor) and not torch.compiler.is_compiling() and teacher.weight in WEIGHT_CHECKS:
        WEIGHT_CHECKS[teacher.weight]()


def check_teacher(teacher: Any, hidden: Tensor, labels: Tensor, may_be_empty: bool) -> None:
    """`hidden` is the student's."""
    if not isinstance(teacher, Teacher):
        raise TypeError(f"teacher must be a logitless.Teacher(hidden, weight), got {type(teacher).__name__}")
    checks.check_tensor("teacher.hidden", teacher.hidden, checks.FLOATS, hidden)
    checks.check_tensor("teacher.weight", teacher.weight, checks.FLOATS, hidden)
    check_unchanged(teacher)
    checks.check_head(teacher.hidden, teacher.weight, teacher.bias, "teacher.", may_be_empty)
    for name, x in ("hidden", teacher.hidden), ("weight", teacher.weight), ("bias", teacher.bias):
        if x is not None and x.requires_grad:
            raise ValueError(f"teacher.{name} requires grad, but a teacher is frozen. Pass {name}.detach()")
    checks.check_factor("teacher.logit_scale", teacher.logit_scale)
    if teacher.softcap is not None:
        checks.check_factor("teacher.softcap", teacher.softcap)
    leading: torch.Size = teacher.hidden.shape[:-1]
    if leading != hidden.shape[:-1] and leading != labels.shape:
        raise ValueError(
            f"teacher.hidden has shape {tuple(teacher.hidden.shape)} but the student's has {tuple(hidden.shape)}. "
            "Give it one state for each of the student's, in the same layout: only the last size may differ"
        )


def check_shared_vocabulary(teacher: Teacher, student_rows: int, vocab_size: int | None, ranks: int) -> None:
    rows = teacher.weight.shape[0]
    if rows == student_rows:
        return
    sizes = f"teacher.weight has {rows} rows but the student's weight has {student_rows}"
    if ranks > 1:
        raise ValueError(
            f"{sizes} on this rank, so their rows are different tokens. Pad or cut both weights to one size before "
            "you split them over the ranks, and pass vocab_size"
        )
    if vocab_size is None:
        raise ValueError(
            f"{sizes}. If they share a tokenizer and differ only in padding, pass vocab_size, "
            f"at most {min(rows, student_rows)}, which cuts both. If one has a reduced vocabulary with ids of its own, "
            "as a draft model does, select the same tokens from the other's weight instead: weight[its_ids]"
        )
    checks.check_integer("vocab_size", vocab_size, 1, min(rows, student_rows), f" ({sizes})")
