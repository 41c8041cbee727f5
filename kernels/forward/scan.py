"""The forward pass over a rank's vocabulary rows: each tile of logits becomes a few numbers a token."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import ROW_MULTIPLE, ceil_div, round_up
from ..matmul.launch import Epilogue, empty_operand, matmul, pack
from ..matmul.schedule import LOGITS, Tile
from ..matmul.tiles import Tiles
from ..numerics import ABSENT
from ..packing import Rows
from ..transform import Transform, to_logits
from .merge import Parts, merge_tiles
from .top_k import Candidates, empty_candidates, record_candidates, select_top

# Tokens go through in chunks, whose scratch memory stays within these.
SCRATCH_BYTES = 48 * 2**20
TOP_K_BYTES = 320 * 2**20


class Kept(NamedTuple):
    """The logits of a forward pass, for a gradient without a second matmul.

    Relative to its tile's maximum, a logit that matters is near 0, where fp16 is fine. The logit itself in
    16 bits would be off by several percent of its probability.
    """

    exponents: Tensor  # [slots, V]: (x − m)·rate, in fp16 or, for fp32 operands, fp32
    m: Tensor  # [tiles, slots]
    rows: Rows


class _Arguments(NamedTuple):
    label: Any
    rate: Any
    transform: Transform
    parts: Parts
    stride: Any  # of parts and candidates
    label_logit: Any
    candidates: Candidates


@triton.jit
def _load_rows(args: _Arguments, tile: Tile) -> tl.tuple:
    label = tl.load(args.label + tile.rows)
    has_label = (label >= tile.first_column) & (label < tile.first_column + tile.columns.shape[0])
    return tl.load(args.rate + tile.rows), label, has_label, tl.max(has_label.to(tl.int32), 0) > 0


@triton.jit
def _summarize(args: _Arguments, per_row: tl.tuple, x: tl.tensor, tile: Tile) -> tl.tensor:
    rows, columns, first = tile.rows, tile.columns, tile.first_column
    rate, label, has_label, any_label = per_row
    at = first // x.shape[1] * args.stride + rows
    real = columns[None, :] < tile.n
    x = to_logits(x, columns[None, :], real, args.transform)
    # Few tiles hold the vocabulary's edge or a label, and the others skip these passes over x.
    if first + x.shape[1] > tile.n:
        x = tl.where(real, x, ABSENT)
    record_candidates(args.candidates, x, rows, columns, at)
    if any_label:
        is_label = columns[None, :] == label[:, None]
        tl.store(args.label_logit + rows, tl.sum(tl.where(is_label, x, 0), 1), mask=has_label)
        x = tl.where(is_label, ABSENT, x)

    m = tl.max(x, 1)
    below = x - m[:, None]  # before scaling: the residue of one fused multiply-add overflows at tiny T
    exponent = below * rate[:, None]
    u = tl.exp2(exponent)
    # All sums come before any store, which is a branch that would keep the whole of u in registers.
    statistics = (m, tl.sum(u, 1), tl.sum(u * below, 1), tl.sum(u * u, 1))
    for i in tl.static_range(4):
        if args.parts[i] is not None:
            tl.store(args.parts[i] + at, statistics[i])
    return exponent


def _chunk_slots(slots: int, budget: int, bytes_per_slot: int, tiles: Tiles) -> int:
    most = max(ROW_MULTIPLE, budget // bytes_per_slot)
    if slots <= most:
        return slots
    group = tiles.group * tiles.m
    return most - most % (group if most >= group else ROW_MULTIPLE)


def scan(
    hidden: Tensor,
    weight: Tensor,
    rows: Rows,
    transform: Transform,
    tiles: Tiles,
    *,
    entropy: bool,
    sum_p_squared: bool,
    top: tuple[Tensor, Tensor] | None,
    keep: bool,
) -> tuple[Tensor, Kept | None]:
    """Returns the [5, N] partial statistics, and fills `top`, the [N, K] best logits and their columns."""
    slots, columns = rows.token.shape[0], weight.shape[0]
    tile_count = ceil_div(columns, tiles.n)
    k = 0 if top is None else top[0].shape[1]
    if k > 1:
        chunk = _chunk_slots(slots, TOP_K_BYTES, 4 * round_up(columns, tiles.n), tiles)
    elif keep:
        chunk = slots
    else:
        chunk = _chunk_slots(slots, SCRATCH_BYTES, 4 * tile_count * (2 + entropy + sum_p_squared + 2 * k), tiles)

    def new(*shape: int) -> Tensor:
        return hidden.new_empty(shape, dtype=torch.float32)

    kept = None
    if keep:
        dtype = torch.float32 if hidden.dtype == torch.float32 else torch.float16
        kept = Kept(empty_operand(hidden, slots, columns, dtype), new(tile_count, slots), rows)
    parts = Parts(*(new(tile_count, chunk) if needed else None for needed in (True, True, entropy, sum_p_squared)))
    candidates = empty_candidates(parts.m, k, tiles.n)
    partial, label_logit = new(5, hidden.shape[0]), new(chunk)
    buffer = empty_operand(hidden, chunk, hidden.shape[1])

    for first in range(0, slots, chunk):
        size = min(chunk, slots - first)
        args = _Arguments(rows.label[first:], rows.rate[first:], transform, parts, chunk, label_logit, candidates)
        out = None if kept is None else kept.exponents[first : first + size]
        packed = pack(hidden, rows, tiles, first, buffer[:size])
        matmul(LOGITS, packed, weight, rows, Epilogue(_load_rows, _summarize, args), tiles, out)
        merge_tiles(parts, label_logit, rows, first, size, columns, partial)
        if top is not None:
            select_top(candidates, rows, first, size, columns, tiles.n, *top)
        if kept is not None:
            kept.m[:, first : first + size] = parts.m[:, :size]
    return partial, kept
