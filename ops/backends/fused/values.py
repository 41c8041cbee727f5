"""The Triton backend's three forms of a slab, and their products."""

from typing import NamedTuple

import torch
from torch import Tensor

from ....kernels.backward import products
from ....kernels.backward.bands import BandPlan
from ....kernels.matmul.tiles import Tiles
from ....kernels.operands import as_operand
from ....kernels.packing import PackedHidden, Slots
from ...core.types import Destination
from .head import on_device_of


def _output(destination: Destination, unscale: Tensor | None = None) -> products.Output:
    out = destination.out
    write_to, add_to = (None, out) if destination.add else (out, None)
    return products.Output(write_to, add_to, destination.base, destination.scale, unscale, width=out.shape[1])


def _realigned(x: Tensor) -> Tensor:
    """The one-pass loss saves a slab, and a hook that offloads saved tensors may drop their rows' padding."""
    return as_operand(x, x.dtype)


class DenseValues(NamedTuple):
    values: Tensor  # [slots, vocabulary rows], in the operands' dtype
    unscale: Tensor | None
    slots: Slots
    hidden: PackedHidden
    weight: Tensor
    tiles: Tiles

    def hidden_grad(self, destination: Destination) -> None:
        values, weight = _realigned(self.values), _realigned(self.weight)
        with on_device_of(values):
            products.hidden_grad(values, weight, self.slots, _output(destination, self.unscale), self.tiles)

    def weight_grad(self, destination: Destination) -> None:
        values, output = _realigned(self.values), _output(destination, self.unscale)
        unpacked = None if self.hidden.unpacked is None else _realigned(self.hidden.unpacked)
        hidden = self.hidden._replace(packed=_realigned(self.hidden.packed), unpacked=unpacked)
        with on_device_of(values):
            products.weight_grad(values, hidden, self.slots, output, self.tiles, destination.share_device)

    def bias_grad(self) -> Tensor:
        ones = self.values.new_ones(self.hidden.packed.shape[0], 16)
        return _bias_grad(self._replace(hidden=PackedHidden(ones)), ones)


class BandedValues(NamedTuple):
    """A slab of the sparse backward, whose bands each have their own live tokens."""

    values: Tensor
    unscale: Tensor | None
    plan: BandPlan  # the slab's part of it
    arena: Tensor
    weight: Tensor
    tiles: Tiles

    def hidden_grad(self, destination: Destination) -> None:
        assert destination.add
        output = _output(destination, self.unscale)
        with on_device_of(self.values):
            for work_list, tokens in zip(self.plan.hidden_grad, self.plan.token, strict=True):
                products.band_hidden_grad(self.values, self.weight, work_list, tokens, output, self.tiles)

    def weight_grad(self, destination: Destination) -> None:
        hidden, output = PackedHidden(self.arena), _output(destination, self.unscale)
        with on_device_of(self.values):
            products.weight_grad(
                self.values, hidden, self.plan.weight_grad, output, self.tiles, destination.share_device
            )

    def bias_grad(self) -> Tensor:
        ones = self.values.new_ones(self.arena.shape[0], 16)
        return _bias_grad(self._replace(arena=ones), ones)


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


def _bias_grad(values: DenseValues | BandedValues | PinnedValues, ones: Tensor) -> Tensor:
    """The bias is a weight whose input is 1. `values` has `ones` for its hidden states."""
    sums = ones.new_empty(len(values.weight), ones.shape[1], dtype=torch.float32)
    values.weight_grad(Destination(sums))
    return sums[:, 0]
