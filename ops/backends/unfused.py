"""The plain-PyTorch backend: the kernels' twin, for any device. It works on one block of logits at a time."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.constants import ABSENT, MIN_EXPONENT, runs
from ...kernels.statistics import PartialSums, TokenStats
from ..checks import BAD_LABEL, check_on_device
from ..core.logit_grad import softcap_slope
from ..core.shard_stats import merge_top, restore_infinity, sums_of_nothing
from ..core.types import Destination, Inputs, LogitGrad, Options, ShardStats, Slab

BLOCK_TOKENS = 1024
BLOCK_ROWS = 2048  # of the vocabulary
BLOCK_HIDDEN = 2048  # bounds the fp32 copies of the operands


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """With fp32 sums and an fp32 result, whatever autocast says."""
    has_autocast = torch.amp.is_autocast_available(a.device.type)
    with torch.autocast(a.device.type, enabled=False) if has_autocast else contextlib.nullcontext():
        return a.float() @ b.float()


def _token_blocks(inputs: Inputs, options: Options) -> list[Tensor]:
    """The scored tokens. Both passes must use these blocks: a matmul of another shape gives logits with other last
    bits, and a low temperature or `logit_dtype` magnifies those into a wrong probability."""
    scored = (inputs.labels != options.ignore_index).nonzero()[:, 0]
    return [block for block in scored.split(BLOCK_TOKENS) if len(block)]


def _transform(raw: Tensor, vocab_rows: slice | Tensor, inputs: Inputs, options: Options) -> Tensor:
    x = raw
    if inputs.weight is not None:
        x = x + x * 0  # turns inf into NaN, so that softcap or a -inf bias cannot hide an overflow
    if inputs.bias is not None:
        x = x + inputs.bias[vocab_rows].float()
    if options.logit_dtype is not None:
        x = x.to(options.logit_dtype).float()
    x = x * options.logit_scale
    if options.softcap is not None:
        x = options.softcap * torch.tanh(x / options.softcap)
    return x.clamp(min=ABSENT)


def _logits(tokens: Tensor, vocab_rows: slice, inputs: Inputs, options: Options) -> Tensor:
    if inputs.weight is None:
        return _transform(inputs.hidden[tokens, vocab_rows].float(), vocab_rows, inputs, options)
    raw = inputs.inv_temperature.new_zeros(len(tokens), vocab_rows.stop - vocab_rows.start)
    for k in runs(inputs.hidden.shape[1], BLOCK_HIDDEN):
        raw += _matmul(inputs.hidden[tokens, k].to(options.dtype), inputs.weight[vocab_rows, k].to(options.dtype).T)
    return _transform(raw, vocab_rows, inputs, options)


def _locate(ids: Tensor, vocab_rows: slice, options: Options) -> tuple[Tensor, Tensor]:
    """Each id's place among `vocab_rows` (0 if it has none), and whether it has one."""
    place = ids - (options.first_id + vocab_rows.start)
    inside = (ids >= 0) & (place >= 0) & (place < vocab_rows.stop - vocab_rows.start)
    return torch.where(inside, place, 0), inside


def _take(x: Tensor, ids: Tensor, vocab_rows: slice, options: Options) -> Tensor:
    place, inside = _locate(ids, vocab_rows, options)
    return torch.where(inside, restore_infinity(x.gather(1, place)), 0)


def _ids_of(vocab_rows: slice, like: Tensor, options: Options) -> Tensor:
    return torch.arange(vocab_rows.start, vocab_rows.stop, dtype=torch.int32, device=like.device) + options.first_id


def _block_sums(x: Tensor, labels: Tensor, inv_temperature: Tensor, vocab_rows: slice, options: Options) -> Tensor:
    below = x.masked_fill(_ids_of(vocab_rows, x, options) == labels[:, None], ABSENT)
    m = below.amax(1)
    below -= m[:, None]
    u = (below * inv_temperature[:, None]).exp_()
    label_logit = _take(x, labels[:, None], vocab_rows, options)[:, 0].clamp(min=ABSENT)
    s, t, q = u.sum(1), (u * below).sum(1), u.square().sum(1)
    return torch.stack(PartialSums(m=m, s=s, t=t, q=q, label_logit=label_logit, logit_sum=x.sum(1)))


def _merge(stacked: Tensor, inv_temperature: Tensor) -> PartialSums:
    """Merges [parts, fields, tokens]."""
    parts = PartialSums(*stacked.unbind(1))
    m = parts.m.amax(0)
    w = ((parts.m - m) * inv_temperature).exp()
    return PartialSums(
        m=m,
        s=(w * parts.s).sum(0),
        t=(w * parts.t + w * parts.s * (parts.m - m)).sum(0),
        q=(w * w * parts.q).sum(0),
        label_logit=parts.label_logit.sum(0),
        logit_sum=parts.logit_sum.sum(0),
    )


def _pick(tokens: Tensor, ids: Tensor, inputs: Inputs, options: Options) -> Tensor:
    """The logits at `ids` alone."""
    place, inside = _locate(ids, slice(0, options.real_rows), options)
    hidden = inputs.hidden[tokens].to(options.dtype)
    if inputs.weight is None:
        raw = hidden.gather(1, place).float()
    else:
        rows = (inputs.weight[column].to(options.dtype) for column in place.T)
        raw = torch.stack([(row.float() * hidden).sum(1) for row in rows], 1)
    return torch.where(inside, restore_infinity(_transform(raw, place, inputs, options)), 0)


def shard_stats(inputs: Inputs, options: Options, keep: bool) -> tuple[ShardStats, Tensor | None]:
    n, k, new = inputs.token_count, options.top_k, inputs.inv_temperature.new_zeros
    in_vocabulary = (inputs.labels >= 0) & (inputs.labels < options.vocab_size)
    check_on_device((in_vocabulary | (inputs.labels == options.ignore_index)).all(), BAD_LABEL)
    sums = sums_of_nothing(inputs.inv_temperature)
    picked = new(n, 0 if inputs.ids is None else inputs.ids.shape[1])
    top_logits, top_ids = new(n, k).fill_(-torch.inf), new(n, k, dtype=torch.int32)
    kept = sums.new_empty(n, options.real_rows) if keep else None

    for tokens in _token_blocks(inputs, options):
        labels, inv_temperature = inputs.labels[tokens], inputs.inv_temperature[tokens]
        if inputs.ids is not None and not options.dense:
            picked[tokens] = _pick(tokens, inputs.ids[tokens], inputs, options)
            continue
        for vocab_rows in runs(options.real_rows, BLOCK_ROWS):
            x = _logits(tokens, vocab_rows, inputs, options)
            parts = torch.stack([sums[:, tokens], _block_sums(x, labels, inv_temperature, vocab_rows, options)])
            sums[:, tokens] = torch.stack(_merge(parts, inv_temperature))
            if inputs.ids is not None:
                picked[tokens] += _take(x, inputs.ids[tokens], vocab_rows, options)
            if k:
                candidates = [top_logits[tokens], x], [top_ids[tokens], _ids_of(vocab_rows, x, options).expand(x.shape)]
                top_logits[tokens], top_ids[tokens] = merge_top(*candidates, k)
            if kept is not None:
                kept[tokens, vocab_rows] = x
    stats = ShardStats(
        sums=sums if options.dense else None,
        picked=None if inputs.ids is None else picked,
        top_logits=top_logits if k else None,
        top_ids=top_ids if k else None,
    )
    return stats, kept


def token_stats(rank_sums: Tensor, inputs: Inputs, options: Options) -> Tensor:
    c = inputs.inv_temperature
    sums = _merge(rank_sums, c)
    m, label_logit = sums.m, sums.label_logit
    # The label joins last, so that log1p can keep a log-prob near 0 accurate.
    maximum = torch.maximum(m, label_logit)
    w, label_shift = ((m - maximum) * c).exp(), (label_logit - maximum) * c
    others, own = w * sums.s, label_shift.exp()
    total = others + own
    log_sum = torch.where(label_logit >= m, others.log1p(), total.log())
    weighted = w * sums.t + others * (m - maximum) + own * (label_logit - maximum)
    stats = TokenStats(
        log_probs=(label_shift - log_sum).masked_fill(label_logit == ABSENT, -torch.inf),
        entropy=log_sum - weighted * c / total,
        maximum=maximum,
        log_sum=log_sum,
        sum_p_squared=(w * w * sums.q + own * own) / (total * total),
        label_logit=label_logit,
        mean_logit=(sums.logit_sum / options.vocab_size * c).masked_fill(sums.logit_sum <= ABSENT, -torch.inf),
    )
    return torch.where(inputs.labels != options.ignore_index, torch.stack(stats), 0)


def _write(destination: Destination, rows: slice | Tensor, columns: slice, product: Tensor) -> None:
    out = destination.out
    if destination.base is not None:
        product = product + destination.base[rows, columns]
    if destination.scale is not None:
        product = product * destination.scale
    out[rows, columns] = (out[rows, columns] + product if destination.add else product).to(out.dtype)


class _DenseValues(NamedTuple):
    values: Tensor  # [len(tokens), vocabulary rows] fp32
    tokens: Tensor
    vocab_rows: slice
    hidden: Tensor
    weight: Tensor | None
    dtype: torch.dtype

    def hidden_grad(self, destination: Destination) -> None:
        for block in runs(len(self.tokens), BLOCK_TOKENS):
            if self.weight is None:
                _write(destination, self.tokens[block], self.vocab_rows, self.values[block])
                continue
            weight = self.weight[self.vocab_rows]
            total = self.values.new_zeros(block.stop - block.start, weight.shape[1])
            for rows in runs(len(weight), BLOCK_ROWS):
                total += _matmul(self.values[block, rows], weight[rows].to(self.dtype))
            _write(destination, self.tokens[block], slice(None), total)

    def weight_grad(self, destination: Destination) -> None:
        for rows in runs(self.values.shape[1], BLOCK_ROWS):
            for k in runs(self.hidden.shape[1], BLOCK_HIDDEN):
                total = self.values.new_zeros(rows.stop - rows.start, k.stop - k.start)
                for block in runs(len(self.tokens), BLOCK_TOKENS):
                    total += _matmul(self.values[block, rows].T, self.hidden[self.tokens[block], k].to(self.dtype))
                _write(destination, rows, k, total)

    def bias_grad(self) -> Tensor:
        return self.values.sum(0)


class _PinnedValues(NamedTuple):
    """A run of vocabulary rows when only the pins have gradient. The three lists have an entry for each pin."""

    values: Tensor
    tokens: Tensor
    rows: Tensor  # counted from the first of `weight`
    hidden: Tensor
    weight: Tensor
    dtype: torch.dtype

    def _sum_into(self, count: int, targets: Tensor, matrix: Tensor, sources: Tensor) -> Tensor:
        total = self.values.new_zeros(count, matrix.shape[1])
        for pins in runs(len(self.values), BLOCK_TOKENS):
            terms = self.values[pins, None] * matrix[sources[pins]].to(self.dtype)
            # On a GPU this sorts the targets, and so adds in a fixed order. index_add_ does that only on the CPU.
            if total.is_cpu:
                total.index_add_(0, targets[pins], terms)
            else:
                total.index_put_((targets[pins],), terms, accumulate=True)
        return total

    def hidden_grad(self, destination: Destination) -> None:
        tokens, places = self.tokens.unique_consecutive(return_inverse=True)
        _write(destination, tokens, slice(None), self._sum_into(len(tokens), places, self.weight, self.rows))

    def weight_grad(self, destination: Destination) -> None:
        total = self._sum_into(len(self.weight), self.rows, self.hidden, self.tokens)
        _write(destination, slice(None), slice(None), total)

    def bias_grad(self) -> Tensor:
        ones = self.values.new_ones(1, 1).expand(len(self.hidden), 1)
        return self._sum_into(len(self.weight), self.rows, ones, self.tokens)[:, 0]


def _gradient(
    x: Tensor | None, tokens: Tensor, vocab_rows: slice, inputs: Inputs, options: Options, grad: LogitGrad
) -> Tensor:
    """The logit gradient of a block whose logits are `x`. They are None if only the pins have gradient."""
    width = vocab_rows.stop - vocab_rows.start
    block = grad.pin_values.new_zeros(len(tokens), width + 1)  # the spare column takes the pins that lie elsewhere
    if x is not None and grad.a is not None:
        d = ((x - grad.stats.maximum[tokens, None]) * inputs.inv_temperature[tokens, None]).clamp(MIN_EXPONENT, 0)
        factor = grad.a[tokens, None] if grad.b is None else grad.a[tokens, None] + grad.b[tokens, None] * d
        block[:, :width] = d.exp() * factor
        if grad.c is not None:
            block[:, :width] += grad.c[tokens, None]
        if options.softcap is not None:
            block[:, :width] *= softcap_slope(x, options.softcap)
    place, inside = _locate(grad.pin_ids[tokens], vocab_rows, options)
    return block.scatter_(1, torch.where(inside, place, width), grad.pin_values[tokens])[:, :width]


def _from_kept(inputs: Inputs, options: Options, grad: LogitGrad, kept: Tensor) -> Slab:
    """Overwrites the kept logits. A live token's new row is never after its old one."""
    live, all_rows = grad.live.nonzero()[:, 0], slice(0, options.real_rows)
    for block in runs(len(live), BLOCK_TOKENS):
        for rows in runs(options.real_rows, BLOCK_ROWS):
            kept[block, rows] = _gradient(kept[live[block], rows], live[block], rows, inputs, options, grad)
    return Slab(_DenseValues(kept[: len(live)], live, all_rows, inputs.hidden, inputs.weight, options.dtype), all_rows)


def _block_values(
    block: Tensor, vocab_rows: slice, inputs: Inputs, options: Options, grad: LogitGrad
) -> _DenseValues | _PinnedValues:
    is_live = grad.live[block]
    tokens = block[is_live]
    if grad.a is None and inputs.weight is not None:
        place, inside = _locate(grad.pin_ids[tokens], vocab_rows, options)
        pins = grad.pin_values[tokens][inside], tokens[:, None].expand(inside.shape)[inside], place[inside]
        return _PinnedValues(*pins, inputs.hidden, inputs.weight[vocab_rows], options.dtype)
    x = None if grad.a is None or not len(tokens) else _logits(block, vocab_rows, inputs, options)[is_live]
    values = _gradient(x, tokens, vocab_rows, inputs, options, grad)
    return _DenseValues(values, tokens, vocab_rows, inputs.hidden, inputs.weight, options.dtype)


def slabs(inputs: Inputs, options: Options, grad: LogitGrad, kept: Tensor | None) -> Iterator[Slab]:
    if kept is not None:
        yield _from_kept(inputs, options, grad, kept)
        return
    # Without a live token one empty block remains, whose slabs write zeros to dW.
    blocks = [block for block in _token_blocks(inputs, options) if grad.live[block].any()] or [inputs.labels[:0]]
    row_runs = runs(options.real_rows, BLOCK_ROWS)
    for vocab_rows in row_runs:
        for block in blocks:
            yield Slab(
                _block_values(block, vocab_rows, inputs, options, grad),
                vocab_rows,
                opens_tokens=vocab_rows is row_runs[0],
                closes_rows=block is blocks[-1],
                is_last=vocab_rows is row_runs[-1] and block is blocks[-1],
            )
