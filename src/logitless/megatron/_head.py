"""The inputs of Megatron's output layer, wired so that their gradients go where Megatron would put them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from logitless._hosts.head import HeadInputs
from logitless.ops.core.wiring import WiredWeight


@dataclass(frozen=True)
class MegatronHead(HeadInputs):
    """`hidden` is [s, b, H], or [s/tp, b, H] under sequence parallelism."""

    reduce_hidden_grad: bool = True
    into_main_grad: bool = False

    def wired_weight(self) -> WiredWeight:
        if self.into_main_grad and hasattr(self.weight, "main_grad"):
            target = _MainGrad(self.weight)
            return WiredWeight(self.weight, target.buffer, target.finish, self.reduce_hidden_grad)
        return WiredWeight(self.weight, reduce_hidden_grad=self.reduce_hidden_grad)


class _MainGrad:
    """gradient_accumulation_fusion: dW goes straight into `weight.main_grad`."""

    def __init__(self, weight: Any) -> None:
        self.weight = weight
        self.scratch: Tensor | None = None

    def buffer(self) -> Tensor:
        main_grad = self.weight.main_grad
        if main_grad.dtype == torch.float32:
            return main_grad
        self.scratch = torch.zeros_like(main_grad, dtype=torch.float32)
        return self.scratch

    def finish(self) -> Any:
        weight = self.weight
        if self.scratch is not None:
            weight.main_grad.add_(self.scratch)
            self.scratch = None
        if not hasattr(weight, "grad_added_to_main_grad"):  # no DDP
            return None
        # DDP's hook wants a gradient. A ZeroTensor has no memory and can be added to any other gradient, so the
        # flag that tells DDP to drop the gradient stays unset, and a tied embedding keeps its share.
        return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)
