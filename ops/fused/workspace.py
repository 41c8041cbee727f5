"""The buffers of one head's scan, and the epilogue that fills them."""

import torch
from torch import Tensor

from ...kernels.constants import ceil_div
from ...kernels.forward.band_mass import sum_bands
from ...kernels.forward.merge import merge_tiles
from ...kernels.forward.reduction import (
    Arguments,
    KeptExponentials,
    KeptExponents,
    TileSums,
    keep_exponentials,
    keep_exponents,
    keep_fp32_exponents,
    load_tokens,
    sum_tile,
)
from ...kernels.forward.top_k import Top, empty_candidates, empty_top, select_top
from ...kernels.launcher import Launcher
from ...kernels.matmul.launch import Epilogue
from ...kernels.operands import Operand, empty_logits
from ...kernels.packing import Slots
from ...kernels.statistics import PartialSums
from ...kernels.transform import Transform
from ..plan import Keep, band_rows_of
from ..types import Options


class Workspace:
    """For n tokens and a head of `rows`, which go through the matmul in chunks of `size` slots.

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
        self.launch, self.options, self.slots, self.n, self.rows, self.size = launch, options, slots, n, rows, size
        new, shape = slots.rate.new_empty, (ceil_div(rows, launch.tiles.n), size)
        self.tile_sums = TileSums(
            m=new(shape),
            s=new(shape),
            t=new(shape) if options.entropy else None,
            q=new(shape) if options.sum_p_squared else None,
            label_logit=new(size),
            logit_sum=new(shape) if options.mean_logit else None,
        )
        self.candidates = empty_candidates(slots.rate, shape, options.top_k, logits)
        # The results, by token.
        self.sums = new((len(PartialSums._fields), n))
        self.band_mass = new((ceil_div(rows, band_rows_of(options)), n)) if options.skip_mass else None
        self.tops: dict[int, Top] = {}  # by the first row of their part of the vocabulary
        self.redone: Tensor | None = None
        self.kept: KeptExponents | KeptExponentials | None = None

    def keep(self, form: Keep | None, rows: int) -> None:
        """Makes the epilogue keep the logits of the first `rows`."""
        m, slot_count = self.tile_sums.m, self.slots.token.shape[0]
        if form is Keep.EXPONENTIALS:
            self.kept = KeptExponentials(empty_logits(m, slot_count, rows, torch.bfloat16), self.slots)
            return
        if self.size < slot_count or rows < self.rows:
            m = m.new_empty((ceil_div(rows, self.launch.tiles.n), slot_count))
        dtype = torch.float32 if self.options.dtype == torch.float32 else torch.int16
        self.kept = KeptExponents(empty_logits(m, slot_count, rows, dtype), m, self.slots)

    def arguments(self, transform: Transform, chunk: slice, first_row: int = 0) -> Arguments:
        label, rate = self.slots.label, self.slots.rate
        if chunk.start:
            label, rate = label[chunk], rate[chunk]
        return Arguments(label, rate, first_row, transform, self.tile_sums, self.size, self.candidates)

    def epilogue(
        self, transform: Transform, chunk: slice, rows: slice, scatters: bool = False, unscaled: Operand | None = None
    ) -> tuple[Epilogue, Tensor | None]:
        """For a matmul over this chunk and these vocabulary rows; and that matmul's `out`.

        `scatters` says that a tile's rows are not adjacent. `unscaled` is an int8 operand whose scales it leaves out.
        """
        args, kept = self.arguments(transform, chunk, rows.start), self.kept
        if unscaled is not None:
            args = args._replace(unit=unscaled.scale, shift=unscaled.shift)
        if kept is None or rows.start >= kept[0].shape[1]:
            return Epilogue(load_tokens, sum_tile, args), None
        out, after = kept[0], keep_exponentials
        if out.shape != (chunk.stop - chunk.start, rows.stop - rows.start):
            out = out[chunk, rows]
        if isinstance(kept, KeptExponents):
            after = keep_fp32_exponents if out.dtype == torch.float32 else keep_exponents
        if scatters or out.itemsize > 2:  # the matmul stores only whole tiles of 16 bits
            return Epilogue(load_tokens, after, args._replace(kept=out, kept_stride=out.stride(0))), None
        return Epilogue(load_tokens, after, args), out

    def select_top(self, chunk: slice, rows: slice) -> None:
        if rows.start not in self.tops:
            self.tops[rows.start] = empty_top(self.sums, self.n, self.options.top_k)
        select_top(self.launch, self.candidates, self.slots, chunk, rows, self.tops[rows.start])

    def finish(self, chunk: slice) -> None:
        """Call it after a chunk's last matmul."""
        launch, tile_sums, kept = self.launch, self.tile_sums, self.kept
        if self.options.top_k and self.candidates.logits is None:
            self.select_top(chunk, slice(0, self.rows))
        merge_tiles(launch, tile_sums, self.slots, chunk, self.rows, self.sums)
        if self.band_mass is not None:
            tiles_per_band = band_rows_of(self.options) // launch.tiles.n
            sum_bands(launch, tile_sums, self.sums, self.slots, chunk, tiles_per_band, self.band_mass)
        if isinstance(kept, KeptExponents) and kept.m is not tile_sums.m:
            kept.m[:, chunk] = tile_sums.m[: kept.m.shape[0], : chunk.stop - chunk.start]
