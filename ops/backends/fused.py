"""The Triton backend: lays the op's tensors out for the kernels, and sizes the slabs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.backward import products
from ...kernels.backward.slab import Coefficients, convert_kept, pin, recompute_slab
from ...kernels.constants import ceil_div, round_up
from ...kernels.forward import merge as statistics
from ...kernels.forward.pick import pick
from ...kernels.forward.scan import Kept, scan
from ...kernels.matmul.launch import Packed, as_operand, empty_operand, pack
from ...kernels.matmul.tiles import Tiles, target_of, tiles_for
from ...kernels.packing import Rows, aligned, select_rows
from ...kernels.transform import Transform, regain_for
from ..checks import BAD_LABEL, check_on_device
from ..core.shard_stats import empty_partial
from ..core.types import Inputs, LogitGrad, Options, Sink, Slab, Summary

SLAB_BYTES = 300 * 2**20


def _on_device_of(x: Tensor) -> Any:
    """Triton launches on the current device, and needs a CUDA context, which a new thread may not have yet."""
    if not x.is_cuda:
        return contextlib.nullcontext()
    if torch.cuda.current_device() != x.device.index:
        return torch.cuda.device(x.device)
    torch.cuda.set_device(x.device)
    return contextlib.nullcontext()


def _operands(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor, Transform, Tiles]:
    assert inputs.weight is not None
    hidden = as_operand(inputs.hidden.detach(), options.dtype)
    weight = as_operand(inputs.weight.detach()[: options.real_rows], options.dtype)
    tiles = tiles_for(target_of(hidden.device), options.dtype, options.tf32)
    transform = Transform(
        regain=regain_for(tiles, hidden.shape[1]),
        bias=None if inputs.bias is None else aligned(inputs.bias.detach().float()),
        round_like=None if options.logit_dtype is None else hidden.new_empty(1, dtype=options.logit_dtype),
        scale=None if options.logit_scale == 1 else options.logit_scale,
        softcap=options.softcap,
    )
    return hidden, weight, transform, tiles


def _select(labels: Tensor, inputs: Inputs, options: Options) -> Rows:
    return select_rows(labels, inputs.inv_temperature, options.ignore_index, options.first_id, options.vocab_size)


def summarize(inputs: Inputs, options: Options, keep: bool) -> tuple[Summary, Kept | None]:
    new = inputs.inv_temperature.new_empty
    partial = picked = top = kept = None
    with _on_device_of(inputs.hidden):
        hidden, weight, transform, tiles = _operands(inputs, options)
        if options.top_k:
            shape = (hidden.shape[0], options.top_k)
            top = new(shape).fill_(-torch.inf), new(shape, dtype=torch.int32).zero_()
        if options.dense:
            rows = _select(inputs.labels, inputs, options)
            check_on_device(rows.live_count[1], BAD_LABEL)
            if options.real_rows:
                flags = {"entropy": options.entropy, "sum_p_squared": options.sum_p_squared, "keep": keep}
                partial, kept = scan(hidden, weight, rows, transform, tiles, top=top, **flags)
            else:
                partial = empty_partial(inputs.inv_temperature)
        if inputs.ids is not None:
            picked = pick(hidden, weight, inputs.ids, options.first_id, transform, tiles)
    top_logits, top_ids = (None, None) if top is None else (top[0], top[1] + options.first_id)
    return Summary(partial, picked, top_logits, top_ids), kept


def finish(partials: Tensor, inputs: Inputs, options: Options) -> Tensor:
    with _on_device_of(partials):
        return statistics.finish(partials, inputs.labels, inputs.inv_temperature, options.ignore_index)


def _output(sink: Sink, unscale: Tensor | None = None) -> products.Output:
    write_to, add_to = (None, sink.out) if sink.add else (sink.out, None)
    return products.Output(write_to, add_to, sink.base, sink.scale, unscale, sink.out.shape[1])


def _realigned(x: Tensor) -> Tensor:
    """The one-pass loss saves a slab, and a hook that offloads saved tensors may drop their rows' padding."""
    return as_operand(x, x.dtype)


class _DenseSlab(NamedTuple):
    start: int
    stop: int
    values: Tensor  # [slots, stop − start], in the operands' dtype
    unscale: Tensor | None
    rows: Rows
    hidden: Packed
    weight: Tensor
    tiles: Tiles

    def hidden_grad(self, sink: Sink) -> None:
        values, weight = map(_realigned, (self.values, self.weight))
        with _on_device_of(values):
            products.hidden_grad(values, weight, self.rows, _output(sink, self.unscale), self.tiles)

    def weight_grad(self, sink: Sink) -> None:
        values, (packed, unpacked, *place) = _realigned(self.values), self.hidden
        hidden = Packed(_realigned(packed), None if unpacked is None else _realigned(unpacked), *place)
        with _on_device_of(values):
            products.weight_grad(values, hidden, self.rows, _output(sink, self.unscale), self.tiles, sink.share_device)

    def bias_grad(self) -> Tensor:
        ones = self.values.new_ones(self.values.shape[0], 16)
        return _column_sums(self._replace(hidden=Packed(ones, None, 0, 0)), ones)


class _SparseSlab(NamedTuple):
    """All rows at once, when only the pins have gradient."""

    start: int
    stop: int
    columns: Tensor  # [N, 1 + P]; -1 for none
    values: Tensor  # [N, 1 + P] fp32
    hidden: Tensor
    weight: Tensor

    def hidden_grad(self, sink: Sink) -> None:
        with _on_device_of(self.values):
            products.sparse_hidden_grad(self.columns, self.values, self.weight, _output(sink))

    def weight_grad(self, sink: Sink) -> None:
        with _on_device_of(self.values):
            products.sparse_weight_grad(self.columns, self.values, self.hidden, self.stop, _output(sink))

    def bias_grad(self) -> Tensor:
        ones = self.values.new_ones(self.values.shape[0], 1)
        return _column_sums(self._replace(hidden=ones), ones)


def _column_sums(slab: Slab, ones: Tensor) -> Tensor:
    """The bias is a weight whose input is 1."""
    sums = ones.new_empty(slab.stop - slab.start, ones.shape[1], dtype=torch.float32)
    slab.weight_grad(Sink(sums))
    return sums[:, 0]


def _fit_fp16(grad: LogitGrad) -> tuple[LogitGrad, Tensor]:
    """Scales the gradient by a power of two to just under fp16's largest number, and returns the inverse."""
    assert grad.a is not None
    pins = torch.where(grad.pin_ids >= 0, grad.pin_values, 0).abs().amax(1)
    # Off the label, exp(d) ≤ (1 − p) / p and exp(d)·|d| ≤ ent·Z. The floors keep the scaled a and b finite.
    stats = grad.statistics
    peak = (-stats.log_probs).expm1().clamp(2**-100, 1)
    dense = grad.a.abs() * peak
    if grad.b is not None:
        spread = torch.minimum(peak * (1 - peak.log()), stats.entropy * stats.log_sum.exp())
        dense = dense + grad.b.abs() * spread.clamp(min=2**-94)
    bound = torch.maximum(pins, dense)
    largest = torch.where(grad.live, bound.nan_to_num(0, 0), 0).amax()
    unscale = torch.exp2(largest.log2().ceil().clamp(min=-100) - 15)
    b = None if grad.b is None else grad.b / unscale
    return grad._replace(a=grad.a / unscale, b=b, pin_values=grad.pin_values / unscale), unscale


def _by_slot(grad: LogitGrad, rows: Rows) -> Coefficients:
    live = torch.arange(rows.token.shape[0], device=rows.token.device) < rows.live_count[0]
    token = torch.where(live, rows.token, 0)
    stacked = torch.stack([x for x in (grad.statistics.maximum, grad.a, grad.b) if x is not None])
    maximum, a, *b = torch.where(live, stacked[:, token], 0)
    return Coefficients(rows.rate, maximum, a, b[0] if b else None)


@functools.lru_cache(maxsize=1024)
def _slab_width(most: int, columns: int, h: int, tiles: Tiles, processors: int) -> int:
    """Up to `most` columns, such that the tiles of a slab's dW fill whole waves of the processors."""
    if columns <= most:
        return columns

    def occupancy(width: int) -> float:
        count = ceil_div(width, tiles.m) * ceil_div(h, tiles.n)
        return count / round_up(count, processors)

    widest = max(1, most // tiles.n)
    return max((n * tiles.n for n in range(widest, widest // 2, -1)), key=occupancy)


def slabs(inputs: Inputs, options: Options, grad: LogitGrad, kept: Kept | None) -> Iterator[Slab]:
    hidden, weight, transform, tiles = _operands(inputs, options)
    if grad.a is None:
        columns = grad.pin_ids - options.first_id
        inside = grad.live[:, None] & (columns >= 0) & (columns < options.real_rows)
        yield _SparseSlab(0, options.real_rows, torch.where(inside, columns, -1), grad.pin_values, hidden, weight)
        return

    grad, unscale = _fit_fp16(grad) if options.dtype == torch.float16 else (grad, None)
    pins = aligned(grad.pin_ids), aligned(grad.pin_values)
    with _on_device_of(hidden):
        rows = _select(torch.where(grad.live, inputs.labels, options.ignore_index), inputs, options)
        coefficients, packed = _by_slot(grad, rows), pack(hidden, rows, tiles)
    slots, h = packed.packed.shape
    if kept is None:
        # The fp32 dH and the final one are never both there beside the slab, so the slab can borrow from them.
        most = SLAB_BYTES // slots // hidden.itemsize + (0 if options.sequence_parallel else h)
        width = _slab_width(most, options.real_rows, h, tiles, target_of(hidden.device).processors)
        buffer = empty_operand(hidden, slots, width)
    else:
        width, buffer = options.real_rows, kept.exponents.view(options.dtype)

    for start in reversed(range(0, options.real_rows, width)):
        part = weight[start : start + width]
        values = buffer[:, : part.shape[0]]
        with _on_device_of(hidden):
            if kept is None:
                bias = None if transform.bias is None else transform.bias[start:]
                recompute_slab(packed, part, rows, coefficients, transform._replace(bias=bias), tiles, values)
            else:
                convert_kept(kept, rows, coefficients, transform, tiles, values)
            pin(*pins, rows, options.first_id + start, values)
        yield _DenseSlab(start, start + part.shape[0], values, unscale, rows, packed, part, tiles)
