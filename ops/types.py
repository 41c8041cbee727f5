"""What the layers of the op hand each other. docs/how-it-works.md defines the symbols and has a glossary.

N is the number of tokens, H the hidden size, V this rank's vocabulary rows, and P the ids picked per token.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    Group = ProcessGroup | None
else:
    Group = Any  # a build of torch may have no process groups

Tree = TypeVar("Tree")


def map_tensors(function: Callable[[Tensor], Any], tree: Tree) -> Tree:
    """Over nested tuples. It is many times quicker than torch's tree_map."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)([x if x is None else map_tensors(function, x) for x in tree])  # type: ignore[return-value]
    return tree


class Inputs(NamedTuple):
    """The tensors of a call, checked and flattened. The first five can have a gradient."""

    hidden: Tensor  # [N, H], or this rank's [N / ranks, H] until a sequence-parallel call has gathered it
    u: Tensor | None  # [N, r], of `low_rank`; laid out like `hidden`
    weight: Tensor | None  # [V, H]; None when `hidden` is the logits
    b: Tensor | None  # [V, r], of `low_rank`
    bias: Tensor | None  # [V]
    labels: Tensor  # [N] int64; ignore_index wherever a token is not scored
    inv_temperature: Tensor  # [N] fp32
    ids: Tensor | None = None  # [N, P] int64, the ids whose logits are picked; -1 for none
    teacher_hidden: Tensor | None = None  # laid out like `hidden`, or whole
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None

    @property
    def token_count(self) -> int:
        return self.labels.shape[0]

    def chunk(self, tokens: slice) -> "Inputs":
        if tokens.start == 0 and tokens.stop >= self.token_count:
            return self
        return self._replace(**{name: x[tokens] for name in _PER_TOKEN if (x := getattr(self, name)) is not None})


_PER_TOKEN = ("hidden", "u", "labels", "inv_temperature", "ids", "teacher_hidden")


class Needs(NamedTuple):
    """Which inputs need a gradient."""

    hidden: bool = False
    u: bool = False
    weight: bool = False
    b: bool = False
    bias: bool = False


class Gradients(NamedTuple):
    """The first two have a row for each token, and the others one for each vocabulary row."""

    hidden: Tensor | None = None
    u: Tensor | None = None
    weight: Tensor | None = None
    b: Tensor | None = None
    bias: Tensor | None = None


class Options(NamedTuple):
    """The rest of a call."""

    fused: bool
    dtype: torch.dtype  # in which the head multiplies
    fast_fp32: bool  # whether torch.set_float32_matmul_precision allows less than full precision
    logit_dtype: torch.dtype | None
    logit_scale: float
    softcap: float | None
    ignore_index: int
    dense: bool  # False when the picked logits are all that the result needs
    entropy: bool
    sum_p_squared: bool
    logsumexp: bool
    mean_logit: bool
    top_k: int
    skip_mass: float  # 0 if no backward pass can use it
    tolerance: float
    memory_budget: int | None
    beta: float | None  # the divergence, as the teacher's weight in the mixture; None without a teacher
    teacher_dtype: torch.dtype
    teacher_logit_scale: float
    teacher_softcap: float | None
    vocab_size: int
    ranks: int
    shard_rows: int  # the vocabulary rows of a rank, padding included
    first_id: int  # the global id of this rank's first row
    real_rows: int  # how many of this rank's rows lie inside vocab_size
    sequence_parallel: bool
    reduces: bool  # whether the op sums dH over the ranks


def teacher_call(inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
    """The same call with the teacher's head in the student's place.

    Run alone, it computes the same sums, needed or not, so that the same kernel runs and equal heads get equal bits.
    """
    assert inputs.teacher_hidden is not None
    per_token = inputs.labels, inputs.inv_temperature, inputs.ids
    head = Inputs(inputs.teacher_hidden, None, inputs.teacher_weight, None, inputs.teacher_bias, *per_token)
    return head, options._replace(
        dtype=options.teacher_dtype, logit_scale=options.teacher_logit_scale, softcap=options.teacher_softcap, top_k=0
    )


class ShardStats(NamedTuple):
    """What one rank's vocabulary rows say of each token. The entries of unscored tokens hold anything."""

    sums: Tensor | None = None  # the stacked PartialSums, [fields, N]; None unless the call is dense
    picked: Tensor | None = None  # [N, P] logits; 0 for the ids of other ranks
    top_logits: Tensor | None = None  # [N, K], falling; -inf where the rank has no more rows
    top_ids: Tensor | None = None  # [N, K] int32, global
    band_mass: Tensor | None = None  # [bands, N]: each band's part of the sums' s
    redone: Tensor | None = None  # as in Saved

    def shared(self) -> "ShardStats":
        """What the other ranks need."""
        return ShardStats(*self[:4])


class Saved(NamedTuple):
    """What backward needs of the forward pass's outputs."""

    stats: Tensor  # the stacked TokenStats, [fields, N]
    picked: Tensor | None
    band_share: Tensor | None  # [this rank's bands, N]: each one's share of 1 − p[label]; with a teacher, the greater
    redone: Tensor | None  # [this rank's tiles, N] uint8: those that the int8 screen left to the exact matmul
    kls: Tensor | None  # the stacked KLs, [fields, N]
    teacher_stats: Tensor | None
    teacher_picked: Tensor | None


class Outputs(NamedTuple):
    """What the forward pass gives autograd, and what `LogProbs` is built from. A field that is off is None.

    The first six are differentiable, in the order of `Upstream`.
    """

    log_probs: Tensor  # this and the next three are copies from `stats`, which callers may change in place
    entropy: Tensor | None
    log_sum: Tensor | None  # differentiated with M held constant
    mean_logit: Tensor | None
    divergence: Tensor | None
    picked: Tensor | None  # [N, P] logits
    stats: Tensor
    top_logits: Tensor | None = None  # [N, K]
    top_ids: Tensor | None = None  # [N, K] int32
    band_share: Tensor | None = None
    redone: Tensor | None = None
    kls: Tensor | None = None
    teacher_stats: Tensor | None = None
    teacher_picked: Tensor | None = None

    def saved(self) -> Saved:
        return Saved(self.stats, self.picked, *[getattr(self, name) for name in Saved._fields[2:]])
