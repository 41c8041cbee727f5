"""How the Megatron patch and the adapters tie the op into a trainer's own gradient handling."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class WeightAndGradSink:
    """Passed to the op in place of `weight`."""

    # None: `hidden` holds this rank's logits already, from a head that the kernels cannot reproduce.
    weight: Tensor | None
    # Called in backward. dW is added into the fp32 [V, H] tensor that it returns ...
    grad_buffer: Callable[[], Tensor] | None = None
    # ... and autograd gets what this returns instead.
    grad_placeholder: Callable[[], Tensor | None] | None = None
    # False: dH stays this rank's partial sum, for callers that reduce it themselves.
    reduce_hidden_grad: bool = True

    def buffer_for(self, weight: Tensor) -> Tensor | None:
        """`weight` is the saved one: FSDP may have freed or resized the tensor that this object holds."""
        buffer = None if self.grad_buffer is None else self.grad_buffer()
        if buffer is not None and not (
            buffer.dtype == torch.float32 and buffer.shape == weight.shape and buffer.is_contiguous()
        ):
            raise ValueError(
                f"the weight's gradient buffer is {buffer.dtype} {tuple(buffer.shape)}, "
                f"but must be contiguous torch.float32 {tuple(weight.shape)}"
            )
        return buffer

    def placeholder(self) -> Tensor | None:
        return self.grad_placeholder() if self.grad_placeholder else None
