"""dH of a frozen head, from the vector that forward has computed for each token.

Away from the label the logit gradient is a·exp((x − M) / T). Forward knows x but not a, nor the M of all ranks. So it
sums exp((x − m) / T)·W[row] over this rank's other rows, with m their own maximum.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..constants import ceil_div
from ..launcher import Launcher
from ..numerics import narrow
from ..statistics import LogitGrad


class EarlyDH(NamedTuple):
    vector: Tensor  # [N, H] fp32
    m: Tensor  # [N]


@triton.jit(do_not_specialize=["first_id", "vocab_rows"])
def _finish_dh(
    early: EarlyDH,
    grad: LogitGrad,
    weight: tl.tensor,
    out: tl.tensor,
    first_id: tl.int32,
    vocab_rows: tl.int32,
    h: int,
    weight_stride: int,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    if tl.load(grad.live + token):
        given = grad.coefficients
        below = (tl.load(early.m + token) - tl.load(given.maximum + token)) * tl.load(given.inv_temperature + token)
        total = tl.load(given.a + token) * tl.exp(below) * tl.load(early.vector + token * h + column, mask=column < h)
        row = tl.load(grad.pin_ids + token) - first_id
        if (row >= 0) & (row < vocab_rows):
            of_label = tl.load(weight + row * weight_stride + column, mask=column < h)
            total += tl.load(grad.pin_values + token) * of_label.to(tl.float32)
    tl.store(out + token * h + column, narrow(total, out.dtype.element_ty), mask=column < h)


def finish_dh(launch: Launcher, early: EarlyDH, grad: LogitGrad, weight: Tensor, first_id: int, out: Tensor) -> None:
    """Writes all of `out`. The label is the only pin."""
    n, h = out.shape
    sizes = first_id, weight.shape[0], h, weight.stride(0)
    launch(_finish_dh, (n, ceil_div(h, 1024)), early, grad, weight, out, *sizes, BLOCK=1024)
