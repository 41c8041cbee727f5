"""The plain-PyTorch backend: the kernels' twin, for any device. It works on one block of logits at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.constants import ABSENT, MIN_EXPONENT
from ..checks import BAD_LABEL, check_on_device
from ..core.logit_grad import softcap_slope
from ..core.shard_stats import empty_partial, merge_top, restore_infinity
from ..core.types import Inputs, LogitGrad, Options, Sink, Summary

BLOCK_TOKENS = 1024
BLOCK_COLUMNS = 2048
SLAB_BYTES = 128 * 2**20


def _runs(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """With fp32 sums and an fp32 result, whatever autocast says."""
    has_autocast = torch.amp.is_autocast_available(a.device.type)
    with torch.autocast(a.device.type, enabled=False) if has_autocast else contextlib.nullcontext():
        return a.float() @ b.float()


def _transform(raw: Tensor, columns: slice | Tensor, inputs: Inputs, options: Options) -> Tensor:
    x = raw
    if inputs.weight is not None:
        x = x + x * 0  # an overflow becomes NaN, which can pass neither for the cap nor for a ban
    if inputs.bias is not None:
        x = x + inputs.bias[columns].float()
    if options.logit_dtype is not None:
        x = x.to(options.logit_dtype).float()
    x = x * options.logit_scale
    if options.softcap is not None:
        x = options.softcap * torch.tanh(x / options.softcap)
    return x.clamp(min=ABSENT)


def _logits(tokens: Tensor, columns: slice, inputs: Inputs, options: Options) -> Tensor:
    if inputs.weight is None:
        return _transform(inputs.hidden[tokens, columns].float(), columns, inputs, options)
    raw = _matmul(inputs.hidden[tokens].to(options.dtype), inputs.weight[columns].to(options.dtype).T)
    return _transform(raw, columns, inputs, options)


def _local(ids: Tensor, columns: slice, options: Options) -> tuple[Tensor, Tensor]:
    """Each id's place among `columns` (0 if it has none), and whether it has one."""
    place = ids - (options.first_id + columns.start)
    inside = (ids >= 0) & (place >= 0) & (place < columns.stop - columns.start)
    return torch.where(inside, place, 0), inside


def _take(x: Tensor, ids: Tensor, columns: slice, options: Options) -> Tensor:
    place, inside = _local(ids, columns, options)
    return torch.where(inside, restore_infinity(x.gather(1, place)), 0)


def _partial(x: Tensor, labels: Tensor, inv_temperature: Tensor, columns: slice, options: Options) -> Tensor:
    ids = torch.arange(columns.start, columns.stop, device=x.device) + options.first_id
    others = x.masked_fill(ids == labels[:, None], ABSENT)
    m = others.amax(1)
    below = others - m[:, None]
    u = (below * inv_temperature[:, None]).exp()
    label_logit = _take(x, labels[:, None], columns, options)[:, 0].clamp(min=ABSENT)
    return torch.stack([m, u.sum(1), (u * below).sum(1), u.square().sum(1), label_logit])


def _merge(partials: Tensor, inv_temperature: Tensor) -> Tensor:
    m, s, t, q, label_logit = partials.unbind(1)
    top = m.amax(0)
    w = ((m - top) * inv_temperature).exp()
    sums = torch.stack([w * s, w * t + w * s * (m - top), w * w * q, label_logit]).sum(1)
    return torch.cat([top[None], sums])


def _pick(tokens: Tensor, ids: Tensor, inputs: Inputs, options: Options) -> Tensor:
    """The logits at `ids` alone."""
    place, inside = _local(ids, slice(0, options.real_rows), options)
    hidden = inputs.hidden[tokens].to(options.dtype)
    if inputs.weight is None:
        raw = hidden.gather(1, place).float()
    else:
        rows = (inputs.weight[column].to(options.dtype) for column in place.T)
        raw = torch.stack([(row.float() * hidden).sum(1) for row in rows], 1)
    return torch.where(inside, restore_infinity(_transform(raw, place, inputs, options)), 0)


def summarize(inputs: Inputs, options: Options, keep: bool) -> tuple[Summary, Any]:
    n, k, new = inputs.labels.shape[0], options.top_k, inputs.inv_temperature.new_zeros
    scored = (inputs.labels != options.ignore_index).nonzero()[:, 0]
    check_on_device(((inputs.labels[scored] >= 0) & (inputs.labels[scored] < options.vocab_size)).all(), BAD_LABEL)
    partial = empty_partial(inputs.inv_temperature)
    picked = new(n, 0 if inputs.ids is None else inputs.ids.shape[1])
    top_logits, top_ids = new(n, k).fill_(-torch.inf), new(n, k, dtype=torch.int32)
    kept = partial.new_empty(n, options.real_rows) if keep else None

    for tokens in scored.split(BLOCK_TOKENS):
        labels, inv_temperature = inputs.labels[tokens], inputs.inv_temperature[tokens]
        if inputs.ids is not None and not options.dense:
            picked[tokens] = _pick(tokens, inputs.ids[tokens], inputs, options)
            continue
        for columns in _runs(options.real_rows, BLOCK_COLUMNS):
            x = _logits(tokens, columns, inputs, options)
            parts = [partial[:, tokens], _partial(x, labels, inv_temperature, columns, options)]
            partial[:, tokens] = _merge(torch.stack(parts), inv_temperature)
            if inputs.ids is not None:
                picked[tokens] += _take(x, inputs.ids[tokens], columns, options)
            if k:
                ids = torch.arange(columns.start, columns.stop, device=x.device).int() + options.first_id
                candidates = [top_logits[tokens], x], [top_ids[tokens], ids.expand(x.shape)]
                top_logits[tokens], top_ids[tokens] = merge_top(*candidates, k)
            if kept is not None:
                kept[tokens, columns] = x
    summary = Summary(
        partial if options.dense else None,
        None if inputs.ids is None else picked,
        top_logits if k else None,
        top_ids if k else None,
    )
    return summary, kept


def finish(partials: Tensor, inputs: Inputs, options: Options) -> Tensor:
    c = inputs.inv_temperature
    m, s, t, q, label_logit = _merge(partials, c)
    maximum = torch.maximum(m, label_logit)
    w, label_shift = ((m - maximum) * c).exp(), (label_logit - maximum) * c
    others, own = w * s, label_shift.exp()
    total = others + own
    log_sum = torch.where(label_logit >= m, others.log1p(), total.log())
    weighted = w * t + others * (m - maximum) + own * (label_logit - maximum)
    log_probs = (label_shift - log_sum).masked_fill(label_logit == ABSENT, -torch.inf)
    entropy = log_sum - weighted * c / total
    sum_p_squared = (w * w * q + own * own) / (total * total)
    statistics = torch.stack([log_probs, entropy, maximum, log_sum, sum_p_squared, label_logit])
    return torch.where(inputs.labels != options.ignore_index, statistics, 0)


def _write(sink: Sink, rows: slice | Tensor, columns: slice, product: Tensor) -> None:
    if sink.base is not None:
        product = product + sink.base[rows, columns]
    if sink.scale is not None:
        product = product * sink.scale
    sink.out[rows, columns] = (sink.out[rows, columns] + product if sink.add else product).to(sink.out.dtype)


class _Slab(NamedTuple):
    start: int
    stop: int
    values: Tensor  # [len(tokens) or more, stop − start] fp32
    tokens: Tensor
    hidden: Tensor
    weight: Tensor | None
    dtype: torch.dtype

    def hidden_grad(self, sink: Sink) -> None:
        for run in _runs(len(self.tokens), BLOCK_TOKENS):
            if self.weight is None:
                _write(sink, self.tokens[run], slice(self.start, self.stop), self.values[run])
                continue
            weight = self.weight[self.start : self.stop]
            total = self.values.new_zeros(run.stop - run.start, weight.shape[1])
            for columns in _runs(len(weight), BLOCK_COLUMNS):
                total += _matmul(self.values[run, columns], weight[columns].to(self.dtype))
            _write(sink, self.tokens[run], slice(None), total)

    def weight_grad(self, sink: Sink) -> None:
        for columns in _runs(self.stop - self.start, BLOCK_COLUMNS):
            total = self.values.new_zeros(columns.stop - columns.start, self.hidden.shape[1])
            for run in _runs(len(self.tokens), BLOCK_TOKENS):
                total += _matmul(self.values[run, columns].T, self.hidden[self.tokens[run]].to(self.dtype))
            _write(sink, columns, slice(None), total)

    def bias_grad(self) -> Tensor:
        return self.values[: len(self.tokens)].sum(0)


def _gradient(
    tokens: Tensor, columns: slice, inputs: Inputs, options: Options, grad: LogitGrad, kept: Tensor | None
) -> Tensor:
    # One spare column takes the pins that lie elsewhere.
    width = columns.stop - columns.start
    block = grad.pin_values.new_zeros(len(tokens), width + 1)
    if grad.a is not None:
        x = _logits(tokens, columns, inputs, options) if kept is None else kept[tokens, columns]
        d = ((x - grad.statistics.maximum[tokens, None]) * inputs.inv_temperature[tokens, None]).clamp(MIN_EXPONENT, 0)
        factor = grad.a[tokens, None] if grad.b is None else grad.a[tokens, None] + grad.b[tokens, None] * d
        block[:, :width] = d.exp() * factor
        if options.softcap is not None:
            block[:, :width] *= softcap_slope(x, options.softcap)
    place, inside = _local(grad.pin_ids[tokens], columns, options)
    return block.scatter_(1, torch.where(inside, place, width), grad.pin_values[tokens])[:, :width]


def slabs(inputs: Inputs, options: Options, grad: LogitGrad, kept: Tensor | None) -> Iterator[_Slab]:
    live = grad.live.nonzero()[:, 0]
    # Kept logits are overwritten: a live token's new row is never after its old one.
    width = max(32, SLAB_BYTES // (4 * max(1, len(live)))) if kept is None else options.real_rows
    buffer = grad.pin_values.new_empty(len(live), min(width, options.real_rows)) if kept is None else kept
    for rows in reversed(_runs(options.real_rows, width)):
        values = buffer[:, : rows.stop - rows.start]
        for run in _runs(len(live), BLOCK_TOKENS):
            for part in _runs(values.shape[1], BLOCK_COLUMNS):
                columns = slice(rows.start + part.start, rows.start + part.stop)
                values[run, part] = _gradient(live[run], columns, inputs, options, grad, kept)
        yield _Slab(rows.start, rows.stop, values, live, inputs.hidden, inputs.weight, options.dtype)
