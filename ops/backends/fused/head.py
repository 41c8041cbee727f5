"""An output layer in the form that the kernels take."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....kernels.matmul.tiles import Tiles, target_of, tiles_for
from ....kernels.operands import aligned, as_operand
from ....kernels.packing import Slots, assign_slots
from ....kernels.transform import Transform, compensation_for, transform_of_rows
from ...core.types import Inputs, Options


def on_device_of(x: Tensor) -> Any:
    """Triton launches on the current device, and needs a CUDA context, which a new thread may not have yet."""
    if x.is_cuda:
        index = x.get_device()
        if torch._C._cuda_getDevice() != index:
            return torch.cuda.device(index)
        torch._C._cuda_setDevice(index)
    return contextlib.nullcontext()


class Head(NamedTuple):
    """All that a kernel needs in order to make logits."""

    hidden: Tensor
    weight: Tensor
    transform: Transform
    tiles: Tiles

    def rows(self, vocab_rows: slice) -> "Head":
        return Head(self.hidden, self.weight[vocab_rows], transform_of_rows(self.transform, vocab_rows), self.tiles)


def tiles_of(device: torch.device, options: Options) -> Tiles:
    return tiles_for(target_of(device), options.dtype, options.tf32)


def head_of(inputs: Inputs, options: Options) -> Head:
    assert inputs.weight is not None
    hidden = as_operand(inputs.hidden.detach(), options.dtype)
    weight = as_operand(inputs.weight.detach()[: options.real_rows], options.dtype)
    tiles = tiles_of(hidden.device, options)
    transform = Transform(
        compensation=compensation_for(tiles, hidden.shape[1]),
        bias=None if inputs.bias is None else aligned(inputs.bias.detach().float()),
        round_like=None if options.logit_dtype is None else hidden.new_empty(1, dtype=options.logit_dtype),
        scale=None if options.logit_scale == 1 else options.logit_scale,
        softcap=options.softcap,
    )
    return Head(hidden, weight, transform, tiles)


def slots_for(inputs: Inputs, options: Options, live: Tensor | None = None) -> Slots:
    """For the scored tokens, or those of them that are `live`."""
    labels, inv_temperature = inputs.labels, inputs.inv_temperature
    return assign_slots(labels, inv_temperature, options.ignore_index, options.first_id, options.vocab_size, live)
