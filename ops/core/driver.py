"""The one backward driver: multiplies slabs of the logit gradient out into dH, dW and the bias's gradient."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..grad_sink import WeightAndGradSink
from .collectives import reduces_hidden_grad, start_hidden_reduction
from .types import Destination, Gradients, Inputs, Needs, Options, Slab


class Wanted(NamedTuple):
    """The gradients to compute. This holds none of the call's tensors, so it can outlive them."""

    needs: Needs
    hidden_shape: tuple[int, int]  # of all the tokens, also under sequence parallelism
    hidden_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    shard_rows: int
    device: torch.device


def wanted_of(inputs: Inputs, needs: Needs) -> Wanted:
    """Call it before the hidden states are gathered, which may change their dtype."""
    hidden, bias_dtype = inputs.hidden, None if inputs.bias is None else inputs.bias.dtype
    shape = inputs.token_count, hidden.shape[1]
    return Wanted(needs, shape, hidden.dtype, bias_dtype, inputs.shard_rows, hidden.device)


class Driver:
    """Takes the slabs of one backward pass through `add`, and gives the gradients through `result`.

    A gradient is summed in fp32 until its last term, whose matmul writes it in its final dtype and place. The reduction
    of dH over the ranks starts before the last slab's dW, which then hides it.

    The one-pass loss stops a driver before its last slab, saves its `sums`, and resumes in backward, when the loss's
    upstream gradient is known. It passes that as `scale`.
    """

    def __init__(
        self,
        wanted: Wanted,
        options: Options,
        wiring: WeightAndGradSink,
        sums: Gradients = Gradients(),  # noqa: B008  (a tuple)
        scale: Tensor | None = None,
    ) -> None:
        self._wanted, self._options, self._wiring, self._scale = wanted, options, wiring, scale
        self._hidden: Tensor | None = None
        self._wait: Callable[[], Tensor] | None = None
        self._weight_sum = sums.weight  # of the rows that are still open
        self._weight: Destination | None = None
        # The saved sums stay as they are, so that backward can run again.
        self._bias = None if sums.bias is None else sums.bias.clone()
        if sums.hidden is not None and scale is not None:
            self._hidden = self._new_hidden(is_final=True)
            torch.mul(sums.hidden, scale, out=self._hidden[: len(sums.hidden)])

    @property
    def sums(self) -> Gradients:
        """The fp32 sums so far."""
        return Gradients(self._hidden, self._weight_sum, self._bias)

    def add(self, slab: Slab) -> None:
        if self._wanted.needs.hidden:
            self._add_hidden(slab)
        if self._wanted.needs.weight:
            self._add_weight(slab)
        if self._wanted.needs.bias:
            self._bias_sum()[slab.vocab_rows].add_(slab.values.bias_grad())

    def result(self) -> Gradients:
        """Free the slabs before this call, so that the cast of dH does not raise the peak of memory."""
        needs, hidden, weight, bias = self._wanted.needs, None, None, None
        if needs.hidden:
            # A rank that had no slab still takes part in the reduction.
            partial = self._new_hidden(is_final=True) if self._hidden is None else self._hidden
            wait = self._wait or start_hidden_reduction(partial, self._options)
            hidden = wait().to(self._wanted.hidden_dtype)
        if needs.weight:
            destination = self._weight or self._weight_destination(written_rows=0)
            weight = self._wiring.placeholder() if destination.add else destination.out
        if needs.bias:
            bias = self._bias_sum() if self._scale is None else self._bias_sum() * self._scale
            bias = bias.to(self._wanted.bias_dtype)
        return Gradients(hidden, weight, bias)

    def _add_hidden(self, slab: Slab) -> None:
        if self._hidden is None:
            # The gradient of logits that were given as they are has one term for each element.
            self._hidden = self._new_hidden(
                is_final=(slab.opens_tokens and slab.is_last) or self._wiring.weight is None
            )
        slab.values.hidden_grad(Destination(self._hidden[slab.tokens], add=not slab.opens_tokens, scale=self._scale))
        if slab.is_last:
            self._wait = start_hidden_reduction(self._hidden, self._options)

    def _new_hidden(self, is_final: bool) -> Tensor:
        """In fp32, unless each element is final once it has been written."""
        wanted = self._wanted
        dtype = wanted.hidden_dtype if is_final and not reduces_hidden_grad(self._options) else torch.float32
        return torch.zeros(wanted.hidden_shape, dtype=dtype, device=wanted.device)

    def _add_weight(self, slab: Slab) -> None:
        rows, earlier = slab.vocab_rows, self._weight_sum
        if not slab.closes_rows:
            shape = rows.stop - rows.start, self._wanted.hidden_shape[1]
            total = self._weight_tensor().new_empty(shape, dtype=torch.float32) if earlier is None else earlier
            slab.values.weight_grad(Destination(total, add=earlier is not None))
            self._weight_sum = total
            return
        self._weight = self._weight or self._weight_destination(self._options.real_rows)
        share_device = self._wait is not None and reduces_hidden_grad(self._options)
        slab.values.weight_grad(
            Destination(self._weight.out[rows], self._weight.add, earlier, self._scale, share_device)
        )
        self._weight_sum = None

    def _weight_tensor(self) -> Tensor:
        assert self._wiring.weight is not None
        return self._wiring.weight

    def _weight_destination(self, written_rows: int) -> Destination:
        """The trainer's buffer, or a new tensor that is zero past the rows that will be written."""
        weight = self._weight_tensor()
        if self._wiring.grad_buffer is None:
            out = weight.new_empty(weight.shape)
            if written_rows < len(out):  # zeroing even no rows would run the backlog before dW's launch joins it
                out[written_rows:].zero_()
            return Destination(out)
        buffer = self._wiring.grad_buffer()
        if buffer.dtype != torch.float32 or buffer.shape != weight.shape or not buffer.is_contiguous():
            raise ValueError(
                f"the weight's gradient buffer is {buffer.dtype} {tuple(buffer.shape)}, "
                f"but must be contiguous torch.float32 {tuple(weight.shape)}"
            )
        return Destination(buffer, add=True)

    def _bias_sum(self) -> Tensor:
        if self._bias is None:
            self._bias = torch.zeros(self._wanted.shard_rows, dtype=torch.float32, device=self._wanted.device)
        return self._bias
