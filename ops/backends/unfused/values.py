"""The plain-PyTorch backend's two forms of a slab, and their products."""

from typing import NamedTuple

import torch
from torch import Tensor

from ....kernels.constants import runs
from ...core.types import Destination
from . import blocks


def _write(destination: Destination, rows: slice | Tensor, columns: slice, product: Tensor) -> None:
    out = destination.out
    if destination.base is not None:
        product = product + destination.base[rows, columns]
    if destination.scale is not None:
        product = product * destination.scale
    out[rows, columns] = (out[rows, columns] + product if destination.add else product).to(out.dtype)


class DenseValues(NamedTuple):
    values: Tensor  # [len(tokens), vocabulary rows] fp32
    tokens: Tensor
    vocab_rows: slice
    hidden: Tensor
    weight: Tensor | None
    dtype: torch.dtype

    def hidden_grad(self, destination: Destination) -> None:
        for block in runs(len(self.tokens), blocks.BLOCK_TOKENS):
            if self.weight is None:
                _write(destination, self.tokens[block], self.vocab_rows, self.values[block])
                continue
            weight = self.weight[self.vocab_rows]
            total = self.values.new_zeros(block.stop - block.start, weight.shape[1])
            for rows in runs(len(weight), blocks.BLOCK_ROWS):
                total += blocks.matmul(self.values[block, rows], weight[rows].to(self.dtype))
            _write(destination, self.tokens[block], slice(None), total)

    def weight_grad(self, destination: Destination) -> None:
        for rows in runs(self.values.shape[1], blocks.BLOCK_ROWS):
            for k in runs(self.hidden.shape[1], blocks.BLOCK_HIDDEN):
                total = self.values.new_zeros(rows.stop - rows.start, k.stop - k.start)
                for block in runs(len(self.tokens), blocks.BLOCK_TOKENS):
                    total += blocks.matmul(
                        self.values[block, rows].T, self.hidden[self.tokens[block], k].to(self.dtype)
                    )
                _write(destination, rows, k, total)

    def bias_grad(self) -> Tensor:
        return self.values.sum(0)


class PinnedValues(NamedTuple):
    """A run of vocabulary rows when only the pins have gradient. The three lists have an entry for each pin."""

    values: Tensor
    tokens: Tensor
    rows: Tensor  # counted from the first of `weight`
    hidden: Tensor
    weight: Tensor
    dtype: torch.dtype

    def _sum_into(self, count: int, targets: Tensor, matrix: Tensor, sources: Tensor) -> Tensor:
        total = self.values.new_zeros(count, matrix.shape[1])
        for pins in runs(len(self.values), blocks.BLOCK_TOKENS):
            terms = self.values[pins, None] * matrix[sources[pins]].to(self.dtype)
            # On a GPU this sorts the targets, and so adds in a fixed order. index_add_ does that only on the CPU.
            if total.is_cpu:
                total.index_add_(0, targets[pins], terms)
            else:
                total.index_put_((targets[pins],), terms, accumulate=True)
        return total

    def hidden_grad(self, destination: Destination) -> None:
        tokens, places = self.tokens.unique_consecutive(return_inverse=True)
        _write(destination, tokens, slice(None), self._sum_into(len(tokens), places, self.weight, self.rows))

    def weight_grad(self, destination: Destination) -> None:
        total = self._sum_into(len(self.weight), self.rows, self.hidden, self.tokens)
        _write(destination, slice(None), slice(None), total)

    def bias_grad(self) -> Tensor:
        ones = self.values.new_ones(1, 1).expand(len(self.hidden), 1)
        return self._sum_into(len(self.weight), self.rows, ones, self.tokens)[:, 0]
