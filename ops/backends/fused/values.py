"""The Triton backend's two forms of a slab, and their products."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....kernels.backward import products
from ....kernels.matmul.gather import Gathered, gathered
from ....kernels.matmul.launch import would_split
from ....kernels.matmul.tiles import Tiles
from ....kernels.operands import as_operand
from ....kernels.packing import PackedHidden
from ...core.types import Destination
from .head import on_device_of
from .layouts import Placement


def _output(destination: Destination, **fields: Tensor | None) -> products.Output:
    out = destination.out
    write_to, add_to = (None, out) if destination.add else (out, None)
    return products.Output(write_to, add_to, destination.base, destination.scale, out.shape[1], **fields)


def _realigned(x: Any) -> Any:
    """The one-pass loss saves a slab, and a hook that offloads saved tensors may drop their rows' padding."""
    return as_operand(x, x.dtype) if isinstance(x, Tensor) else x


class StoredValues(NamedTuple):
    values: Tensor  # [slots, vocabulary rows], in the operands' dtype
    unscale: Tensor | None
    placement: Placement
    weight: Tensor
    tiles: Tiles
    factor: Tensor | None = None  # by token, if `values` lacks one. The placement's hidden states have it already.

    def hidden_grad(self, destination: Destination) -> None:
        out = destination.out
        if not destination.add and would_split(out, self.tiles):
            # Only a matmul that adds in fp32 can split its K.
            total = out if out.dtype == torch.float32 else torch.zeros_like(out, dtype=torch.float32)
            self.hidden_grad(destination._replace(out=total, add=True))
            if total is not out:
                out.copy_(total)
            return
        values, weight = _realigned(self.values), _realigned(self.weight)
        output = _output(destination, unscale=self.unscale, token=self.placement.listing.token, row_factor=self.factor)
        with on_device_of(values):
            products.hidden_grad(values, weight, self.placement.hidden_grad, output, self.tiles)

    def weight_grad(self, destination: Destination) -> None:
        values, output = _realigned(self.values), _output(destination, unscale=self.unscale)
        hidden = self.placement.hidden[0]
        if isinstance(hidden, PackedHidden):
            hidden = PackedHidden(*map(_realigned, hidden))
        with on_device_of(values):
            extent = self.placement.weight_grad
            products.weight_grad(values, hidden, extent, output, self.tiles, destination.share_device)

    def bias_grad(self) -> Tensor:
        hidden, ones = self.placement.hidden[0], self.values.new_ones(self.values.shape[0], 16)
        hidden = gathered(ones, hidden.token) if isinstance(hidden, Gathered) else PackedHidden(ones)
        return _bias_grad(self._replace(placement=self.placement._replace(hidden=[hidden])), ones)


class PinnedValues(NamedTuple):
    """All the vocabulary rows at once, when only the pins have gradient."""

    pin_rows: Tensor  # [N, 1 + P], counted from this rank's first vocabulary row; -1 for none
    values: Tensor  # [N, 1 + P] fp32
    hidden: Tensor
    weight: Tensor

    def hidden_grad(self, destination: Destination) -> None:
        with on_device_of(self.values):
            products.pinned_hidden_grad(self.pin_rows, self.values, self.weight, _output(destination))

    def weight_grad(self, destination: Destination) -> None:
        with on_device_of(self.values):
            products.pinned_weight_grad(self.pin_rows, self.values, self.hidden, len(self.weight), _output(destination))

    def bias_grad(self) -> Tensor:
        ones = self.values.new_ones(self.values.shape[0], 1)
        return _bias_grad(self._replace(hidden=ones), ones)


def _bias_grad(values: StoredValues | PinnedValues, ones: Tensor) -> Tensor:
    """The bias is a weight whose input is 1. `values` has `ones` for its hidden states."""
    sums = ones.new_empty(len(values.weight), ones.shape[1], dtype=torch.float32)
    values.weight_grad(Destination(sums))
    return sums[:, 0]
