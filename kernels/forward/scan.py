"""The forward pass of one head over a rank's vocabulary rows, and the forms in which it can keep the logits."""

from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import SLOT_MULTIPLE, ceil_div, round_up, runs
from ..matmul.launch import Epilogue, matmul
from ..matmul.schedule import LOGITS, Tile
from ..matmul.tiles import Tiles, group_for
from ..operands import empty_logits, empty_operand
from ..packing import Slots, pack
from ..transform import Transform
from .reduction import Arguments, PerToken, Reduced, Reduction, Wanted, bytes_per_slot, load_tokens, reduce_tile

# Tokens go through in chunks, whose scratch memory stays within these.
SCRATCH_BYTES = 48 * 2**20
TOP_K_BYTES = 160 * 2**20
_LEAST_SLOTS = 512  # in a smaller chunk, reading the weight takes longer than multiplying with it

EXPONENT_OFFSET = tl.constexpr(16.0)  # a trained model's greatest logit is positive, so this centres bf16's range

Keep = Literal["exponents", "exponentials", "logits"]


class KeptExponents(NamedTuple):
    """The logits of a forward pass, kept so that their gradient needs no second matmul.

    Relative to its tile's maximum, a logit that matters is near 0, where fp16 is precise. The logit itself in
    16 bits would be off by several percent of its probability.
    """

    exponents: Tensor  # [slots, V]: (x − m)·rate, in `exponent_dtype`
    m: Tensor  # [tiles, slots]: each tile's maximum
    slots: Slots


class KeptExponentials(NamedTuple):
    """The logits in a form that is already their gradient, but for a factor per token, if only log-probs have one."""

    exponentials: Tensor  # [slots, V] bf16: 2^(x·rate − EXPONENT_OFFSET), and 0 at the label
    slots: Slots


class KeptLogits(NamedTuple):
    """The logits in fp32, for a divergence whose terms cannot be summed tile by tile."""

    logits: Tensor  # [slots, V]
    slots: Slots


def exponent_dtype(operands: torch.dtype) -> torch.dtype:
    return torch.float32 if operands == torch.float32 else torch.float16


@triton.jit
def _to_exponents(args: Arguments, per_token: PerToken, x: tl.tensor, tile: Tile) -> tl.tensor:
    _, below, _ = reduce_tile(args, per_token, x, tile)
    return below * per_token.rate[:, None]


@triton.jit
def _to_exponentials(args: Arguments, per_token: PerToken, x: tl.tensor, tile: Tile) -> tl.tensor:
    m, _, u = reduce_tile(args, per_token, x, tile)
    return u * tl.exp2(m * per_token.rate - EXPONENT_OFFSET)[:, None]


def _chunk_size(slot_count: int, budget: int, bytes_per_slot: int, group_slots: int) -> int:
    """The most slots that fit the budget, in whole groups of tiles if one fits."""
    most = max(SLOT_MULTIPLE, budget // bytes_per_slot)
    if slot_count <= most:
        return slot_count
    return most - most % (group_slots if most >= group_slots else SLOT_MULTIPLE)


def _part_width(slot_count: int, vocab_rows: int, tiles: Tiles) -> int:
    """Top-k stores the logits. Where a chunk's would not fit, it takes the vocabulary in equal parts."""
    most = max(1, TOP_K_BYTES // (4 * min(slot_count, _LEAST_SLOTS) * tiles.n)) * tiles.n
    return round_up(ceil_div(vocab_rows, ceil_div(vocab_rows, most)), tiles.n)


def scan(
    hidden: Tensor, weight: Tensor, transform: Transform, tiles: Tiles, slots: Slots, wanted: Wanted, keep: Keep | None
) -> tuple[Reduced, Any]:
    """Reduces all of `weight`'s rows. Also returns the logits in the form to `keep`."""
    slot_count, vocab_rows = slots.token.shape[0], weight.shape[0]
    size, logits, out = slot_count, None, None  # `size` is the number of slots in one matmul
    group_slots = group_for(tiles, hidden.shape[1]) * tiles.m
    if keep == "logits":
        logits = empty_logits(hidden, size, vocab_rows)
    elif wanted.top_k > 1:
        width = _part_width(slot_count, vocab_rows, tiles)
        size = _chunk_size(slot_count, TOP_K_BYTES, 4 * width, group_slots)
        logits = empty_logits(hidden, size, width)
    elif not keep:
        size = _chunk_size(
            slot_count, SCRATCH_BYTES, bytes_per_slot(wanted, ceil_div(vocab_rows, tiles.n)), group_slots
        )
    reduction = Reduction(hidden.shape[0], vocab_rows, slots, transform, tiles, wanted, size, logits)

    kept: Any = KeptLogits(logits, slots) if keep == "logits" and logits is not None else None
    if keep == "exponentials":
        out = empty_operand(hidden, slot_count, vocab_rows)
        kept = KeptExponentials(out, slots)
    elif keep == "exponents":
        out, m = empty_operand(hidden, slot_count, vocab_rows, exponent_dtype(hidden.dtype)), reduction.tile_sums.m
        kept = KeptExponents(out, m if size == slot_count else m.new_empty(m.shape[0], slot_count), slots)
    after = _to_exponentials if keep == "exponentials" else _to_exponents

    buffer = empty_operand(hidden, size, hidden.shape[1])
    for chunk in runs(slot_count, size):
        used = chunk.stop - chunk.start
        packed = pack(hidden, slots, tiles.tma, chunk.start, buffer if used == size else buffer[:used])
        for part, rows in enumerate(reduction.parts):
            epilogue = Epilogue(load_tokens, after, reduction.arguments(chunk, part))
            matmul(LOGITS, packed, weight[rows], slots, epilogue, tiles, None if out is None else out[chunk, rows])
            reduction.finish(chunk, part)
        if keep == "exponents" and size < slot_count:
            kept.m[:, chunk] = reduction.tile_sums.m[:, :used]
    return reduction.result, kept
