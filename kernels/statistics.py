"""The per-token statistics of the forward pass. docs/how-it-works.md has their formulas. This file needs no Triton.

Between kernels and ranks, each tuple travels as one [fields, N] tensor, whose rows are in the order given here.
"""

import functools
from typing import Any, NamedTuple


class PartialSums(NamedTuple):
    """What a part of the vocabulary, such as a tile or a rank's shard, contributes to a token's statistics.

    The first four leave the label's logit out. With u = exp((x − m) / T):
    """

    m: Any  # max x
    s: Any  # Σ u
    t: Any  # Σ u·(x − m), for the entropy
    q: Any  # Σ u², for Σp²
    label_logit: Any  # 0 if the label lies in another part
    logit_sum: Any  # Σ x, the label's included


class TokenStats(NamedTuple):
    """A token's statistics over the whole vocabulary. All are 0 for an unscored token."""

    log_probs: Any
    entropy: Any
    maximum: Any  # M, the greatest logit
    log_sum: Any  # log Z, where Z = Σ exp((x − M) / T)
    sum_p_squared: Any
    label_logit: Any  # ABSENT if the label is banned; not finite only after an overflow
    mean_logit: Any  # of x / T


class Normalizers(NamedTuple):
    """What turns the logits of a student and of its teacher into probabilities: exp((x − maximum) / T − log_sum)."""

    student_maximum: Any
    student_log_sum: Any
    teacher_maximum: Any
    teacher_log_sum: Any


class KLs(NamedTuple):
    """The two halves of a divergence between a student S and a teacher T. A half that it does not have is 0."""

    student: Any  # KL(S‖T) for the reverse KL, and KL(S‖M) for a mixture M
    teacher: Any  # KL(T‖S) for the forward KL, and KL(T‖M) for a mixture


@functools.cache
def rows_of(kind: Any) -> Any:
    """Each field's row in the stacked tensor. Kernels take these, since pointers would change alignment with N."""
    return kind(*range(len(kind._fields)))
