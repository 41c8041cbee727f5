"""The forward pass of the plain-PyTorch backend."""

import torch
from torch import Tensor

from ....kernels.constants import ABSENT, ceil_div, runs
from ....kernels.statistics import KLs, Normalizers, PartialSums, TokenStats
from ...checks import BAD_LABEL, check_on_device
from ...core.bands import band_rows_of
from ...core.divergence import kl_terms
from ...core.shard_stats import merge_top, restore_infinity, sums_of_nothing
from ...core.types import Inputs, KeptPair, Options, ShardStats, teacher_call
from . import blocks


def _take(x: Tensor, ids: Tensor, vocab_rows: slice, options: Options) -> Tensor:
    place, inside = blocks.locate(ids, vocab_rows, options)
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


def _add_to_bands(
    x: Tensor, labels: Tensor, inv_temperature: Tensor, vocab_rows: slice, options: Options, bands: Tensor
) -> None:
    """Merges a block into the stacked PartialSums of each band that it overlaps. `bands` is [bands, fields, tokens]."""
    band_rows = band_rows_of(options)
    for band in range(vocab_rows.start // band_rows, ceil_div(vocab_rows.stop, band_rows)):
        rows = slice(max(band * band_rows, vocab_rows.start), min((band + 1) * band_rows, vocab_rows.stop))
        part = x[:, rows.start - vocab_rows.start : rows.stop - vocab_rows.start]
        both = torch.stack([bands[band], _block_sums(part, labels, inv_temperature, rows, options)])
        bands[band] = torch.stack(_merge(both, inv_temperature))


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
    place, inside = blocks.locate(ids, slice(0, options.real_rows), options)
    hidden = inputs.hidden[tokens].to(options.dtype)
    if inputs.weight is None:
        raw = hidden.gather(1, place).float()
    else:
        rows = (inputs.weight[column].to(options.dtype) for column in place.T)
        raw = torch.stack([(row.float() * hidden).sum(1) for row in rows], 1)
    return torch.where(inside, restore_infinity(blocks.transform(raw, place, inputs, options)), 0)


def shard_stats(inputs: Inputs, options: Options, keep: bool) -> tuple[ShardStats, Tensor | None]:
    n, k, new = inputs.token_count, options.top_k, inputs.inv_temperature.new_zeros
    in_vocabulary = (inputs.labels >= 0) & (inputs.labels < options.vocab_size)
    check_on_device((in_vocabulary | (inputs.labels == options.ignore_index)).all(), BAD_LABEL)
    sums = sums_of_nothing(inputs.inv_temperature)
    picked = new(n, 0 if inputs.ids is None else inputs.ids.shape[1])
    top_logits, top_ids = new(n, k).fill_(-torch.inf), new(n, k, dtype=torch.int32)
    kept = sums.new_empty(n, options.real_rows) if keep else None
    band_count = ceil_div(options.real_rows, band_rows_of(options)) if options.skip_mass else 0
    band_mass = new(band_count, n)

    for tokens in blocks.token_blocks(inputs, options, keep):
        labels, inv_temperature = inputs.labels[tokens], inputs.inv_temperature[tokens]
        if inputs.ids is not None and not options.dense:
            picked[tokens] = _pick(tokens, inputs.ids[tokens], inputs, options)
            continue
        bands = sums_of_nothing(inv_temperature).repeat(band_count, 1, 1)
        for vocab_rows in runs(options.real_rows, blocks.BLOCK_ROWS):
            x = blocks.logits(tokens, vocab_rows, inputs, options)
            parts = torch.stack([sums[:, tokens], _block_sums(x, labels, inv_temperature, vocab_rows, options)])
            sums[:, tokens] = torch.stack(_merge(parts, inv_temperature))
            if inputs.ids is not None:
                picked[tokens] += _take(x, inputs.ids[tokens], vocab_rows, options)
            if k:
                candidates = [top_logits[tokens], x], [top_ids[tokens], _ids_of(vocab_rows, x, options).expand(x.shape)]
                top_logits[tokens], top_ids[tokens] = merge_top(*candidates, k)
            if kept is not None:
                kept[tokens, vocab_rows] = x
            if band_count:
                _add_to_bands(x, labels, inv_temperature, vocab_rows, options, bands)
        by_band = PartialSums(*bands.unbind(1))
        band_mass[:, tokens] = by_band.s * ((by_band.m - PartialSums(*sums).m[tokens]) * inv_temperature).exp()
    stats = ShardStats(
        sums=sums if options.dense else None,
        picked=None if inputs.ids is None else picked,
        top_logits=top_logits if k else None,
        top_ids=top_ids if k else None,
        band_mass=band_mass if band_count else None,
    )
    return stats, kept


def both_heads(inputs: Inputs, options: Options, keep: bool) -> tuple[ShardStats, ShardStats, KeptPair]:
    student, student_logits = shard_stats(inputs, options, keep=True)
    teacher, teacher_logits = shard_stats(*teacher_call(inputs, options), keep=True)
    return student, teacher, KeptPair(student_logits, teacher_logits)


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


def kl_sums(kept: KeptPair, normalizers: Normalizers, inputs: Inputs, options: Options) -> KLs:
    assert options.beta is not None
    total = inputs.inv_temperature.new_zeros(len(KLs._fields), inputs.token_count)
    for tokens in blocks.token_blocks(inputs, options, kept=True):
        per_token = inputs.inv_temperature[tokens, None], Normalizers(*(x[tokens, None] for x in normalizers))
        for rows in runs(options.real_rows, blocks.BLOCK_ROWS):
            terms = kl_terms(kept.student[tokens, rows], kept.teacher[tokens, rows], *per_token, options.beta)
            total[:, tokens] += torch.stack([x.sum(1) for x in terms])
    return KLs(*total)
