"""Merges the statistics of all ranks into the outputs of the forward pass. Both backends end with this."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.cards import card_of
from ..kernels.constants import ABSENT, ceil_div
from ..kernels.statistics import KLs, Normalizers, PartialSums, TokenStats, rows_of
from . import plan
from .divergence import compare, divergence_of, kl_terms
from .types import Inputs, Options, Outputs, ShardStats

# The stacked TokenStats, and copies of its log-probs and its entropy.
Finished = tuple[Tensor, Tensor, Tensor]
_STATS, _SUMS = rows_of(TokenStats), rows_of(PartialSums)


def sums_of_nothing(inv_temperature: Tensor) -> Tensor:
    """The stacked PartialSums of no vocabulary rows."""
    sums = inv_temperature.new_zeros(len(PartialSums._fields), inv_temperature.shape[0])
    sums[_SUMS.m].fill_(ABSENT)
    return sums


def restore_infinity(x: Tensor) -> Tensor:
    return x.masked_fill(x == ABSENT, -torch.inf)


def merge_top(logits: Sequence[Tensor], ids: Sequence[Tensor], k: int) -> tuple[Tensor, Tensor]:
    """The best k of several runs of candidates, where earlier runs hold lower ids. A single run is taken as sorted."""
    if len(logits) == 1:
        return logits[0], ids[0]
    best, order = torch.cat(list(logits), 1).sort(dim=1, descending=True, stable=True)
    return best[:, :k].contiguous(), torch.cat(list(ids), 1).gather(1, order[:, :k])


def sum_in_fixed_order(x: Tensor) -> Tensor:
    """Row sums. torch.sum chooses its order by the number of rows, which would break batch invariance."""
    while x.shape[1] > 1:
        if x.shape[1] % 2:
            x = torch.nn.functional.pad(x, (0, 1))
        x = x[:, 0::2] + x[:, 1::2]
    return x[:, 0]


def with_copies(stats: Tensor) -> Finished:
    return stats, stats[_STATS.log_probs].clone(), stats[_STATS.entropy].clone()


def outputs_of(
    own: ShardStats, ranks: ShardStats, finished: Finished | None, inputs: Inputs, options: Options
) -> Outputs:
    """`ranks` is every rank's `own`, with a leading dimension of ranks. `finished` is from its sums, if it has any."""
    # One rank owns each id and the others hold 0, so this sum is exact.
    picked = None if ranks.picked is None else ranks.picked.sum(0)
    if finished is None:
        assert picked is not None
        finished = with_copies(_label_logit_alone(picked[:, 0], inputs, options))
    stats, log_probs, entropy = finished
    top_logits = top_ids = band_share = None
    if ranks.top_logits is not None and ranks.top_ids is not None:
        logits, ids = merge_top(ranks.top_logits.unbind(), ranks.top_ids.unbind(), options.top_k)
        unscored = (inputs.labels == options.ignore_index)[:, None]
        top_logits, top_ids = restore_infinity(logits).masked_fill(unscored, 0), ids.masked_fill(unscored, 0)
    if own.band_mass is not None and own.sums is not None and ranks.sums is not None:
        band_share = _band_share(own.band_mass, own.sums[_SUMS.m], ranks.sums, inputs, options)
    log_sum = stats[_STATS.log_sum].clone() if options.logsumexp or picked is not None else None
    mean_logit = stats[_STATS.mean_logit].clone() if options.mean_logit else None
    differentiable = log_probs, entropy if options.entropy else None, log_sum, mean_logit, None, picked
    return Outputs(*differentiable, stats, top_logits, top_ids, band_share, own.redone)


def _band_share(band_mass: Tensor, own_maximum: Tensor, rank_sums: Tensor, inputs: Inputs, options: Options) -> Tensor:
    """The sums leave the label out, so this is accurate however close its probability is to 1."""
    m, s, c = rank_sums[:, _SUMS.m], rank_sums[:, _SUMS.s], inputs.inv_temperature
    top = m.amax(0)
    weight = ((own_maximum - top) * c).exp() / (((m - top) * c).exp() * s).sum(0)
    return torch.where(inputs.labels != options.ignore_index, band_mass * weight, 0)


def _label_logit_alone(label_logit: Tensor, inputs: Inputs, options: Options) -> Tensor:
    """The stacked TokenStats of a call that is not dense."""
    stats = label_logit.new_zeros(len(TokenStats._fields), inputs.token_count)
    # Where nothing can ban a token, a logit of -inf is an overflow, and has to stay visible.
    stats[_STATS.label_logit] = label_logit.clamp(min=ABSENT) if may_ban(inputs, options) else label_logit
    return stats


def may_ban(inputs: Inputs, options: Options) -> bool:
    """Whether a logit of -inf can come from anything but an overflow."""
    return inputs.bias is not None or inputs.weight is None or options.logit_dtype == torch.float16


def empty_outputs(inputs: Inputs, options: Options) -> Outputs:
    """Unwritten tensors of the shapes that the forward pass returns."""
    n, new, rows = inputs.token_count, inputs.inv_temperature.new_empty, options.real_rows
    has_ids, has_teacher = inputs.ids is not None, options.beta is not None
    picked, redone = (n, 0 if inputs.ids is None else inputs.ids.shape[1]), None
    if options.fused and options.tolerance and rows and inputs.weight is not None:
        card = card_of(inputs.hidden.device, options.dtype)
        if plan.is_screened(options, inputs.hidden.shape[1], card, plan.LIMITS):
            redone = new(ceil_div(rows, card.tiles.n), n, dtype=torch.uint8)
    return Outputs(
        log_probs=new(n),
        entropy=new(n) if options.entropy else None,
        log_sum=new(n) if options.logsumexp or has_ids else None,
        mean_logit=new(n) if options.mean_logit else None,
        divergence=new(n) if has_teacher else None,
        picked=new(picked) if has_ids else None,
        stats=new(len(TokenStats._fields), n),
        top_logits=new(n, options.top_k) if options.top_k else None,
        top_ids=new(n, options.top_k, dtype=torch.int32) if options.top_k else None,
        band_share=new(ceil_div(rows, plan.band_rows_of(options)), n) if options.skip_mass and rows else None,
        redone=redone,
        kls=new(len(KLs._fields), n) if has_teacher else None,
        teacher_stats=new(len(TokenStats._fields), n) if has_teacher else None,
        teacher_picked=new(picked) if has_teacher and has_ids else None,
    )


def normalizers_of(student_stats: Tensor, teacher_stats: Tensor) -> Normalizers:
    return Normalizers(*[x[row] for x in (student_stats, teacher_stats) for row in (_STATS.maximum, _STATS.log_sum)])


def as_whole_vocabulary(own: ShardStats, inputs: Inputs, options: Options) -> Tensor:
    """This rank's sums as those of a single rank, [1, fields, N], in which another rank's label is absent."""
    assert own.sums is not None
    place, sums = inputs.labels - options.first_id, own.sums
    if options.ranks > 1:
        sums = sums.clone()
        sums[_SUMS.label_logit].masked_fill_((place < 0) | (place >= options.real_rows), ABSENT)
    return sums[None]


def chain_rule(rank_local: Tensor, whole: Normalizers, inputs: Inputs, options: Options) -> Tensor:
    """The stacked KLs: those within the ranks, weighted by the ranks' probabilities, plus that between the ranks.

    `rank_local` is [ranks, fields, N], with each rank's own Normalizers and then its own KLs.
    """
    assert options.beta is not None
    normalizers, kls = rank_local.split([len(Normalizers._fields), len(KLs._fields)], dim=1)
    if options.ranks == 1:
        return kls[0]
    own, within = Normalizers(*normalizers.unbind(1)), KLs(*kls.unbind(1))
    # A rank counts as one row, whose logit is its maximum, and whose own log_sum is moved into the normalizer.
    rank_as_row = whole._replace(
        student_log_sum=whole.student_log_sum - own.student_log_sum,
        teacher_log_sum=whole.teacher_log_sum - own.teacher_log_sum,
    )
    arguments = own.student_maximum, own.teacher_maximum, inputs.inv_temperature, rank_as_row
    between, pair = kl_terms(*arguments, options.beta), compare(*arguments)

    def total(weight: Tensor, inner: Tensor, outer: Tensor) -> Tensor:
        # An infinite KL comes from a ban, and stays infinite however little weight its rank has.
        return sum_in_fixed_order((torch.where(inner.isinf(), inner, weight * inner) + outer).T)

    return torch.stack([total(pair.p, within.student, between.student), total(pair.q, within.teacher, between.teacher)])


def sum_over_ranks(rank_kls: Tensor) -> Tensor:
    """From [ranks, fields, N]."""
    return torch.stack([sum_in_fixed_order(x.T) for x in rank_kls.unbind(1)])


def with_teacher(student: Outputs, teacher: Outputs, kls: Tensor, inputs: Inputs, options: Options) -> Outputs:
    assert options.beta is not None
    kls = torch.where(inputs.labels != options.ignore_index, kls.clamp(min=0), 0)
    share, other = student.band_share, teacher.band_share
    return student._replace(
        divergence=divergence_of(KLs(*kls.unbind()), options.beta),
        kls=kls,
        teacher_stats=teacher.stats,
        teacher_picked=teacher.picked,
        band_share=None if share is None or other is None else torch.maximum(share, other),
    )
