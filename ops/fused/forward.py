"""The forward pass: scan this rank's vocabulary rows, gather the sums of all ranks, and merge them."""

import torch
from torch import Tensor

from ...kernels.backward.early_dh import EarlyDH
from ...kernels.forward.merge import merge_ranks
from ...kernels.launcher import Launcher
from ...kernels.operands import aligned
from ...kernels.packing import labels_are_valid
from ...kernels.statistics import Coefficients, LogitGrad, PartialSums, rows_of
from ..checks import BAD_LABEL, check_on_device
from ..collectives import gather_ranks
from ..merge import outputs_of
from ..plan import Plan, Schedule
from ..types import Group, Inputs, Needs, Options, Outputs, ShardStats
from .gradients import add_token_grads
from .head import Head, head_of, slots_for
from .scan import join_chunks, scan, shard_stats
from .slabs import Kept, slab_from_kept
from .teacher import teacher_forward


def forward(
    launch: Launcher, plan: Plan, inputs: Inputs, group: Group, keep: bool
) -> tuple[Outputs, Kept | EarlyDH | None]:
    """With `keep`, also returns what the plan keeps for backward."""
    options = plan.options
    if options.beta is not None:
        return teacher_forward(launch, plan, inputs, group, keep)
    own, kept = scan_shard(launch, plan, head_of(plan, inputs, options), inputs, keep)
    ranks = gather_ranks(own.shared(), inputs, options, group)
    finished = None
    if ranks.sums is not None:
        finished = merge_ranks(
            launch, ranks.sums, inputs.labels, inputs.inv_temperature, options.ignore_index, options.vocab_size
        )
    return outputs_of(own, ranks, finished, inputs, options), kept


def scan_shard(
    launch: Launcher, plan: Plan, head: Head, inputs: Inputs, keep: bool
) -> tuple[ShardStats, Kept | EarlyDH | None]:
    """All of forward that needs no other rank."""
    options = plan.options
    if not options.dense:
        return shard_stats(launch, None, head, inputs, options), None
    if plan.schedule is Schedule.EARLY_DH:
        return _scan_with_early_dh(launch, plan, head, inputs, keep)
    slots = slots_for(launch, inputs, options)
    work = scan(launch, plan, head, options, slots, keep) if plan.parts else None
    check_on_device(labels_are_valid(slots), BAD_LABEL)
    return shard_stats(launch, work, head, inputs, options), None if work is None else work.kept


def _scan_with_early_dh(
    launch: Launcher, plan: Plan, head: Head, inputs: Inputs, keep: bool
) -> tuple[ShardStats, EarlyDH | None]:
    options, stats = plan.options, []
    vector = inputs.inv_temperature.new_zeros(head.hiddens[0].shape) if keep else None
    for tokens in plan.chunks:
        chunk, part = inputs.chunk(tokens), head._replace(hiddens=tuple([x[tokens] for x in head.hiddens]))
        slots = slots_for(launch, chunk, options)
        work = scan(launch, plan, part, options, slots, keep)
        check_on_device(labels_are_valid(slots), BAD_LABEL)
        stats.append(shard_stats(launch, work, part, chunk, options))
        if vector is not None and work.kept is not None:
            grad, log_probs = _exponentials_as_gradient(chunk, work.sums, options)
            slab = slab_from_kept(launch, plan, part, Needs(hidden=True), grad, log_probs, slots, work.kept)
            add_token_grads(launch, slab, (vector[tokens], None))
            del slab
        del work  # before the next chunk's is made
    own = join_chunks(stats)
    assert own.sums is not None
    return own, None if vector is None else EarlyDH(vector, own.sums[rows_of(PartialSums).m].clone())


def _exponentials_as_gradient(chunk: Inputs, sums: Tensor, options: Options) -> tuple[LogitGrad, Tensor]:
    """The logit gradient exp((x − m) / T), with 0 at the label; and log-probs that say that its entries reach 1."""
    m, n = sums[rows_of(PartialSums).m], chunk.token_count
    a = m.new_full((n,), 2.0**14 if options.dtype == torch.float16 else 1.0)  # fp16 would flush the small entries
    factor = a.reciprocal() if options.dtype == torch.float16 else None
    live = chunk.labels != options.ignore_index
    coefficients = Coefficients(aligned(chunk.inv_temperature), aligned(m), a)
    return LogitGrad(live, coefficients, None, aligned(chunk.labels), m.new_zeros(n), factor), -a
