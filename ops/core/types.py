"""What the layers of the op hand each other. docs/how-it-works.md defines the symbols.

N is the number of tokens, H the hidden size, V this rank's vocabulary rows, P the ids picked per token.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Inputs(NamedTuple):
    """The tensors of a call, checked and flattened."""

    hidden: Tensor  # [N, H], or this rank's [N / ranks, H] until a sequence-parallel call has gathered it
    weight: Tensor | None  # [V, H]; None when `hidden` is the logits
    bias: Tensor | None  # [V]
    labels: Tensor  # [N] int64; ignore_index wherever a token is not scored
    inv_temperature: Tensor  # [N] fp32
    ids: Tensor | None  # [N, P] int64, the ids whose logits are picked; -1 for none

    @property
    def shard_rows(self) -> int:
        return self.hidden.shape[1] if self.weight is None else self.weight.shape[0]

    def chunk(self, rows: slice) -> "Inputs":
        return self._replace(
            hidden=self.hidden[rows],
            labels=self.labels[rows],
            inv_temperature=self.inv_temperature[rows],
            ids=None if self.ids is None else self.ids[rows],
        )


class Options(NamedTuple):
    """The rest of a call."""

    fused: bool
    dtype: torch.dtype  # of the matmul operands
    tf32: bool
    logit_dtype: torch.dtype | None
    logit_scale: float
    softcap: float | None
    ignore_index: int
    dense: bool  # False when the picked logits are all that the result needs
    entropy: bool
    sum_p_squared: bool
    top_k: int
    vocab_size: int
    first_id: int  # the global id of this rank's first row
    real_rows: int  # how many of this rank's rows lie inside vocab_size
    sequence_parallel: bool
    reduce_hidden_grad: bool
    group: Any  # a process group of two or more ranks, or None


class Summary(NamedTuple):
    """One rank's vocabulary rows, reduced to a few numbers a token. Unscored tokens hold anything."""

    partial: Tensor | None  # [5, N]: m, s, t, q, and the label's logit (0 on the other ranks)
    picked: Tensor | None  # [N, P] logits; 0 on the other ranks
    top_logits: Tensor | None  # [N, K], falling; -inf where the rank has no more rows
    top_ids: Tensor | None  # [N, K] int32, global


class Statistics(NamedTuple):
    """The rows of `Scores.statistics`: each is [N], and 0 at unscored tokens."""

    log_probs: Tensor
    entropy: Tensor
    maximum: Tensor  # M
    log_sum: Tensor  # log Z
    sum_p_squared: Tensor
    label_logit: Tensor  # ABSENT if the label is banned; not finite only after an overflow


class Scores(NamedTuple):
    """The summaries of all ranks, merged."""

    statistics: Tensor  # [6, N]
    picked: Tensor | None
    top_logits: Tensor | None
    top_ids: Tensor | None


class Differentiable(NamedTuple):
    """What a result is built from that carries gradient, or those gradients; None for one that is not used."""

    log_probs: Tensor | None
    entropy: Tensor | None
    log_sum: Tensor | None  # with M held constant
    picked: Tensor | None


class LogitGrad(NamedTuple):
    """The gradient of W·h + bias, as a few numbers a token.

    With d = (x − M) / T it is exp(d)·(a + b·d) times the softcap's slope, except at the pinned ids.
    """

    live: Tensor  # [N] bool: scored, and with some gradient. The other rows hold anything.
    statistics: Statistics
    a: Tensor | None  # [N]; None when only the pins have gradient
    b: Tensor | None  # [N]; None when the entropy has none
    pin_ids: Tensor  # [N, 1 + P] global, no id twice in a row; -1 for none
    pin_values: Tensor  # [N, 1 + P]


class Sink(NamedTuple):
    """Where a product goes: scale·(base + product) is written to `out`, or added to it."""

    out: Tensor
    add: bool = False
    base: Tensor | None = None  # fp32, shaped like out
    scale: Tensor | None = None  # fp32, one element
    share_device: bool = False  # a collective runs beside the product, and needs processors too


class Slab(Protocol):
    """The logit gradient of the live tokens over a run of vocabulary rows. A NamedTuple, so it can be saved."""

    @property
    def start(self) -> int: ...

    @property
    def stop(self) -> int: ...

    def hidden_grad(self, sink: Sink) -> None:
        """slab @ W, into the live rows of [N, H]."""

    def weight_grad(self, sink: Sink) -> None:
        """slab.T @ hidden, into [stop − start, H]."""

    def bias_grad(self) -> Tensor:
        """The fp32 column sums."""


class Backend(Protocol):
    """What `_fused` and `_unfused` both offer. Neither is called without tokens, nor `slabs` without rows."""

    def summarize(self, inputs: Inputs, options: Options, keep: bool) -> tuple[Summary, Any]:
        """The summary and, if `keep`, what `slabs` needs in order to skip its matmul."""

    def finish(self, partials: Tensor, inputs: Inputs, options: Options) -> Tensor:
        """[ranks, 5, N] partial statistics to `Scores.statistics`."""

    def slabs(self, inputs: Inputs, options: Options, grad: LogitGrad, kept: Any) -> Iterator[Slab]:
        """Slabs over all real rows, each valid until the next; row 0's comes last. Only one if `kept`."""
