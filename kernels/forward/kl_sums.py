"""Sums the terms of a divergence over a rank's vocabulary rows, from both heads' stored logits."""

import triton
import triton.language as tl
from torch import Tensor

from ..constants import ceil_div
from ..divergence import Mixture, compare, kind_of, kl_terms, mixture_of, normalizers_of
from ..launcher import Launcher
from ..numerics import ABSENT, INTERPRETED
from ..operands import aligned
from ..packing import Slots
from ..statistics import KLs, Normalizers


@triton.jit(do_not_specialize=["vocab_rows"])
def _kl_sums(
    student: tl.tensor,
    teacher: tl.tensor,
    slots: Slots,
    by_token: Normalizers,
    mixture: Mixture,
    out: KLs,
    vocab_rows: tl.int32,
    stride: int,
    KIND: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    count = tl.load(slots.live_count)
    if tl.program_id(0) * BLOCK_SLOTS < count:
        slot = tl.program_id(0) * BLOCK_SLOTS + tl.arange(0, BLOCK_SLOTS)
        live = slot < count
        token = tl.load(slots.token + slot, mask=live, other=0)
        rate = tl.load(slots.rate + slot)[:, None]
        normalizers = normalizers_of(by_token, token[:, None])
        student_kl = tl.zeros([BLOCK_SLOTS, BLOCK_COLUMNS], tl.float32)
        teacher_kl = tl.zeros([BLOCK_SLOTS, BLOCK_COLUMNS], tl.float32)
        for start in tl.range(0, vocab_rows, BLOCK_COLUMNS, num_stages=3):  # few warps fit, so they load ahead
            column = start + tl.arange(0, BLOCK_COLUMNS)[None, :]
            # Masking the loads by the stride, whose factors Triton knows, lets them be wide.
            at, stored = slot.to(tl.int64)[:, None] * stride + column, live[:, None] & (column < stride)
            real = live[:, None] & (column < vocab_rows)
            x = tl.where(real, tl.load(student + at, mask=stored), ABSENT)
            y = tl.where(real, tl.load(teacher + at, mask=stored), ABSENT)
            terms = kl_terms(x, y, compare(x, y, rate, normalizers), mixture, KIND)
            student_kl += terms.student
            teacher_kl += terms.teacher
        tl.store(out.student + token, tl.sum(student_kl, 1), mask=live)
        tl.store(out.teacher + token, tl.sum(teacher_kl, 1), mask=live)


def kl_sums(
    launch: Launcher, student: Tensor, teacher: Tensor, slots: Slots, normalizers: Normalizers, beta: float
) -> KLs:
    """The logits are [slots, vocabulary rows], with one stride. `normalizers` and the result are by token."""
    out = KLs(*(student.new_zeros(len(normalizers.student_maximum)) for _ in KLs._fields))
    # A chunk has few tokens to fill a card with, but the interpreter pays for each CTA.
    block_slots = 64 if INTERPRETED else 1
    launch(
        _kl_sums,
        (ceil_div(student.shape[0], block_slots),),
        student,
        teacher,
        slots,
        Normalizers(*map(aligned, normalizers)),
        mixture_of(beta),
        out,
        student.shape[1],
        student.stride(0),
        KIND=kind_of(beta),
        BLOCK_SLOTS=block_slots,
        BLOCK_COLUMNS=512 if INTERPRETED else 2048,
        num_warps=8,
    )
    return out
