"""The forward pass with a teacher: both heads score one chunk of tokens at a time.

A KL obeys a chain rule. So each rank sums it as if its own rows were the whole vocabulary, and the one all-gather is
enough to put the ranks together. A mixture has no such rule: it needs the true probabilities, and with several ranks
that takes a second pass and a second all-gather.
"""

import torch
from torch import Tensor

from ...kernels.backward.teacher_slab import KeptLogits
from ...kernels.forward.kl_sums import kl_sums
from ...kernels.forward.merge import merge_ranks
from ...kernels.forward.pair import ComparedTiles, KeptGaps, pair_epilogue
from ...kernels.forward.reduction import KeptExponents
from ...kernels.forward.tile_kls import tile_kls
from ...kernels.launcher import Launcher
from ...kernels.matmul.launch import matmul
from ...kernels.matmul.tiling import LOGITS
from ...kernels.operands import empty_logits
from ...kernels.packing import Slots, labels_are_valid
from ...kernels.statistics import KLs, Normalizers
from .. import merge
from ..checks import BAD_LABEL, check_on_device
from ..collectives import gather_ranks
from ..divergence import FORWARD_KL, REVERSE_KL
from ..plan import Plan, Scan, Schedule
from ..types import Group, Inputs, Options, Outputs, ShardStats, map_tensors, teacher_call
from .head import Head, head_of, hidden_operands, segments, slots_for, weight_operands, with_cast_weights
from .scan import join_chunks, scan, shard_stats
from .workspace import Workspace

Compared = ComparedTiles | KeptLogits | None  # what the KL is summed from; None if this rank has no rows


def teacher_forward(launch: Launcher, plan: Plan, inputs: Inputs, group: Group, keep: bool) -> tuple[Outputs, Compared]:
    options = plan.options
    inputs = with_cast_weights(inputs, options)
    chunks = plan.chunks[:1] if plan.schedule is Schedule.ONE_PASS else plan.chunks  # that loss passes one at a time

    def finish(rank_sums: Tensor | None, tokens: Inputs) -> merge.Finished:
        assert rank_sums is not None
        return merge_ranks(
            launch, rank_sums, tokens.labels, tokens.inv_temperature, options.ignore_index, options.vocab_size
        )

    # A rank that is alone has nothing to gather, and sums early only to be rid of each chunk's logits.
    one_gather = len(chunks) > 1 if group is None else options.beta in (FORWARD_KL, REVERSE_KL)
    students, teachers, local = [], [], []
    for tokens in chunks:
        compared, chunk = None, inputs.chunk(tokens)  # frees the logits before the next chunk's are made
        student, teacher, compared = _scan_both(launch, plan, chunk, keep)
        students.append(student)
        teachers.append(teacher)
        if one_gather:
            alone = [finish(merge.as_whole_vocabulary(x, chunk, options), chunk)[0] for x in (student, teacher)]
            normalizers = merge.normalizers_of(*alone)
            local.append(torch.stack([*normalizers, *_kl_sums(launch, compared, normalizers, options)]))

    student, teacher = join_chunks(students), join_chunks(teachers)
    own = student.shared(), teacher.shared(), torch.cat(local, 1) if one_gather else None
    rank_students, rank_teachers, rank_local = gather_ranks(own, inputs, options, group)
    of_student = merge.outputs_of(student, rank_students, finish(rank_students.sums, inputs), inputs, options)
    of_teacher = merge.outputs_of(
        teacher, rank_teachers, finish(rank_teachers.sums, inputs), *teacher_call(inputs, options)
    )
    whole = merge.normalizers_of(of_student.stats, of_teacher.stats)
    if rank_local is not None:
        kls = merge.chain_rule(rank_local, whole, inputs, options)
    else:
        sums = []
        for tokens in chunks:
            if len(chunks) > 1:  # the logits are made again
                compared = None
                compared = _scan_both(launch, plan, inputs.chunk(tokens)._replace(ids=None), keep=False)[2]
            normalizers = map_tensors(lambda x, tokens=tokens: x[tokens], whole)  # type: ignore[misc]
            sums.append(torch.stack(_kl_sums(launch, compared, normalizers, options)))
        kls = (
            sums[0] if group is None else merge.sum_over_ranks(gather_ranks(torch.cat(sums, 1), inputs, options, group))
        )
    return merge.with_teacher(of_student, of_teacher, kls, inputs, options), compared if keep else None


def _scan_both(launch: Launcher, plan: Plan, inputs: Inputs, keep: bool) -> tuple[ShardStats, ShardStats, Compared]:
    calls = (inputs, plan.options), teacher_call(inputs, plan.options)
    heads, slots = [head_of(plan, *call) for call in calls], slots_for(launch, inputs, plan.options)
    works: list[Workspace | None] = [None, None]
    compared: Compared = None
    if plan.parts and plan.scan is Scan.PAIR:
        *works, compared = _scan_pair(launch, plan, heads, calls[1][1], slots, keep)
    elif plan.parts:
        shape = slots.token.shape[0], plan.options.real_rows
        logits = [empty_logits(slots.rate, *shape, torch.float32) for _ in heads]
        works = [
            scan(launch, plan, head, call[1], slots, False, x)
            for head, call, x in zip(heads, calls, logits, strict=True)
        ]
        compared = KeptLogits(logits[0], logits[1], slots)
    check_on_device(labels_are_valid(slots), BAD_LABEL)
    student, teacher = (
        shard_stats(launch, work, head, *call) for work, head, call in zip(works, heads, calls, strict=True)
    )
    return student, teacher, compared


def _scan_pair(
    launch: Launcher, plan: Plan, heads: list[Head], teacher_options: Options, slots: Slots, keep: bool
) -> tuple[Workspace, Workspace, ComparedTiles]:
    options, tiles, rows = plan.options, launch.tiles, plan.options.real_rows
    n, slot_count = heads[0].hiddens[0].shape[0], slots.token.shape[0]
    assert options.beta is not None
    sums_alone = teacher_options._replace(entropy=False, sum_p_squared=False, mean_logit=False)
    student, teacher = (Workspace(launch, x, slots, n, rows, slot_count) for x in (options, sums_alone))
    m, exponents, gaps = student.tile_sums.m, None, None
    if keep:
        narrow = torch.float32 if options.dtype == torch.float32 else torch.float16
        exponents = KeptExponents(empty_logits(m, slot_count, rows, narrow), m, slots)
        stride = exponents.exponents.stride(0)
        # The reverse KL's gradient grows with the gap, which so needs more range than fp16 has.
        dtype = options.dtype if options.beta == REVERSE_KL else narrow
        centers = m.new_empty(tiles.pieces * m.shape[0], slot_count)
        gaps = KeptGaps(m.new_empty(slot_count, stride, dtype=dtype), centers, teacher.tile_sums.m, stride)
    compared = ComparedTiles(student.tile_sums, teacher.tile_sums, m.new_empty(m.shape), slots, exponents, gaps)

    chunk = slice(0, slot_count)
    arguments = student.arguments(heads[0].transform, chunk), teacher.arguments(heads[1].transform, chunk)
    of_student, (of_teacher,) = (
        segments(hidden_operands(launch, x, slots, may_skip=False), weight_operands(launch, x), x.precision)
        for x in heads
    )
    epilogue = pair_epilogue(*arguments, compared, options.beta, tiles.n)
    matmul(launch, LOGITS, of_student, slots.live_count, epilogue, teacher=of_teacher)
    student.finish(chunk)
    teacher.finish(chunk)
    return student, teacher, compared


def _kl_sums(launch: Launcher, compared: Compared, normalizers: Normalizers, options: Options) -> KLs:
    assert options.beta is not None
    if compared is None:
        return KLs(*[torch.zeros_like(x) for x in normalizers[: len(KLs._fields)]])
    if isinstance(compared, ComparedTiles):
        return tile_kls(launch, compared, normalizers, options.real_rows, options.beta)
    return kl_sums(launch, *compared, normalizers, options.beta)
