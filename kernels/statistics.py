"""The per-token numbers that the passes hand each other. docs/how-it-works.md has their formulas.

Each tuple holds torch's tensors on the host, and Triton's inside a kernel. Between kernels and ranks the first four
travel as one [fields, N] tensor, whose rows are in the order given here. This file needs no Triton.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class PartialSums(NamedTuple):
    """What a part of the vocabulary, such as a tile or a rank's shard, contributes to a token's statistics.

    The first four leave the label's logit out. With u = exp((x − m) / T):
    """

    m: Tensor  # max x
    s: Tensor  # Σ u
    t: Tensor  # Σ u·(x − m), for the entropy
    q: Tensor  # Σ u², for Σp²
    label_logit: Tensor  # 0 if the label lies in another part
    logit_sum: Tensor  # Σ x, the label's included


class TokenStats(NamedTuple):
    """A token's statistics over the whole vocabulary. All are 0 for an unscored token."""

    log_probs: Tensor
    entropy: Tensor
    maximum: Tensor  # M, the greatest logit
    log_sum: Tensor  # log Z, where Z = Σ exp((x − M) / T)
    sum_p_squared: Tensor
    label_logit: Tensor  # ABSENT if the label is banned; not finite only after an overflow
    mean_logit: Tensor  # of x / T


class Normalizers(NamedTuple):
    """What turns the logits of a student and of its teacher into probabilities: exp((x − maximum) / T − log_sum)."""

    student_maximum: Tensor
    student_log_sum: Tensor
    teacher_maximum: Tensor
    teacher_log_sum: Tensor


class KLs(NamedTuple):
    """The two halves of a divergence between a student S and a teacher T. A half that it does not have is 0."""

    student: Tensor  # KL(S‖T) for the reverse KL, and KL(S‖M) for a mixture M
    teacher: Tensor  # KL(T‖S) for the forward KL, and KL(T‖M) for a mixture


class Upstream(NamedTuple):
    """The gradient of each differentiable output of the forward pass, or None if the loss does not use it."""

    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    log_sum: Tensor | None = None
    mean_logit: Tensor | None = None
    divergence: Tensor | None = None
    picked: Tensor | None = None


class Coefficients(NamedTuple):
    """With d = (x − maximum) / T, the gradient of the logit x is exp(d)·(a + b·d) + c, away from the pins."""

    inv_temperature: Tensor
    maximum: Tensor
    a: Tensor
    b: Tensor | None = None  # None if the entropy has no gradient
    c: Tensor | None = None  # None if the mean logit has none


class DivergenceCoefficients(NamedTuple):
    """What the divergence's part of that gradient needs besides."""

    weight: Tensor  # the divergence's upstream gradient, times the slope from W·h to z
    student_kl: Tensor
    student_log_sum: Tensor
    teacher_maximum: Tensor
    teacher_log_sum: Tensor


class LogitGrad(NamedTuple):
    """The gradient of W·h + bias, in a few numbers for each token."""

    live: Tensor  # [N] bool: scored, and with some gradient. The other tokens' entries hold anything.
    coefficients: Coefficients
    divergence: DivergenceCoefficients | None  # None if it has no gradient
    # The pins are the entries at the label and at the picked ids, where the terms nearly cancel. They are given whole.
    pin_ids: Tensor  # [N] or [N, 1 + P], global, no id twice for a token; -1 for none
    pin_values: Tensor  # likewise
    factor: Tensor | None = None  # [N]; if given, the gradient is all of the above times this


@functools.cache
def rows_of(kind: Callable[..., Any]) -> Any:
    """Each field's row in the stacked tensor. Kernels take these, since pointers would change alignment with N."""
    return kind(*range(len(kind._fields)))  # type: ignore[attr-defined]
