"""The op's collectives. Without a group, each passes its input through. A rehearsal's meta tensors start none."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .agreement import check_agreement, signature_of
from .types import Group, Inputs, Options, Tree, map_tensors


def _all_gather(x: Tensor, options: Options, group: Group) -> Tensor:
    """The ranks' tensors, joined along dim 0."""
    whole = x.new_empty(options.ranks * x.shape[0], *x.shape[1:])
    if not x.is_meta:
        dist.all_gather_into_tensor(whole, x.contiguous(), group=group)
    return whole


def gather_hidden(inputs: Inputs, options: Options, group: Group) -> Inputs:
    """Under sequence parallelism, makes the states of all the tokens."""
    if not options.sequence_parallel:
        return inputs

    def whole(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        if x is None:
            return None
        x = x.detach() if dtype == torch.float32 else x.detach().to(dtype)
        return x if len(x) == inputs.token_count else _all_gather(x, options, group)

    dtypes = {"teacher_hidden": options.teacher_dtype, "hidden": options.dtype, "u": options.dtype}
    return inputs._replace(**{name: whole(getattr(inputs, name), dtype) for name, dtype in dtypes.items()})  # type: ignore[arg-type]


def gather_ranks(tree: Tree, inputs: Inputs, options: Options, group: Group) -> Tree:
    """Gives each 32-bit tensor in `tree` a leading dimension of ranks, in one collective.

    The call's signature travels with them, so that ranks which disagree raise an error.
    """
    if group is None:
        return map_tensors(lambda x: x.unsqueeze(0), tree)
    # The signature goes first. Rank 0's is then read from the right place even if the ranks send different sizes.
    own, words = (signature_of(inputs, options), tree), list[Tensor]()
    map_tensors(lambda x: words.append(x.view(torch.int32).flatten()), own)
    pieces = iter(_all_gather(torch.cat(words)[None], options, group).split([len(x) for x in words], dim=1))
    signatures, gathered = map_tensors(lambda x: next(pieces).view(x.dtype).unflatten(1, x.shape), own)
    check_agreement(signatures)
    return gathered


Reduction = Callable[[], Sequence[Tensor | None]]


def start_reduction(partial: Sequence[Tensor | None], options: Options, group: Group) -> Reduction:
    """Starts to sum the ranks' fp32 dH and du, which it may overwrite. Returns a function that waits for the sums."""
    if not options.reduces:
        return lambda: partial
    totals, pending = list(partial), []
    for i, x in enumerate(partial):
        if x is None or x.is_meta:
            continue
        if options.sequence_parallel:
            totals[i] = total = x.new_empty(x.shape[0] // options.ranks, x.shape[1])
            pending.append(dist.reduce_scatter_tensor(total, x, group=group, async_op=True))
        else:
            pending.append(dist.all_reduce(x, group=group, async_op=True))

    def wait() -> Sequence[Tensor | None]:
        for work in pending:
            assert work is not None
            work.wait()
        return totals

    return wait
