"""A kernel that does nothing but occupy an SM with each of its CTAs."""

import triton
import triton.language as tl

WARPS = 16  # as in a CTA of NCCL's. Their registers leave no room for a CTA of a large matmul.


@triton.jit(do_not_specialize=["most_polls"])
def spin(stop: tl.tensor, polls_made: tl.tensor, most_polls: tl.int64) -> None:
    polls = tl.zeros((), tl.int64)
    while (tl.load(stop, volatile=True) == 0) & (polls < most_polls):
        polls += 1
    tl.store(polls_made, polls)
