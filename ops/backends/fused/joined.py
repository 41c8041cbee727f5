"""Joins the slabs of the one-pass loss's chunks into one, so that dW is a single matmul and needs no fp32 sum.

A teacher makes the chunks short. Adding each chunk's term to an fp32 dW can then take half as long again as its matmul.
"""

from typing import Any

import torch
from torch import Tensor

from ....kernels.backward.kept_slab import close_up
from ....kernels.constants import SLOT_MULTIPLE, round_up
from ....kernels.operands import empty_logits
from ...core.logit_grad import is_dense
from ...core.types import Inputs, Options, Outputs, Slab
from .head import head_of, on_device_of, slots_for
from .kept import fill_from_kept
from .layouts import Dense
from .logit_grad import logit_grad
from .values import StoredValues


class JoinedSlab:
    """Each chunk fills the rows from its first token's on. `finish` closes the gaps where tokens are not live."""

    def __init__(self, inputs: Inputs, options: Options) -> None:
        self._inputs, self._options = inputs, options
        # Its stride is that of the exponents which a pair of heads keeps.
        slot_count = round_up(inputs.token_count, SLOT_MULTIPLE)
        self._values = empty_logits(inputs.hidden, slot_count, options.real_rows, options.dtype)
        self._token_rows: list[Tensor] = []  # for each chunk; -1 where a token is not live

    def add(self, tokens: slice, upstream: Outputs, saved: Outputs, kept: Any) -> None:
        chunk, options = self._inputs.chunk(tokens), self._options
        if not is_dense(upstream):  # its pins need rows to lie in
            upstream = upstream._replace(log_probs=torch.zeros_like(saved.log_probs))
        grad = logit_grad(upstream, saved, chunk, options)
        with on_device_of(self._values):
            slots = slots_for(chunk, options, grad.live)
            rows = self._values[tokens.start : tokens.start + len(slots.token)]
            fill_from_kept(rows, slots, chunk, options, grad, kept)
        self._token_rows.append(torch.where(grad.live, slots.slot[: chunk.token_count] + tokens.start, -1))

    def finish(self) -> Slab:
        head, row = head_of(self._inputs, self._options), torch.cat(self._token_rows)
        with on_device_of(self._values):
            slots = slots_for(self._inputs, self._options, row >= 0)
            # If every token is live, each is in its slot already, and `close_up` moves nothing.
            as_filled = slots._replace(slot=row, live_count=row.new_full((1,), len(row)))
            close_up(self._values, as_filled, slots)
            placement = Dense([head], slots).enter(0)
        values = StoredValues(self._values, None, placement, head.weight, head.tiles)
        return Slab(values, slice(0, self._options.real_rows))


def joined_slab(inputs: Inputs, options: Options) -> JoinedSlab | None:
    """None unless it is no larger than the fp32 dW that it replaces. In fp16 each chunk's slab has its own scale."""
    fits = round_up(inputs.token_count, SLOT_MULTIPLE) * options.dtype.itemsize <= 4 * inputs.hidden.shape[1]
    if fits and options.beta is not None and options.dtype != torch.float16 and options.real_rows:
        return JoinedSlab(inputs, options)
    return None
