"""The forward pass with a teacher: both heads score one chunk of tokens at a time.

A KL obeys a chain rule. So each rank sums it as if its own rows were the whole vocabulary, and the one all-gather is
enough to put the ranks together. A mixture has no such rule: it needs the true probabilities, and with several ranks
that takes a second pass and a second all-gather.
"""

from typing import Any

import torch
from torch import Tensor

from ...kernels.constants import ABSENT
from ...kernels.statistics import KLs, Normalizers, PartialSums, TokenStats
from ..backends.choice import get_backend
from .chunks import cast_weights, forward_chunks
from .collectives import gather_ranks
from .divergence import FORWARD_KL, REVERSE_KL, compare, divergence_of, kl_terms
from .merge import merge_ranks
from .shard_stats import join_chunks, sum_in_fixed_order
from .types import Inputs, Options, Outputs, ShardStats, teacher_call


def teacher_forward(inputs: Inputs, options: Options, keep: bool) -> tuple[Outputs, Any]:
    assert options.beta is not None
    inputs, chunks = cast_weights(inputs, options), forward_chunks(inputs, options, keep)
    # A rank that is alone has nothing to gather, and sums early only to be rid of each chunk's logits.
    one_gather = len(chunks) > 1 if options.group is None else options.beta in (FORWARD_KL, REVERSE_KL)
    students, teachers, local = [], [], []
    kept = None
    for tokens in chunks:
        kept = None  # frees the logits before the next chunk's are made
        chunk = inputs.chunk(tokens)
        student, teacher, kept = get_backend(options).both_heads(chunk, options, keep)
        students.append(student)
        teachers.append(teacher)
        if one_gather:
            normalizers = _normalizers(_alone(student, chunk, options), _alone(teacher, chunk, options))
            local.append(torch.stack([*normalizers, *_kl_sums(kept, normalizers, chunk, options)]))

    student, teacher = join_chunks(students), join_chunks(teachers)
    own = student.shared(), teacher.shared(), torch.cat(local, 1) if one_gather else None
    rank_students, rank_teachers, rank_local = gather_ranks(own, inputs, options)
    student_outputs = merge_ranks(student, rank_students, inputs, options)
    teacher_outputs = merge_ranks(teacher, rank_teachers, *teacher_call(inputs, options))
    whole = _normalizers(student_outputs.stats, teacher_outputs.stats)
    if one_gather:
        kls = _chain_rule(rank_local, whole, inputs, options)
    else:
        kept = kept if len(chunks) == 1 else None
        kls = _second_pass(chunks, kept, whole, inputs, options)

    scored = inputs.labels != options.ignore_index
    kls = torch.where(scored, kls.clamp(min=0), 0)
    shares = student_outputs.band_share, teacher_outputs.band_share
    outputs = student_outputs._replace(
        divergence=divergence_of(KLs(*kls.unbind()), options.beta),
        kls=kls,
        teacher_stats=teacher_outputs.stats,
        teacher_picked=teacher_outputs.picked,
        band_share=None if student_outputs.band_share is None else torch.maximum(*shares),
    )
    return outputs, kept if keep else None


def _alone(own: ShardStats, chunk: Inputs, options: Options) -> Tensor:
    """The stacked TokenStats of a head, as if this rank's rows were the whole vocabulary."""
    sums = own.sums
    if options.group is not None:
        place, sums = chunk.labels - options.first_id, sums.clone()
        PartialSums(*sums).label_logit.masked_fill_((place < 0) | (place >= options.real_rows), ABSENT)
    return get_backend(options).token_stats(sums[None], chunk, options)


def _normalizers(student_stats: Tensor, teacher_stats: Tensor) -> Normalizers:
    student, teacher = TokenStats(*student_stats.unbind()), TokenStats(*teacher_stats.unbind())
    return Normalizers(student.maximum, student.log_sum, teacher.maximum, teacher.log_sum)


def _kl_sums(kept: Any, normalizers: Normalizers, chunk: Inputs, options: Options) -> KLs:
    if not options.real_rows:
        return KLs(*chunk.inv_temperature.new_zeros(len(KLs._fields), chunk.token_count))
    return get_backend(options).kl_sums(kept, normalizers, chunk, options)


def _chain_rule(rank_local: Tensor, whole: Normalizers, inputs: Inputs, options: Options) -> Tensor:
    """The stacked KLs: those within the ranks, weighted by the ranks' probabilities, plus that between the ranks.

    `rank_local` is [ranks, fields, N], with each rank's own Normalizers and then its own KLs.
    """
    assert options.beta is not None
    normalizers, kls = rank_local.split([len(Normalizers._fields), len(KLs._fields)], dim=1)
    if options.group is None:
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


def _second_pass(chunks: list[slice], kept: Any, whole: Normalizers, inputs: Inputs, options: Options) -> Tensor:
    """The stacked KLs, from the true probabilities. The logits are made again, unless a single chunk's were `kept`."""
    sums = []
    for tokens in chunks:
        chunk = inputs.chunk(tokens)
        if kept is None:
            only_sums = chunk._replace(ids=None), options._replace(top_k=0, skip_mass=0.0)
            _, _, kept = get_backend(options).both_heads(*only_sums, keep=False)
        sums.append(torch.stack(_kl_sums(kept, Normalizers(*(x[tokens] for x in whole)), chunk, options)))
        kept = None  # frees the logits before the next chunk's are made
    if options.group is None:
        return sums[0]
    ranks = gather_ranks(torch.cat(sums, 1), inputs, options)
    return torch.stack([sum_in_fixed_order(x.T) for x in ranks.unbind(1)])
