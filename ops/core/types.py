"""What the layers of the op hand each other. docs/how-it-works.md defines the symbols and has a glossary.

N is the number of tokens, H the hidden size, V this rank's vocabulary rows, and P the ids picked per token.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...kernels.statistics import KLs, Normalizers, TokenStats


class Inputs(NamedTuple):
    """The tensors of a call, checked and flattened."""

    hidden: Tensor  # [N, H], or this rank's [N / ranks, H] until a sequence-parallel call has gathered it
    weight: Tensor | None  # [V, H]; None when `hidden` is the logits
    bias: Tensor | None  # [V]
    labels: Tensor  # [N] int64; ignore_index wherever a token is not scored
    inv_temperature: Tensor  # [N] fp32
    ids: Tensor | None  # [N, P] int64, the ids whose logits are picked; -1 for none
    teacher_hidden: Tensor | None = None  # laid out like `hidden`, or whole
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None

    @property
    def token_count(self) -> int:
        return self.labels.shape[0]

    @property
    def shard_rows(self) -> int:
        return self.hidden.shape[1] if self.weight is None else self.weight.shape[0]

    def chunk(self, tokens: slice) -> "Inputs":
        return self._replace(
            hidden=self.hidden[tokens],
            labels=self.labels[tokens],
            inv_temperature=self.inv_temperature[tokens],
            ids=None if self.ids is None else self.ids[tokens],
            teacher_hidden=None if self.teacher_hidden is None else self.teacher_hidden[tokens],
        )


class Options(NamedTuple):
    """The rest of a call."""

    fused: bool
    dtype: torch.dtype  # of the matmul operands
    tf32: bool  # for the operands that are fp32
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
    beta: float | None  # the divergence, as the teacher's weight in the mixture; None without a teacher
    teacher_dtype: torch.dtype
    teacher_logit_scale: float
    teacher_softcap: float | None
    vocab_size: int
    first_id: int  # the global id of this rank's first row
    real_rows: int  # how many of this rank's rows lie inside vocab_size
    sequence_parallel: bool
    reduce_hidden_grad: bool
    group: Any  # a process group of two or more ranks, or None


def teacher_call(inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
    """The same call with the teacher's head in the student's place.

    Run alone, it computes the same sums, needed or not, so that the same kernel runs and equal heads get equal bits.
    """
    assert inputs.teacher_hidden is not None
    head = inputs._replace(hidden=inputs.teacher_hidden, weight=inputs.teacher_weight, bias=inputs.teacher_bias)
    return head, options._replace(
        dtype=options.teacher_dtype, logit_scale=options.teacher_logit_scale, softcap=options.teacher_softcap, top_k=0
    )


class ShardStats(NamedTuple):
    """What one rank's vocabulary rows say of each token. The entries of unscored tokens hold anything."""

    sums: Any = None  # the stacked PartialSums, [fields, N]; None unless the call is dense
    picked: Any = None  # [N, P] logits; 0 for the ids of other ranks
    top_logits: Any = None  # [N, K], falling; -inf where the rank has no more rows
    top_ids: Any = None  # [N, K] int32, global
    band_mass: Any = None  # [bands, N]: each band's part of the sums' s. Other ranks do not need it.

    def shared(self) -> "ShardStats":
        return self._replace(band_mass=None)


class KeptPair(NamedTuple):
    """Both heads' logits for a chunk of tokens, in fp32, each in the form that the backend keeps."""

    student: Any
    teacher: Any


class Outputs(NamedTuple):
    """What the forward pass gives autograd, and what `LogProbs` is built from. A field that is off is None.

    Backward gets two of these: the fields that forward saved, and the upstream gradient of each field that has one.
    """

    stats: Any = None  # the stacked TokenStats, [fields, N]
    log_probs: Any = None  # this and the next three are copies from `stats`, which callers may change in place
    entropy: Any = None
    log_sum: Any = None  # differentiated with M held constant
    mean_logit: Any = None
    picked: Any = None  # [N, P] logits
    top_logits: Any = None  # [N, K]
    top_ids: Any = None  # [N, K] int32
    band_share: Any = None  # [this rank's bands, N]: each band's share of 1 − p[label]; with a teacher, the greater
    divergence: Any = None
    kls: Any = None  # the stacked KLs, [fields, N]
    teacher_stats: Any = None
    teacher_picked: Any = None

    def only(self, names: tuple[str, ...]) -> "Outputs":
        return Outputs(**{name: getattr(self, name) for name in names})


DIFFERENTIABLE = ("log_probs", "entropy", "log_sum", "mean_logit", "picked", "divergence")
SAVED_FOR_BACKWARD = ("stats", "picked", "band_share", "kls", "teacher_stats", "teacher_picked")


class Needs(NamedTuple):
    """Which inputs need a gradient."""

    hidden: bool
    weight: bool
    bias: bool


class Gradients(NamedTuple):
    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


class DivergenceGrad(NamedTuple):
    """What the divergence's part of the logit gradient needs, besides both heads' logits. All are per token."""

    weight: Tensor  # its upstream gradient, times the slope from W·h to z
    kls: KLs
    teacher: TokenStats


class LogitGrad(NamedTuple):
    """The gradient of W·h + bias, as per-token coefficients.

    With d = (x − M) / T it is exp(d)·(a + b·d) + c plus the divergence's part, times the softcap's slope. At the
    pinned ids it is given whole.
    """

    live: Tensor  # [N] bool: scored, and with some gradient. The other tokens' entries hold anything.
    stats: TokenStats
    a: Tensor | None  # [N]; None when only the pins have gradient
    b: Tensor | None  # [N]; None when the entropy has none
    c: Tensor | None  # [N]; None when the mean logit has none
    pin_ids: Tensor  # [N, 1 + P] global, no id twice for a token; -1 for none
    pin_values: Tensor  # [N, 1 + P]
    divergence: DivergenceGrad | None  # None when it has no gradient
    band_share: Tensor | None  # as in Outputs, and inf where nothing may be skipped


class Destination(NamedTuple):
    """Where a product goes: scale·(base + product) is written to `out`, or added to it."""

    out: Tensor
    add: bool = False
    base: Tensor | None = None  # fp32, shaped like out
    scale: Tensor | None = None  # fp32, one element
    share_device: bool = False  # a collective runs beside the product, and needs processors too


class SlabValues(Protocol):
    """A backend's form of a slab, which knows its own live tokens. A named tuple, so that autograd can save it."""

    def hidden_grad(self, destination: Destination) -> None:
        """slab @ W, into the live tokens' rows of [tokens, H]. Rows that it is to write start as zeros."""

    def weight_grad(self, destination: Destination) -> None:
        """slab.T @ hidden, into [vocabulary rows, H]."""

    def bias_grad(self) -> Tensor:
        """The fp32 sum over the tokens, for each vocabulary row."""


class Slab(NamedTuple):
    """A block of the logit gradient, and its place among the blocks of one backward pass.

    Both gradients may be split along their matmul's K: dH is a sum over runs of vocabulary rows, and dW over runs of
    tokens. Slabs that share their vocabulary rows follow each other.
    """

    values: SlabValues
    vocab_rows: slice
    tokens: slice = slice(None)  # the rows of dH from which `values` counts its tokens
    opens_tokens: bool = True  # whether it writes these tokens' dH. Otherwise it adds to what is there, at first 0.
    closes_rows: bool = True  # no later slab has a term for these rows' dW
    is_last: bool = True


class SlabOfChunks(Protocol):
    """A slab of all the tokens, which is filled a chunk at a time from the logits that forward has kept."""

    def add(self, tokens: slice, upstream: Outputs, saved: Outputs, kept: Any) -> None: ...

    def finish(self) -> Slab: ...


class Backend(Protocol):
    """What the packages `fused` and `unfused` both offer. No call is without tokens, and no `slabs` without rows."""

    def shard_stats(self, inputs: Inputs, options: Options, keep: bool) -> tuple[ShardStats, Any]:
        """This rank's statistics and, if `keep`, its logits in a form that spares `slabs` its matmul."""

    def both_heads(self, inputs: Inputs, options: Options, keep: bool) -> tuple[ShardStats, ShardStats, Any]:
        """The student's statistics, the teacher's, and what `kl_sums` needs. If `keep`, that serves `slabs` too."""

    def token_stats(self, rank_sums: Tensor, inputs: Inputs, options: Options) -> Tensor:
        """From the ranks' stacked `PartialSums`, [ranks, fields, N], to the stacked `TokenStats`."""

    def kl_sums(self, kept: Any, normalizers: Normalizers, inputs: Inputs, options: Options) -> KLs:
        """The sums of the divergence's terms over this rank's rows."""

    def logit_grad(self, upstream: Outputs, saved: Outputs, inputs: Inputs, options: Options) -> LogitGrad:
        """The derivative, as `core.logit_grad` defines it."""

    def band_tokens(self, inputs: Inputs, options: Options, grad: LogitGrad) -> Tensor | None:
        """[bands, N] bool: the tokens for which `slabs` computes each band. None if it skips nothing."""

    def slabs(self, inputs: Inputs, options: Options, grad: LogitGrad, kept: Any) -> Iterator[Slab]:
        """Slabs that cover all real rows, each valid until the next is made. With `kept` logits there is just one."""

    def joined_slab(self, inputs: Inputs, options: Options) -> SlabOfChunks | None:
        """For a one-pass loss of several chunks whose weight needs a gradient. None if they should stay apart."""
