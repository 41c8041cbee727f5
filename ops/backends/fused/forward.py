"""The forward pass of the Triton backend."""

from typing import Any

import torch
from torch import Tensor

from ....kernels.forward import kl_sums as kl_kernel
from ....kernels.forward.merge import merge_ranks
from ....kernels.forward.pair_scan import ComparedTiles, scan_pair
from ....kernels.forward.pick import pick
from ....kernels.forward.reduction import Reduced, Wanted
from ....kernels.forward.scan import Keep, scan
from ....kernels.forward.tile_kls import tile_kls
from ....kernels.forward.top_k import empty_top
from ....kernels.packing import Slots, labels_are_valid
from ....kernels.statistics import KLs, Normalizers
from ...checks import BAD_LABEL, check_on_device
from ...core.bands import band_rows_of
from ...core.chunks import compares_in_tiles
from ...core.shard_stats import merge_top, sums_of_nothing
from ...core.types import Inputs, KeptPair, Options, ShardStats, teacher_call
from .head import Head, head_of, on_device_of, slots_for


def _form_to_keep(inputs: Inputs, options: Options) -> Keep:
    if options.beta is not None:
        return "logits"
    has_other_terms = options.entropy or options.mean_logit or options.softcap is not None or inputs.ids is not None
    # Exponentials need bf16's range, and the bias's gradient has no operand that could take their factor.
    return (
        "exponents" if has_other_terms or options.dtype != torch.bfloat16 or inputs.bias is not None else "exponentials"
    )


def _wanted(options: Options) -> Wanted:
    band_rows = band_rows_of(options) if options.skip_mass else None
    return Wanted(options.entropy, options.sum_p_squared, options.mean_logit, options.top_k, band_rows)


def _check_labels(slots: Slots) -> None:
    """It comes after the matmul, which a bad label cannot harm, so that all their kernels compile together."""
    check_on_device(labels_are_valid(slots), BAD_LABEL)


def _stats(reduced: Reduced | None, head: Head, inputs: Inputs, options: Options) -> ShardStats:
    """`reduced` is None if the call is not dense, or if this rank has no rows."""
    if reduced is not None:
        stats = ShardStats(sums=reduced.sums, band_mass=reduced.band_mass)
    else:
        stats = ShardStats(sums=sums_of_nothing(inputs.inv_temperature) if options.dense else None)
    if inputs.ids is not None:
        picked = pick(head.hidden, head.weight, inputs.ids, options.first_id, head.transform, head.tiles)
        stats = stats._replace(picked=picked)
    if options.top_k:
        tops = [empty_top(inputs.labels, inputs.token_count, options.top_k)] if reduced is None else reduced.tops
        logits, columns = merge_top([top.logits for top in tops], [top.columns for top in tops], options.top_k)
        stats = stats._replace(top_logits=logits, top_ids=columns + options.first_id)
    return stats


def shard_stats(inputs: Inputs, options: Options, keep: bool) -> tuple[ShardStats, Any]:
    with on_device_of(inputs.hidden):
        head, reduced, kept = head_of(inputs, options), None, None
        if options.dense:
            slots = slots_for(inputs, options)
            if options.real_rows:
                reduced, kept = scan(*head, slots, _wanted(options), _form_to_keep(inputs, options) if keep else None)
            _check_labels(slots)
        return _stats(reduced, head, inputs, options), kept


def both_heads(inputs: Inputs, options: Options, keep: bool) -> tuple[ShardStats, ShardStats, Any]:
    assert options.beta is not None
    calls = (inputs, options), teacher_call(inputs, options)
    if not (compares_in_tiles(options, keep) and options.real_rows):
        (student, student_logits), (teacher, teacher_logits) = (shard_stats(*call, keep=True) for call in calls)
        return student, teacher, KeptPair(student_logits, teacher_logits)
    with on_device_of(inputs.hidden):
        heads = [head_of(*call) for call in calls]
        hiddens, weights, transforms, (tiles, _) = zip(*heads, strict=True)
        slots, wanted = slots_for(inputs, options), _wanted(options)
        of_student, of_teacher, compared = scan_pair(
            hiddens, weights, transforms, tiles, slots, wanted, options.beta, keep
        )
        _check_labels(slots)
        return _stats(of_student, heads[0], *calls[0]), _stats(of_teacher, heads[1], *calls[1]), compared


def token_stats(rank_sums: Tensor, inputs: Inputs, options: Options) -> Tensor:
    with on_device_of(rank_sums):
        return merge_ranks(rank_sums, inputs.labels, inputs.inv_temperature, options.ignore_index, options.vocab_size)


def kl_sums(kept: KeptPair | ComparedTiles, normalizers: Normalizers, inputs: Inputs, options: Options) -> KLs:
    assert options.beta is not None
    with on_device_of(inputs.hidden):
        if isinstance(kept, ComparedTiles):
            return tile_kls(kept, normalizers, options.real_rows, options.beta)
        return kl_kernel.kl_sums(
            kept.student.logits, kept.teacher.logits, kept.student.slots, normalizers, options.beta
        )
