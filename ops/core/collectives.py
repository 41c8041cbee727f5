"""The op's collectives. Without a group, each passes its input through."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..checks import check_on_device
from .types import Inputs, Options, ShardStats


def _all_gather(x: Tensor, group: Any) -> Tensor:
    """The ranks' tensors, joined along dim 0."""
    whole = x.new_empty(dist.get_world_size(group) * x.shape[0], *x.shape[1:])
    dist.all_gather_into_tensor(whole, x.contiguous(), group=group)
    return whole


def gather_hidden(inputs: Inputs, options: Options) -> Inputs:
    if not options.sequence_parallel:
        return inputs
    return inputs._replace(hidden=_all_gather(inputs.hidden.detach().to(options.dtype), options.group))


def gather_shard_stats(own: ShardStats, inputs: Inputs, options: Options) -> ShardStats:
    """Every rank's statistics, in one collective. Each field gains a leading dimension of ranks."""
    group, shard_rows = options.group, inputs.shard_rows
    if group is None:
        return ShardStats(*(None if x is None else x[None] for x in own))
    words = [x.view(torch.int32).flatten() for x in own if x is not None]
    words.append(words[0].new_full((1,), shard_rows))
    *pieces, sizes = _all_gather(torch.cat(words)[None], group).split([len(x) for x in words], dim=1)
    message = "weight: the ranks hold different numbers of rows. Pad them to one size, and pass vocab_size"
    check_on_device((sizes == shard_rows).all(), message)
    return ShardStats(*(None if x is None else pieces.pop(0).view(x.dtype).unflatten(1, x.shape) for x in own))


def reduces_hidden_grad(options: Options) -> bool:
    return options.group is not None and options.reduce_hidden_grad


def start_hidden_reduction(partial: Tensor, options: Options) -> Callable[[], Tensor]:
    """Starts to sum the ranks' fp32 dH, which it may overwrite. The function that it returns waits for the sum."""
    if not reduces_hidden_grad(options):
        return lambda: partial
    if options.sequence_parallel:
        total = partial.new_empty(partial.shape[0] // dist.get_world_size(options.group), partial.shape[1])
        work = dist.reduce_scatter_tensor(total, partial, group=options.group, async_op=True)
    else:
        total = partial
        work = dist.all_reduce(total, group=options.group, async_op=True)

    def wait() -> Tensor:
        work.wait()
        return total

    return wait
