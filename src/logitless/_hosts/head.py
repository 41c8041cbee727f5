"""One call of a model's head (its output layer), kept as its inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from logitless.ops.grad_sink import WeightAndGradSink

_TENSORS = ("hidden", "weight", "bias", "adapter_hidden", "adapter_weight")


@dataclass(frozen=True, eq=False)
class HeadInputs:
    hidden: Tensor  # [..., H]; the logits themselves when weight is None
    weight: Tensor | None  # [V, H], this rank's rows of it, or a DTensor that is sharded by rows
    bias: Tensor | None = None
    adapter_hidden: Tensor | None = None  # these two are the op's `low_rank`
    adapter_weight: Tensor | None = None
    group: Any = None  # the vocab-parallel group; None when the weight is whole or a DTensor
    sequence_parallel: bool = False  # whether hidden is split along dim 0 over the group
    gathered: bool = False  # whether the real layer would gather its logits over the group
    fsdp_weight: Tensor | None = None  # under FSDP `weight` is a copy of this, which is freed until backward
    defaults: dict[str, Any] = field(default_factory=dict)  # options of the op that a call may override

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name in _TENSORS if (x := getattr(self, name)) is not None}

    @property
    def logits_shape(self) -> tuple[int, ...]:
        shape = list(self.hidden.shape)
        if self.weight is not None:
            shape[-1] = self.weight.shape[0] * (self.group.size() if self.gathered else 1)
        if self.sequence_parallel:
            shape[0] *= self.group.size()
        return tuple(shape)

    @property
    def mesh(self) -> Any:
        """The device mesh of a tensor-parallel head whose weight is a DTensor, or else None."""
        return getattr(self.weight, "device_mesh", None)

    def map(self, function: Callable[[Tensor], Tensor]) -> "HeadInputs":
        changed: Any = {name: function(x) for name, x in self.tensors.items()}
        return replace(self, **changed)

    def with_tokens(self, pick: Callable[[Tensor], Tensor]) -> "HeadInputs":
        """The same head on other tokens, which `pick` takes from flat states."""
        head = self.with_whole_sequence()
        states = {name: x for name, x in head.tensors.items() if name.endswith("hidden")}
        picked: Any = {name: pick(x.reshape(-1, x.shape[-1])) for name, x in states.items()}
        return replace(head, **picked)

    # A host with its own parallelism and gradient handling overrides the rest.

    def aliased(self) -> "HeadInputs":
        """The same inputs, as tensors whose gradients can be taken without running anyone's hooks."""
        return self.map(lambda x: x.view_as(x))

    def with_whole_sequence(self) -> "HeadInputs":
        """The same head without sequence parallelism."""
        return self

    def with_adapter(self, adapter: "HeadInputs", scale: float) -> "HeadInputs | None":
        """The head whose logits are these plus `scale` times the adapter's, or None if the op has no such call."""
        if adapter.bias is not None or self.adapter_weight is not None or adapter.adapter_weight is not None:
            return None
        if adapter.group is not self.group or adapter.gathered != self.gathered or adapter.mesh != self.mesh:
            return None
        if adapter.sequence_parallel != self.sequence_parallel:
            return None
        return replace(self, adapter_hidden=adapter.hidden * scale, adapter_weight=adapter.weight)

    def weight_and_sink(self) -> WeightAndGradSink:
        return WeightAndGradSink(self.weight)
