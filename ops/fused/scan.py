"""One head's scan of this rank's vocabulary rows, exact or screened: from hidden states to `ShardStats`."""

import torch
from torch import Tensor

from ...kernels.constants import runs
from ...kernels.forward.pick import pick
from ...kernels.forward.top_k import empty_top
from ...kernels.launcher import Launcher
from ...kernels.matmul.launch import matmul
from ...kernels.matmul.segments import segment_type
from ...kernels.matmul.tiling import LOGITS
from ...kernels.operands import empty_logits
from ...kernels.packing import Slots
from ...kernels.screen.quantize import mean_row, quantize
from ...kernels.screen.redo import choose_tiles, tile_noise
from ..merge import merge_top, sums_of_nothing
from ..plan import Plan, Scan
from ..types import Inputs, Options, ShardStats
from .head import Head, hidden_operands, listing_of, parts_of, redo_exactly, segments, token_rows, weight_operands
from .workspace import Workspace


def scan(
    launch: Launcher, plan: Plan, head: Head, options: Options, slots: Slots, keep: bool, logits: Tensor | None = None
) -> Workspace:
    """Over all of the head's rows. `logits` asks for all of them in fp32."""
    n, vocab_rows, slot_count = head.hiddens[0].shape[0], head.weights[0].shape[0], slots.token.shape[0]
    size, parts = min(plan.matmul_slots, slot_count), [rows for rows in plan.parts if rows.start < vocab_rows]
    if options.top_k > 1 and logits is None:
        logits = empty_logits(slots.rate, size, parts[0].stop, torch.float32)
    work = Workspace(launch, options, slots, n, vocab_rows, size, logits)
    if keep:
        work.keep(plan.keep, plan.kept_rows)
    for chunk in runs(slot_count, size):
        if plan.scan is Scan.SCREENED:
            _screen(launch, plan, head, work, chunk, parts)
        else:
            _scan_exactly(launch, head, work, chunk, parts)
        work.finish(chunk)
    return work


def _scan_exactly(launch: Launcher, head: Head, work: Workspace, chunk: slice, parts: list[slice]) -> None:
    hiddens = hidden_operands(launch, head, work.slots, chunk)
    for rows in parts:
        part = head.rows(rows)
        product = segments(hiddens, weight_operands(launch, part), head.precision)
        matmul(launch, LOGITS, product, work.slots.live_count, *work.epilogue(part.transform, chunk, rows))
        del product  # before the next part's weight is split
        if work.options.top_k and work.candidates.logits is not None:
            work.select_top(chunk, rows)


def _screen(launch: Launcher, plan: Plan, head: Head, work: Workspace, chunk: slice, parts: list[slice]) -> None:
    """All tiles in int8, and then those that each token needs, exactly."""
    options, slots, tile_count = work.options, work.slots, work.tile_sums.m.shape[0]
    mean, noise = mean_row(head.weights[0]), slots.rate.new_empty((tile_count, 3))
    hidden = quantize(launch, head.hiddens[0], mean, False, slots, chunk)
    unscaled = hidden.operand if plan.scales_late else None
    hiddens = [hidden.operand if unscaled is None else unscaled._replace(scale=None, shift=None)]
    hiddens += [token_rows(launch, u, head.precision, slots, chunk) for u in head.hiddens[1:]]
    for rows in parts:
        part = head.rows(rows)
        weight = quantize(launch, part.weights[0], mean, True)
        tile_noise(launch, weight, rows.start, noise)
        product = segments(hiddens, [weight.operand, *weight_operands(launch, part)[1:]], head.precision)
        transform = part.transform._replace(compensation=None)  # integer sums lose nothing
        matmul(launch, LOGITS, product, slots.live_count, *work.epilogue(transform, chunk, rows, unscaled=unscaled))
        del weight, product  # before the next part's are made

    if work.redone is None:
        work.redone = noise.new_zeros((tile_count, work.n), dtype=torch.uint8)
    limits = options.tolerance, options.logit_scale
    choose_tiles(launch, work.tile_sums, noise, hidden, slots, chunk, work.rows, *limits, work.redone)
    exact, listing = hidden_operands(launch, head, None), listing_of(slots)._replace(token=slots.token[chunk])
    for rows in parts:
        part = head.rows(rows)
        epilogue, _ = work.epilogue(part.transform, chunk, rows, scatters=True)
        redo_exactly(launch, exact, part, rows, work.redone, listing, chunk.stop - chunk.start, epilogue)


def shard_stats(launch: Launcher, work: Workspace | None, head: Head, inputs: Inputs, options: Options) -> ShardStats:
    """Adds the picked logits. `work` is None if the call is not dense, or if this rank has no rows."""
    picked = None if inputs.ids is None else _pick(launch, head, inputs.ids, options)
    top_logits = top_ids = None
    if options.top_k:
        tops = list(work.tops.values()) if work else [empty_top(inputs.labels, inputs.token_count, options.top_k)]
        top_logits, columns = merge_top([top.logits for top in tops], [top.columns for top in tops], options.top_k)
        top_ids = columns + options.first_id
    if work is None:
        return ShardStats(
            sums_of_nothing(inputs.inv_temperature) if options.dense else None, picked, top_logits, top_ids
        )
    return ShardStats(work.sums, picked, top_logits, top_ids, work.band_mass, work.redone)


def _pick(launch: Launcher, head: Head, ids: Tensor, options: Options) -> Tensor:
    precision = head.precision
    dtype, k = (options.dtype, 128) if precision == 1 else (torch.bfloat16, 64)
    pairs = zip(head.hiddens, head.weights, strict=True)
    types = [segment_type(dtype, parts_of(x, precision), parts_of(w, precision), precision, k) for x, w in pairs]
    return pick(launch, head.hiddens, head.weights, types, head.transform, ids, options.first_id)


def join_chunks(chunks: list[ShardStats]) -> ShardStats:
    """The statistics of consecutive chunks of tokens, as one."""

    def join(name: str) -> Tensor | None:
        parts = [getattr(chunk, name) for chunk in chunks]
        token_dim = 1 if name in ("sums", "band_mass", "redone") else 0
        return parts[0] if parts[0] is None or len(parts) == 1 else torch.cat(parts, token_dim)

    return ShardStats(*map(join, ShardStats._fields))
