"""One head's scan of this rank's vocabulary rows: from hidden states to `ShardStats`, and the logits that it keeps."""

import torch
from torch import Tensor

from ...kernels.constants import ceil_div, runs
from ...kernels.forward import reduction
from ...kernels.forward.band_mass import sum_bands
from ...kernels.forward.merge import merge_tiles
from ...kernels.forward.pick import pick
from ...kernels.forward.reduction import Arguments, KeptExponentials, KeptExponents, TileSums
from ...kernels.forward.top_k import Candidates, empty_candidates, empty_top, select_top
from ...kernels.launcher import Launcher
from ...kernels.matmul.launch import Epilogue, matmul
from ...kernels.matmul.segments import segment_type
from ...kernels.matmul.tiling import LOGITS
from ...kernels.operands import empty_logits
from ...kernels.packing import Slots
from ...kernels.screen.quantize import mean_row, quantize
from ...kernels.screen.redo import choose_tiles, tile_noise
from ...kernels.statistics import PartialSums
from ...kernels.transform import Transform
from ..merge import merge_top, sums_of_nothing
from ..plan import Keep, Plan, Scan, band_rows_of
from ..types import Inputs, Options, ShardStats
from .head import Head, hidden_operands, listing_of, parts_of, redo_exactly, segments, token_rows, weight_operands

_EPILOGUES = {Keep.EXPONENTS: reduction.keep_exponents, Keep.EXPONENTIALS: reduction.keep_exponentials}


# How exponents are kept: the dtype, and in fixed point the steps for each factor of 2. Their error is then well below
# that of rounding the slab, and their range (2⁻⁶⁴ and 2⁻³²) is beyond any use of it.
_EXPONENTS = {
    torch.bfloat16: (torch.int16, 1024.0),
    torch.float16: (torch.int16, 2048.0),
    torch.float32: (torch.float32, None),
}


class Workspace:
    """The buffers of one head's scan, which goes through the slots in chunks of `size`.

    With `logits`, the epilogue also stores the fp32 logits of each part of the vocabulary there.
    """

    def __init__(
        self,
        launch: Launcher,
        options: Options,
        slots: Slots,
        n: int,
        rows: int,
        size: int,
        logits: Tensor | None = None,
    ) -> None:
        self.launch, self.options, self.slots, self.rows = launch, options, slots, rows
        new, shape = slots.rate.new_empty, (ceil_div(rows, launch.tiles.n), size)
        optional = [
            new(shape) if wanted else None for wanted in (options.entropy, options.sum_p_squared, options.mean_logit)
        ]
        self.tile_sums = TileSums(new(shape), new(shape), optional[0], optional[1], new(size), optional[2])
        self.candidates = (
            empty_candidates(slots.rate, shape, options.top_k, logits)
            if options.top_k or logits is not None
            else Candidates()
        )
        self.sums, self.n, self.tops = new((len(PartialSums._fields), n)), n, {}
        self.band_mass = new((ceil_div(rows, band_rows_of(options)), n)) if options.skip_mass else None

    def arguments(
        self,
        transform: Transform,
        chunk: slice,
        first_row: int = 0,
        kept: Tensor | None = None,
        steps: float | None = None,
    ) -> Arguments:
        """Those with which a matmul over this chunk, from this vocabulary row on, fills its share of the sums."""
        label, rate, sums = self.slots.label, self.slots.rate, self.tile_sums
        if chunk.start:
            label, rate = label[chunk], rate[chunk]
        stride = None if kept is None else kept.stride(0)
        return Arguments(label, rate, first_row, transform, sums, sums.m.shape[1], self.candidates, kept, stride, steps)

    def select_top(self, chunk: slice, rows: slice) -> None:
        if rows.start not in self.tops:
            self.tops[rows.start] = empty_top(self.sums, self.n, self.options.top_k)
        select_top(self.launch, self.candidates, self.slots, chunk, rows, self.tops[rows.start])

    def finish(self, chunk: slice) -> None:
        """Call it after a chunk's last matmul."""
        if self.options.top_k and self.candidates.logits is None:
            self.select_top(chunk, slice(0, self.rows))
        merge_tiles(self.launch, self.tile_sums, self.slots, chunk, self.rows, self.sums)
        if self.band_mass is not None:
            tiles_per_band = band_rows_of(self.options) // self.launch.tiles.n
            sum_bands(self.launch, self.tile_sums, self.sums, self.slots, chunk, tiles_per_band, self.band_mass)


def scan(
    launch: Launcher, plan: Plan, head: Head, options: Options, slots: Slots, keep: bool, logits: Tensor | None = None
) -> tuple[Workspace, Tensor | None, KeptExponents | KeptExponentials | None]:
    """Over all of the head's rows. Returns the sums, the tiles that were redone exactly, and the kept logits.

    `logits` asks for all of them in fp32.
    """
    hidden, slot_count = head.hiddens[0], slots.token.shape[0]
    n, vocab_rows, size = hidden.shape[0], head.weights[0].shape[0], min(plan.matmul_slots, slot_count)
    parts = [rows for rows in plan.parts if rows.start < vocab_rows]
    if options.top_k > 1 and logits is None:
        logits = empty_logits(hidden, size, parts[0].stop, torch.float32)
    work = Workspace(launch, options, slots, n, vocab_rows, size, logits)
    values = maxima = redone = None
    dtype, steps = _EXPONENTS[options.dtype]
    if keep:
        dtype = torch.bfloat16 if plan.keep is Keep.EXPONENTIALS else dtype
        values, maxima = empty_logits(hidden, slot_count, plan.kept_rows, dtype), work.tile_sums.m
        if size < slot_count or plan.kept_rows < vocab_rows:
            maxima = maxima.new_empty((ceil_div(plan.kept_rows, launch.tiles.n), slot_count))

    def epilogue(
        transform: Transform, chunk: slice, rows: slice, scatters: bool = False
    ) -> tuple[Epilogue, Tensor | None]:
        """And the matmul's `out`, which must be of 16 bits and take whole tiles."""
        if values is None or rows.start >= plan.kept_rows:
            return Epilogue(
                reduction.load_tokens, reduction.sum_tile, work.arguments(transform, chunk, rows.start)
            ), None
        out = values if size == slot_count and rows.stop - rows.start == plan.kept_rows else values[chunk, rows]
        direct, out = (out, None) if scatters or out.itemsize > 2 else (None, out)
        return Epilogue(
            reduction.load_tokens, _EPILOGUES[plan.keep], work.arguments(transform, chunk, rows.start, direct, steps)
        ), out

    if plan.scan is Scan.SCREENED:
        mean, to_gather = mean_row(head.weights[0]), hidden_operands(launch, head, None)
        tile_count = work.tile_sums.m.shape[0]
        noise, redone = slots.rate.new_empty((tile_count, 2)), hidden.new_zeros((tile_count, n), dtype=torch.uint8)

    for chunk in runs(slot_count, size):
        if redone is None:
            hiddens = hidden_operands(launch, head, slots, chunk)
            for rows in parts:
                part = head.rows(rows)
                product = segments(hiddens, weight_operands(launch, part), head.precision)
                matmul(launch, LOGITS, product, slots.live_count, *epilogue(part.transform, chunk, rows))
                del product  # before the next part's weight is split
                if options.top_k and logits is not None:
                    work.select_top(chunk, rows)
        else:
            rounded = quantize(launch, hidden, mean, False, slots, chunk)
            hiddens = [rounded.operand, *[token_rows(launch, u, 1, slots, chunk) for u in head.hiddens[1:]]]
            for rows in parts:
                part = head.rows(rows)
                weight = quantize(launch, part.weights[0], mean, True)
                tile_noise(launch, weight, rows.start, noise)
                product = segments(hiddens, [weight.operand, *weight_operands(launch, part)[1:]], 1)
                transform = part.transform._replace(compensation=None)  # integer sums lose nothing
                matmul(launch, LOGITS, product, slots.live_count, *epilogue(transform, chunk, rows))
                del weight, product  # before the next part's is made
            choose_tiles(
                launch, work.tile_sums, noise, rounded, slots, chunk, options.tolerance, options.logit_scale, redone
            )
            listing = listing_of(slots)._replace(token=slots.token[chunk])
            for rows in parts:
                part = head.rows(rows)
                exactly, _ = epilogue(part.transform, chunk, rows, scatters=True)
                redo_exactly(launch, to_gather, part, rows, redone, listing, chunk.stop - chunk.start, exactly)
            del rounded
        del hiddens  # before the next chunk's are made
        work.finish(chunk)
        if maxima is not None and maxima is not work.tile_sums.m:
            maxima[:, chunk] = work.tile_sums.m[: len(maxima), : chunk.stop - chunk.start]

    if values is None or maxima is None:
        return work, redone, None
    return (
        work,
        redone,
        KeptExponentials(values, slots)
        if plan.keep is Keep.EXPONENTIALS
        else KeptExponents(values, maxima, slots, steps),
    )


def shard_stats(
    launch: Launcher, work: Workspace | None, head: Head, inputs: Inputs, options: Options, redone: Tensor | None = None
) -> ShardStats:
    """Adds the picked logits. `work` is None if the call is not dense, or if this rank has no rows."""
    sums = work.sums if work else sums_of_nothing(inputs.inv_temperature) if options.dense else None
    picked = top_logits = top_ids = None
    if inputs.ids is not None:
        dtype, precision = torch.bfloat16 if head.precision > 1 else options.dtype, head.precision
        pairs = zip(head.hiddens, head.weights, strict=True)
        k = 128 if precision == 1 else 64
        types = [segment_type(dtype, parts_of(x, precision), parts_of(w, precision), precision, k) for x, w in pairs]
        picked = pick(launch, head.hiddens, head.weights, types, head.transform, inputs.ids, options.first_id)
    if options.top_k:
        tops = list(work.tops.values()) if work else [empty_top(inputs.labels, inputs.token_count, options.top_k)]
        top_logits, columns = merge_top([top.logits for top in tops], [top.columns for top in tops], options.top_k)
        top_ids = columns + options.first_id
    return ShardStats(sums, picked, top_logits, top_ids, work.band_mass if work else None, redone)


def join_chunks(chunks: list[ShardStats]) -> ShardStats:
    """The statistics of consecutive chunks of tokens, as one."""
    if len(chunks) == 1:
        return chunks[0]
    token_dims = ShardStats(sums=1, picked=0, top_logits=0, top_ids=0, band_mass=1, redone=1)  # type: ignore[arg-type]
    return ShardStats(
        *[None if x[0] is None else torch.cat(x, dim) for *x, dim in zip(*chunks, token_dims, strict=True)]
    )
