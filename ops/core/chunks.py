"""Cuts the tokens into chunks for the passes that keep a chunk's logits. The chunks are the same on every rank."""

from ...kernels.constants import SLOT_MULTIPLE, ceil_div, round_up, runs
from .types import Inputs, Options

KEPT_BYTES = 1200 * 2**20  # of a chunk in the one-pass loss
TEACHER_BYTES = 600 * 2**20  # of both heads' logits for a chunk, in the forward pass of `linear_logprobs`


def _equal_chunks(inputs: Inputs, options: Options, budget: int, bytes_per_logit: int) -> list[slice]:
    n, rows = inputs.token_count, min(inputs.shard_rows, options.vocab_size)
    most = max(1, budget // (rows * bytes_per_logit * SLOT_MULTIPLE)) * SLOT_MULTIPLE
    return runs(n, round_up(ceil_div(n, ceil_div(n, most)), SLOT_MULTIPLE))


def cast_weights(inputs: Inputs, options: Options) -> Inputs:
    """The fused backend would otherwise cast each weight again for every chunk, as under autocast."""
    if not options.fused or inputs.weight is None:
        return inputs
    teacher_weight = None if inputs.teacher_weight is None else inputs.teacher_weight.to(options.teacher_dtype)
    return inputs._replace(weight=inputs.weight.to(options.dtype), teacher_weight=teacher_weight)


def one_pass_chunks(inputs: Inputs, options: Options) -> list[slice]:
    slab = options.dtype.itemsize if options.fused else 4
    # With a teacher, both heads' logits are kept in fp32, and the fused slab does not take their place.
    return _equal_chunks(inputs, options, KEPT_BYTES, slab if options.beta is None else 8 + slab * options.fused)


def forward_chunks(inputs: Inputs, options: Options, kept: bool = False) -> list[slice]:
    """The chunks of a forward pass. There is just one without a teacher, or if its logits are `kept` as a whole."""
    if options.beta is None or kept:
        return [slice(0, inputs.token_count)]
    return _equal_chunks(inputs, options, TEACHER_BYTES, 8)
