"""One call of the output layer, kept as its inputs, and how to hand those to the op as Megatron would."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from logitless.ops.core.wiring import WiredWeight


@dataclass
class HeadInputs:
    hidden: Tensor  # [s, b, H]; [s/tp, b, H] under sequence parallelism; logits when weight is None
    weight: Tensor | None  # [V/tp, H]
    group: Any  # None when the vocabulary is whole
    bias: Tensor | None = None
    sequence_parallel: bool = False
    reduce_hidden_grad: bool = True
    into_main_grad: bool = False
    defaults: dict[str, Any] = field(default_factory=dict)  # the options that `patch` was given

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of this rank's logits: [s, b, V/tp]."""
        s, b, width = self.hidden.shape
        s *= self.group.size() if self.sequence_parallel else 1
        return s, b, width if self.weight is None else len(self.weight)

    def arguments(self, scale: float, options: dict[str, Any]) -> dict[str, Any]:
        """The op's keywords for `scale` times these logits."""
        for name in ("bias", "group", "sequence_parallel"):
            if name in options:
                raise TypeError(f"{name} comes from the model's output layer; leave it out")
        options = self.defaults | options
        return options | {
            "hidden": self.hidden,
            "weight": self._wired_weight(),
            "bias": self.bias,
            "group": self.group,
            "sequence_parallel": self.sequence_parallel,
            "logit_scale": scale * options.get("logit_scale", 1.0),
        }

    def _wired_weight(self) -> WiredWeight:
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
