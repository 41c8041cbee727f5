"""The forward pass of the Triton backend."""

from typing import Any

import torch
from torch import Tensor

from ....kernels.forward import kl_sums as kl_kernel
from ....kernels.forward.merge import merge_ranks
from ....kernels.forward.pick import pick
from ....kernels.forward.scan import Keep, scan
from ....kernels.forward.top_k import Top, empty_top
from ....kernels.packing import labels_are_valid
from ....kernels.statistics import KLs, Normalizers
from ...checks import BAD_LABEL, check_on_device
from ...core.bands import band_rows_of
from ...core.shard_stats import merge_top, sums_of_nothing
from ...core.types import Inputs, KeptPair, Options, ShardStats
from .head import head_of, on_device_of, slots_for


def _form_to_keep(inputs: Inputs, options: Options) -> Keep:
    if options.beta is not None:
        return "logits"
    has_other_terms = options.entropy or options.mean_logit or options.softcap is not None or inputs.ids is not None
    # Exponentials need bf16's range, and the bias's gradient has no operand that could take their factor.
    return (
        "exponents" if has_other_terms or options.dtype != torch.bfloat16 or inputs.bias is not None else "exponentials"
    )


def shard_stats(inputs: Inputs, options: Options, keep: bool) -> tuple[ShardStats, Any]:
    stats, kept = ShardStats(), None
    tops: list[Top] = []
    with on_device_of(inputs.hidden):
        hidden, weight, transform, tiles = head_of(inputs, options)
        if options.dense:
            slots = slots_for(inputs.labels, inputs, options)
            check_on_device(labels_are_valid(slots), BAD_LABEL)
            if options.real_rows:
                scanned = scan(
                    hidden,
                    weight,
                    slots,
                    transform,
                    tiles,
                    entropy=options.entropy,
                    sum_p_squared=options.sum_p_squared,
                    mean_logit=options.mean_logit,
                    top_k=options.top_k,
                    band_rows=band_rows_of(options) if options.skip_mass else None,
                    keep=_form_to_keep(inputs, options) if keep else None,
                )
                stats = ShardStats(sums=scanned.sums, band_mass=scanned.band_mass)
                tops, kept = scanned.tops, scanned.kept
            else:
                stats = ShardStats(sums=sums_of_nothing(inputs.inv_temperature))
        if inputs.ids is not None:
            stats = stats._replace(picked=pick(hidden, weight, inputs.ids, options.first_id, transform, tiles))
    if options.top_k:
        tops = tops or [empty_top(inputs.labels, inputs.token_count, options.top_k)]
        logits, columns = merge_top([top.logits for top in tops], [top.columns for top in tops], options.top_k)
        stats = stats._replace(top_logits=logits, top_ids=columns + options.first_id)
    return stats, kept


def token_stats(rank_sums: Tensor, inputs: Inputs, options: Options) -> Tensor:
    with on_device_of(rank_sums):
        return merge_ranks(rank_sums, inputs.labels, inputs.inv_temperature, options.ignore_index, options.vocab_size)


def kl_sums(kept: KeptPair, normalizers: Normalizers, inputs: Inputs, options: Options) -> KLs:
    assert options.beta is not None
    with on_device_of(inputs.hidden):
        return kl_kernel.kl_sums(
            kept.student.logits, kept.teacher.logits, kept.student.slots, normalizers, options.beta
        )
