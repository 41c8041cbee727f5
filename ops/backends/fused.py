"""The Triton backend: lays the op's tensors out for the kernels, and sizes the slabs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.backward import products
from ...kernels.backward.slab import Coefficients, convert_kept, pin, recompute_slab
from ...kernels.constants import ceil_div, round_up, runs
from ...kernels.forward.merge import merge_ranks
from ...kernels.forward.pick import pick
from ...kernels.forward.scan import KeptExponents, scan
from ...kernels.forward.top_k import Top
from ...kernels.matmul.tiles import Tiles, target_of, tiles_for
from ...kernels.operands import aligned, as_operand, empty_operand
from ...kernels.packing import PackedHidden, Slots, assign_slots, labels_are_valid, pack
from ...kernels.transform import Transform, compensation_for
from ..checks import BAD_LABEL, check_on_device
from ..core.shard_stats import sums_of_nothing
from ..core.types import Destination, Inputs, LogitGrad, Options, ShardStats, Slab

SLAB_BYTES = 300 * 2**20


def _on_device_of(x: Tensor) -> Any:
    """Triton launches on the current device, and needs a CUDA context, which a new thread may not have yet."""
    if not x.is_cuda:
        return contextlib.nullcontext()
    if torch.cuda.current_device() != x.device.index:
        return torch.cuda.device(x.device)
    torch.cuda.set_device(x.device)
    return contextlib.nullcontext()


class _Head(NamedTuple):
    """All that a kernel needs in order to make logits."""

    hidden: Tensor
    weight: Tensor
    transform: Transform
    tiles: Tiles

    def rows(self, vocab_rows: slice) -> "_Head":
        bias = None if self.transform.bias is None else self.transform.bias[vocab_rows]
        return self._replace(weight=self.weight[vocab_rows], transform=self.transform._replace(bias=bias))


def _head(inputs: Inputs, options: Options) -> _Head:
    assert inputs.weight is not None
    hidden = as_operand(inputs.hidden.detach(), options.dtype)
    weight = as_operand(inputs.weight.detach()[: options.real_rows], options.dtype)
    tiles = tiles_for(target_of(hidden.device), options.dtype, options.tf32)
    transform = Transform(
        compensation=compensation_for(tiles, hidden.shape[1]),
        bias=None if inputs.bias is None else aligned(inputs.bias.detach().float()),
        round_like=None if options.logit_dtype is None else hidden.new_empty(1, dtype=options.logit_dtype),
        scale=None if options.logit_scale == 1 else options.logit_scale,
        softcap=options.softcap,
    )
    return _Head(hidden, weight, transform, tiles)


def _slots(labels: Tensor, inputs: Inputs, options: Options) -> Slots:
    return assign_slots(labels, inputs.inv_temperature, options.ignore_index, options.first_id, options.vocab_size)


def shard_stats(inputs: Inputs, options: Options, keep: bool) -> tuple[ShardStats, KeptExponents | None]:
    new = inputs.inv_temperature.new_empty
    sums = picked = top = kept = None
    with _on_device_of(inputs.hidden):
        hidden, weight, transform, tiles = _head(inputs, options)
        if options.top_k:
            shape = (inputs.token_count, options.top_k)
            top = Top(new(shape).fill_(-torch.inf), new(shape, dtype=torch.int32).zero_())
        if options.dense:
            slots = _slots(inputs.labels, inputs, options)
            check_on_device(labels_are_valid(slots), BAD_LABEL)
            if options.real_rows:
                flags = {name: getattr(options, name) for name in ("entropy", "sum_p_squared", "mean_logit")}
                sums, kept = scan(hidden, weight, slots, transform, tiles, top=top, keep=keep, **flags)
            else:
                sums = sums_of_nothing(inputs.inv_temperature)
        if inputs.ids is not None:
            picked = pick(hidden, weight, inputs.ids, options.first_id, transform, tiles)
    top_logits, top_ids = (None, None) if top is None else (top.logits, top.columns + options.first_id)
    return ShardStats(sums, picked, top_logits, top_ids), kept


def token_stats(rank_sums: Tensor, inputs: Inputs, options: Options) -> Tensor:
    with _on_device_of(rank_sums):
        return merge_ranks(rank_sums, inputs.labels, inputs.inv_temperature, options.ignore_index, options.vocab_size)


def _output(destination: Destination, unscale: Tensor | None = None) -> products.Output:
    out = destination.out
    write_to, add_to = (None, out) if destination.add else (out, None)
    return products.Output(write_to, add_to, destination.base, destination.scale, unscale, width=out.shape[1])


def _realigned(x: Tensor) -> Tensor:
    """The one-pass loss saves a slab, and a hook that offloads saved tensors may drop their rows' padding."""
    return as_operand(x, x.dtype)


class _DenseValues(NamedTuple):
    values: Tensor  # [slots, vocabulary rows], in the operands' dtype
    unscale: Tensor | None
    slots: Slots
    hidden: PackedHidden
    weight: Tensor
    tiles: Tiles

    def hidden_grad(self, destination: Destination) -> None:
        values, weight = _realigned(self.values), _realigned(self.weight)
        with _on_device_of(values):
            products.hidden_grad(values, weight, self.slots, _output(destination, self.unscale), self.tiles)

    def weight_grad(self, destination: Destination) -> None:
        values, output = _realigned(self.values), _output(destination, self.unscale)
        unpacked = None if self.hidden.unpacked is None else _realigned(self.hidden.unpacked)
        hidden = self.hidden._replace(packed=_realigned(self.hidden.packed), unpacked=unpacked)
        with _on_device_of(values):
            products.weight_grad(values, hidden, self.slots, output, self.tiles, destination.share_device)

    def bias_grad(self) -> Tensor:
        ones = self.values.new_ones(self.hidden.packed.shape[0], 16)
        return _bias_grad(self._replace(hidden=PackedHidden(ones, None, 0, 0)), ones)


class _PinnedValues(NamedTuple):
    """All the vocabulary rows at once, when only the pins have gradient."""

    pin_rows: Tensor  # [N, 1 + P], counted from this rank's first vocabulary row; -1 for none
    values: Tensor  # [N, 1 + P] fp32
    hidden: Tensor
    weight: Tensor

    def hidden_grad(self, destination: Destination) -> None:
        with _on_device_of(self.values):
            products.pinned_hidden_grad(self.pin_rows, self.values, self.weight, _output(destination))

    def weight_grad(self, destination: Destination) -> None:
        with _on_device_of(self.values):
            products.pinned_weight_grad(self.pin_rows, self.values, self.hidden, len(self.weight), _output(destination))

    def bias_grad(self) -> Tensor:
        ones = self.values.new_ones(self.values.shape[0], 1)
        return _bias_grad(self._replace(hidden=ones), ones)


def _bias_grad(values: _DenseValues | _PinnedValues, ones: Tensor) -> Tensor:
    """The bias is a weight whose input is 1. `values` has `ones` for its hidden states."""
    sums = ones.new_empty(len(values.weight), ones.shape[1], dtype=torch.float32)
    values.weight_grad(Destination(sums))
    return sums[:, 0]


def _fit_fp16(grad: LogitGrad) -> tuple[LogitGrad, Tensor]:
    """Scales the gradient by a power of two to just under fp16's largest number, and returns the inverse."""
    assert grad.a is not None
    pins = torch.where(grad.pin_ids >= 0, grad.pin_values, 0).abs().amax(1)
    # Off the label, exp(d) ≤ (1 − p) / p and exp(d)·|d| ≤ ent·Z. The floors keep the scaled a and b finite.
    stats = grad.stats
    peak = (-stats.log_probs).expm1().clamp(2**-100, 1)
    dense = grad.a.abs() * peak
    if grad.b is not None:
        spread = torch.minimum(peak * (1 - peak.log()), stats.entropy * stats.log_sum.exp())
        dense = dense + grad.b.abs() * spread.clamp(min=2**-94)
    if grad.c is not None:
        dense = dense + grad.c.abs()
    bound = torch.maximum(pins, dense)
    largest = torch.where(grad.live, bound.nan_to_num(0, 0), 0).amax()
    unscale = torch.exp2(largest.log2().ceil().clamp(min=-100) - 15)
    linear = {name: getattr(grad, name) for name in ("a", "b", "c", "pin_values")}
    return grad._replace(**{name: x / unscale for name, x in linear.items() if x is not None}), unscale


def _coefficients(grad: LogitGrad, slots: Slots) -> Coefficients:
    """Moves the coefficients from the order of the tokens to that of the slots."""
    live = torch.arange(slots.token.shape[0], device=slots.token.device) < slots.live_count[0]
    token = torch.where(live, slots.token, 0)
    by_token = {"maximum": grad.stats.maximum, "a": grad.a, "b": grad.b, "c": grad.c}
    given = {name: x for name, x in by_token.items() if x is not None}
    by_slot = torch.where(live, torch.stack(list(given.values()))[:, token], 0)
    return Coefficients(rate=slots.rate, **dict(zip(given, by_slot, strict=True)))


@functools.lru_cache(maxsize=1024)
def _slab_width(most: int, vocab_rows: int, h: int, tiles: Tiles, processors: int) -> int:
    """Up to `most` vocabulary rows, such that the tiles of a slab's dW fill whole waves of the processors."""
    if vocab_rows <= most:
        return vocab_rows

    def occupancy(width: int) -> float:
        count = ceil_div(width, tiles.m) * ceil_div(h, tiles.n)
        return count / round_up(count, processors)

    widest = max(1, most // tiles.n)
    return max((n * tiles.n for n in range(widest, widest // 2, -1)), key=occupancy)


def slabs(inputs: Inputs, options: Options, grad: LogitGrad, kept: KeptExponents | None) -> Iterator[Slab]:
    head = _head(inputs, options)
    hidden, tiles = head.hidden, head.tiles
    if grad.a is None:
        rows = grad.pin_ids - options.first_id
        inside = grad.live[:, None] & (rows >= 0) & (rows < options.real_rows)
        pinned = _PinnedValues(torch.where(inside, rows, -1), grad.pin_values, hidden, head.weight)
        yield Slab(pinned, slice(0, options.real_rows))
        return

    grad, unscale = _fit_fp16(grad) if options.dtype == torch.float16 else (grad, None)
    pins = aligned(grad.pin_ids), aligned(grad.pin_values)
    with _on_device_of(hidden):
        slots = _slots(torch.where(grad.live, inputs.labels, options.ignore_index), inputs, options)
        coefficients, packed = _coefficients(grad, slots), pack(hidden, slots, tiles.tma)
    slot_count, h = packed.packed.shape
    if kept is None:
        # The final dH is made only after the slab is freed, so until then the slab can have that memory too.
        most = SLAB_BYTES // slot_count // hidden.itemsize + (0 if options.sequence_parallel else h)
        width = _slab_width(most, options.real_rows, h, tiles, target_of(hidden.device).processors)
        buffer = empty_operand(hidden, slot_count, width)
    else:
        width, buffer = options.real_rows, kept.exponents.view(options.dtype)

    # From the end, so that the last slab is a full one: its dW has to hide the reduction of dH.
    order = runs(options.real_rows, width)[::-1]
    for vocab_rows in order:
        part = head.rows(vocab_rows)
        values = buffer[:, : len(part.weight)]
        with _on_device_of(hidden):
            if kept is None:
                recompute_slab(packed, part.weight, slots, coefficients, part.transform, tiles, values)
            else:
                convert_kept(kept, slots, coefficients, part.transform, tiles, values)
            pin(*pins, slots, options.first_id + vocab_rows.start, values)
        dense = _DenseValues(values, unscale, slots, packed, part.weight, tiles)
        yield Slab(dense, vocab_rows, opens_tokens=vocab_rows is order[0], is_last=vocab_rows is order[-1])
