"""The forward pass over a rank's vocabulary rows: each tile of logits is reduced to per-token partial sums."""

from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import SLOT_MULTIPLE, ceil_div, round_up, runs
from ..matmul.launch import Epilogue, matmul
from ..matmul.schedule import LOGITS, Tile
from ..matmul.tiles import Tiles
from ..numerics import ABSENT
from ..operands import aligned, empty_logits, empty_operand
from ..packing import Slots, pack
from ..statistics import PartialSums
from ..transform import Transform, to_logits, transform_of_rows
from .band_mass import sum_bands
from .merge import merge_tiles
from .top_k import Candidates, Top, empty_candidates, empty_top, record_candidates, select_top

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

    exponents: Tensor  # [slots, V]: (x − m)·rate, in fp16 or, for fp32 operands, fp32
    m: Tensor  # [tiles, slots]: each tile's maximum
    slots: Slots


class KeptExponentials(NamedTuple):
    """The logits in a form that is already their gradient, but for a factor per token, if only log-probs have one."""

    exponentials: Tensor  # [slots, V] bf16: 2^(x·rate − EXPONENT_OFFSET), and 0 at the label
    slots: Slots


class KeptLogits(NamedTuple):
    """The logits in fp32, as a divergence needs them: its gradient comes from the small gap between two heads'."""

    logits: Tensor  # [slots, V]
    slots: Slots


class Scanned(NamedTuple):
    sums: Tensor  # the stacked PartialSums, [fields, N]
    band_mass: Tensor | None  # [bands, N]: each band's part of the sums' s
    tops: list[Top]  # one for each piece of the vocabulary, in order
    kept: KeptExponents | KeptExponentials | KeptLogits | None


class _Arguments(NamedTuple):
    label: Any
    rate: Any
    transform: Transform
    sums: PartialSums  # a sum that is None is compiled out
    stride: Any  # from one tile's sums and candidates to the next's
    candidates: Candidates
    exponent_offset: Any  # None unless the exponentials are kept


@triton.jit
def _load_tokens(args: _Arguments, tile: Tile) -> tl.tuple:
    label = tl.load(args.label + tile.rows)
    has_label = (label >= tile.first_column) & (label < tile.first_column + tile.columns.shape[0])
    return tl.load(args.rate + tile.rows), label, has_label, tl.max(has_label.to(tl.int32), 0) > 0


@triton.jit
def _reduce_tile(args: _Arguments, per_token: tl.tuple, x: tl.tensor, tile: Tile) -> tl.tensor:
    rows, columns, first = tile.rows, tile.columns, tile.first_column
    rate, label, has_label, any_label = per_token
    at = first // x.shape[1] * args.stride + rows
    real = columns[None, :] < tile.n
    x = to_logits(x, columns[None, :], real, args.transform)
    logit_sum = tl.sum(x, 1)  # x is 0 past the vocabulary's edge
    # Few tiles hold the vocabulary's edge or a label, and the others skip these passes over x.
    if first + x.shape[1] > tile.n:
        x = tl.where(real, x, ABSENT)
    record_candidates(args.candidates, x, rows, columns, at)
    if any_label:
        is_label = columns[None, :] == label[:, None]
        tl.store(args.sums.label_logit + rows, tl.sum(tl.where(is_label, x, 0), 1), mask=has_label)
        x = tl.where(is_label, ABSENT, x)

    m = tl.max(x, 1)
    # Subtract, then scale. As one multiply-add, the maximum would keep a rounding error that overflows at a tiny T.
    below = x - m[:, None]
    exponent = below * rate[:, None]
    u = tl.exp2(exponent)
    # All sums come before any store. A store compiles to a branch, across which all of u would stay in registers.
    s, t, q = tl.sum(u, 1), tl.sum(u * below, 1), tl.sum(u * u, 1)
    tl.store(args.sums.m + at, m)
    tl.store(args.sums.s + at, s)
    if args.sums.t is not None:
        tl.store(args.sums.t + at, t)
    if args.sums.q is not None:
        tl.store(args.sums.q + at, q)
    if args.sums.logit_sum is not None:
        tl.store(args.sums.logit_sum + at, logit_sum)
    return exponent if args.exponent_offset is None else u * tl.exp2(m * rate - args.exponent_offset)[:, None]


def _chunk_size(slot_count: int, budget: int, bytes_per_slot: int, tiles: Tiles) -> int:
    """The most slots that fit the budget, in whole groups of tiles if one fits."""
    most = max(SLOT_MULTIPLE, budget // bytes_per_slot)
    if slot_count <= most:
        return slot_count
    group = tiles.group * tiles.m
    return most - most % (group if most >= group else SLOT_MULTIPLE)


def _piece_width(slot_count: int, vocab_rows: int, tiles: Tiles) -> int:
    """Top-k stores the logits. Where a chunk's would not fit, it takes the vocabulary in equal pieces."""
    most = max(1, TOP_K_BYTES // (4 * min(slot_count, _LEAST_SLOTS) * tiles.n)) * tiles.n
    return round_up(ceil_div(vocab_rows, ceil_div(vocab_rows, most)), tiles.n)


def _for_piece(args: _Arguments, rows: slice, tiles: Tiles) -> _Arguments:
    """The arguments with which a matmul over these vocabulary rows fills their part of the sums."""
    if not rows.start:
        return args
    first_tile, transform = rows.start // tiles.n, transform_of_rows(args.transform, rows)
    sums = PartialSums(*(x if x is None or x.dim() == 1 else x[first_tile:] for x in args.sums))
    return args._replace(label=args.label - rows.start, transform=transform, sums=sums)


def scan(
    hidden: Tensor,
    weight: Tensor,
    slots: Slots,
    transform: Transform,
    tiles: Tiles,
    *,
    entropy: bool,
    sum_p_squared: bool,
    mean_logit: bool,
    top_k: int,
    band_rows: int | None,
    keep: Keep | None,
) -> Scanned:
    """Reduces all of `weight`'s rows. `band_rows` asks for the masses of bands of that width."""
    slot_count, vocab_rows = slots.token.shape[0], weight.shape[0]
    tile_count = ceil_div(vocab_rows, tiles.n)
    needed = {"m": True, "s": True, "t": entropy, "q": sum_p_squared, "logit_sum": mean_logit}
    size, width = slot_count, vocab_rows  # the slots and the vocabulary rows of one matmul
    if top_k > 1 and keep != "logits":
        width = _piece_width(slot_count, vocab_rows, tiles)
        size = _chunk_size(slot_count, TOP_K_BYTES, 4 * width, tiles)
    elif not keep:
        size = _chunk_size(slot_count, SCRATCH_BYTES, 4 * tile_count * (sum(needed.values()) + 2 * top_k), tiles)

    def new(*shape: int) -> Tensor:
        return hidden.new_empty(shape, dtype=torch.float32)

    logits = empty_logits(hidden, size, width) if keep == "logits" or top_k > 1 else None
    out, tile_maxima, offset = None, None, None
    if keep == "exponentials":
        out, offset = empty_operand(hidden, slot_count, vocab_rows), EXPONENT_OFFSET.value
    elif keep == "exponents":
        dtype = torch.float32 if hidden.dtype == torch.float32 else torch.float16
        out, tile_maxima = empty_operand(hidden, slot_count, vocab_rows, dtype), new(tile_count, slot_count)
    planes = {name: new(tile_count, size) if is_needed else None for name, is_needed in needed.items()}
    tile_sums = PartialSums(**planes, label_logit=new(size))
    candidates = empty_candidates(tile_sums.m[: ceil_div(width, tiles.n)], top_k, logits)
    shard_sums = new(len(PartialSums._fields), hidden.shape[0])
    band_mass = None if band_rows is None else new(ceil_div(vocab_rows, band_rows), hidden.shape[0])
    buffer = empty_operand(hidden, size, hidden.shape[1])
    pieces = runs(vocab_rows, width)
    tops = [empty_top(shard_sums, hidden.shape[0], top_k) for _ in pieces if top_k]

    for chunk in runs(slot_count, size):
        used = chunk.stop - chunk.start
        args = _Arguments(slots.label[chunk], slots.rate[chunk], transform, tile_sums, size, candidates, offset)
        packed = pack(hidden, slots, tiles.tma, chunk.start, buffer[:used])
        for piece, rows in enumerate(pieces):
            epilogue = Epilogue(_load_tokens, _reduce_tile, _for_piece(args, rows, tiles))
            matmul(LOGITS, packed, weight[rows], slots, epilogue, tiles, None if out is None else out[chunk, rows])
            if top_k:
                select_top(candidates, slots, chunk, rows, tiles.n, tops[piece])
        merge_tiles(tile_sums, slots, chunk, vocab_rows, shard_sums)
        if band_rows is not None and band_mass is not None:
            sum_bands(
                tile_sums, aligned(PartialSums(*shard_sums.unbind()).m), slots, chunk, band_rows // tiles.n, band_mass
            )
        if tile_maxima is not None:
            tile_maxima[:, chunk] = tile_sums.m[:, :used]

    kept: Any = None
    if out is not None:
        kept = KeptExponentials(out, slots) if tile_maxima is None else KeptExponents(out, tile_maxima, slots)
    elif keep and logits is not None:
        kept = KeptLogits(logits, slots)
    return Scanned(shard_sums, band_mass, tops, kept)
