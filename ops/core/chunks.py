"""Cuts the tokens into chunks for the passes that keep a chunk's logits. The chunks are the same on every rank."""

import torch

from ...kernels.constants import SLOT_MULTIPLE, ceil_div, round_up, runs
from .divergence import FORWARD_KL, REVERSE_KL
from .types import Inputs, Options

KEPT_BYTES = 1200 * 2**20  # of a chunk in the one-pass loss
TEACHER_BYTES = 600 * 2**20  # of what both heads leave for a chunk, in the forward pass of `linear_logprobs`


def _equal_chunks(inputs: Inputs, options: Options, budget: int, bytes_per_logit: float) -> list[slice]:
    n, rows = inputs.token_count, min(inputs.shard_rows, options.vocab_size)
    most = max(1, int(budget / (rows * bytes_per_logit * SLOT_MULTIPLE))) * SLOT_MULTIPLE
    return runs(n, round_up(ceil_div(n, ceil_div(n, most)), SLOT_MULTIPLE))


def cast_weights(inputs: Inputs, options: Options) -> Inputs:
    """The fused backend would otherwise cast each weight again for every chunk, as under autocast."""
    if not options.fused or inputs.weight is None:
        return inputs
    teacher_weight = None if inputs.teacher_weight is None else inputs.teacher_weight.to(options.teacher_dtype)
    return inputs._replace(weight=inputs.weight.to(options.dtype), teacher_weight=teacher_weight)


def compares_in_tiles(options: Options, keep: bool) -> bool:
    """Whether forward's one matmul serves both heads and sums their divergence. Or else each stores fp32 logits."""
    # A softcap's slope needs the student's logits far below their maximum too, where the teacher may have gradient,
    # and where the kept exponents are coarse. And the reverse KL's gaps can be beyond the range of fp16.
    can_keep = options.softcap is None and (options.beta, options.dtype) != (REVERSE_KL, torch.float16)
    return (
        options.fused
        and options.beta in (FORWARD_KL, REVERSE_KL)  # a mixture has no chain rule
        and options.dtype == options.teacher_dtype
        and options.top_k <= 1  # more would store the logits anyway
        and (can_keep or not keep)
    )


def one_pass_chunks(inputs: Inputs, options: Options) -> list[slice]:
    heads = 1 if options.beta is None else 2
    is_narrow = options.fused if options.beta is None else compares_in_tiles(options, keep=True)
    return _equal_chunks(inputs, options, KEPT_BYTES, heads * (options.dtype.itemsize if is_narrow else 4))


def forward_chunks(inputs: Inputs, options: Options, kept: bool = False) -> list[slice]:
    """The chunks of a forward pass. There is just one without a teacher, or if its logits are `kept` as a whole."""
    if options.beta is None or kept:
        return [slice(0, inputs.token_count)]
    # A tile of at least 128 logits leaves up to ten fp32 numbers: both heads' partial sums, top-1, and the KL's terms.
    return _equal_chunks(inputs, options, TEACHER_BYTES, 10 * 4 / 128 if compares_in_tiles(options, keep=False) else 8)
