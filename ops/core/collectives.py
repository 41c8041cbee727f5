"""The op's collectives. Without a group, each passes its input through."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...kernels.backlog import run_backlog
from .agreement import check_agreement, signature_of
from .types import Inputs, Options


def _all_gather(x: Tensor, group: Any) -> Tensor:
    """The ranks' tensors, joined along dim 0."""
    run_backlog()  # a collective may not count as a torch function
    whole = x.new_empty(dist.get_world_size(group) * x.shape[0], *x.shape[1:])
    dist.all_gather_into_tensor(whole, x.contiguous(), group=group)
    return whole


def gather_hidden(inputs: Inputs, options: Options) -> Inputs:
    if not options.sequence_parallel:
        return inputs
    teacher_hidden = inputs.teacher_hidden
    if teacher_hidden is not None and len(teacher_hidden) < inputs.token_count:
        teacher_hidden = _all_gather(teacher_hidden.to(options.teacher_dtype), options.group)
    hidden = _all_gather(inputs.hidden.detach().to(options.dtype), options.group)
    return inputs._replace(hidden=hidden, teacher_hidden=teacher_hidden)


def _as_one_rank(tree: Any) -> Any:
    """A tree_map, which in Python takes longer than a small step's kernels."""
    if not isinstance(tree, tuple):
        return None if tree is None else tree.unsqueeze(0)
    return getattr(tree, "_make", tuple)(map(_as_one_rank, tree))


def gather_ranks(tree: Any, inputs: Inputs, options: Options) -> Any:
    """Gives each 32-bit tensor in `tree` a leading dimension of ranks, in one collective.

    The call's signature travels with them, so that ranks which disagree raise an error.
    """
    if options.group is None:
        return _as_one_rank(tree)
    # The signature goes first. Rank 0's is then read from the right place even if the ranks send different sizes.
    leaves, structure = tree_flatten((signature_of(inputs, options), tree))
    words = [x.view(torch.int32).flatten() for x in leaves if x is not None]
    pieces = iter(_all_gather(torch.cat(words)[None], options.group).split([len(x) for x in words], dim=1))
    leaves = [None if x is None else next(pieces).view(x.dtype).unflatten(1, x.shape) for x in leaves]
    signatures, gathered = tree_unflatten(leaves, structure)
    check_agreement(signatures)
    return gathered


def reduces_hidden_grad(options: Options) -> bool:
    return options.group is not None and options.reduce_hidden_grad


def start_hidden_reduction(partial: Tensor, options: Options) -> Callable[[], Tensor]:
    """Starts to sum the ranks' fp32 dH, which it may overwrite. The function that it returns waits for the sum."""
    if not reduces_hidden_grad(options):
        return lambda: partial
    run_backlog()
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
