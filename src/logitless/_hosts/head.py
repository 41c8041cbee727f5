"""One call of a model's head (its output layer), kept as its inputs, and how those reach the op."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from logitless import LogProbs, Teacher
from logitless.ops.grad_sink import WeightAndGradSink
from logitless.ops.logprobs import logprobs_with_sink
from logitless.ops.token_loss import token_loss_with_sink

from .transform import Transform


@dataclass(frozen=True)
class HeadInputs:
    hidden: Tensor  # [..., H]; the logits themselves when weight is None
    weight: Tensor | None  # [V, H], or this rank's rows of it
    bias: Tensor | None = None
    group: Any = None  # the vocab-parallel group; None when the vocabulary is whole
    sequence_parallel: bool = False  # whether hidden is split along dim 0 over the group
    gathered: bool = False  # whether the real layer would gather its logits over the group
    defaults: dict[str, Any] = field(default_factory=dict)  # options of the op that a call may override

    @property
    def tensors(self) -> dict[str, Tensor]:
        named = {"hidden": self.hidden, "weight": self.weight, "bias": self.bias}
        return {name: x for name, x in named.items() if x is not None}

    @property
    def logits_shape(self) -> tuple[int, ...]:
        shape = list(self.hidden.shape)
        if self.weight is not None:
            shape[-1] = len(self.weight) * (self.group.size() if self.gathered else 1)
        if self.sequence_parallel:
            shape[0] *= self.group.size()
        return tuple(shape)

    def detached(self) -> "HeadInputs":
        constants: Any = {name: x.detach() for name, x in self.tensors.items()}
        return replace(self, **constants)

    def weight_and_sink(self) -> WeightAndGradSink:
        """A host with its own gradient handling overrides this."""
        return WeightAndGradSink(self.weight)


@dataclass(frozen=True)
class Scorer:
    """Calls the op on a head's inputs. The caller's tensors, in and out, are laid out like the model's logits."""

    inputs: HeadInputs
    transform: Transform = Transform()
    transposed: bool = False  # whether the model has swapped the first two dimensions since the head
    moved_to: torch.device | None = None  # where the model has sent its logits since the head, as under a device_map

    def logprobs(self, labels: Tensor | None, options: dict[str, Any]) -> LogProbs:
        return self._to_caller(logprobs_with_sink(**self._arguments(labels, options)))

    def token_loss(
        self, labels: Tensor | None, loss_fn: Callable[..., Tensor], per_token: tuple, options: dict[str, Any]
    ) -> tuple[Tensor, LogProbs]:
        arguments = self._arguments(labels, options)
        hidden, weight, head_labels = (arguments.pop(name) for name in ("hidden", "weight", "labels"))
        rest = [self._to_head(f"per_token[{i}]", x, "...", broadcasts=True) for i, x in enumerate(per_token)]
        loss, out = token_loss_with_sink(hidden, weight, head_labels, loss_fn, *rest, **arguments)
        return loss.to(self.moved_to), self._to_caller(out)

    def as_teacher(self, dtype: torch.dtype) -> Teacher:
        """`dtype` is the one in which the head multiplies."""
        tensors: Any = {name: x.detach().to(dtype) for name, x in self.inputs.tensors.items()}
        if self.transposed:
            tensors["hidden"] = tensors["hidden"].transpose(0, 1)
        return Teacher(**tensors, **self.transform.before({}))

    def _arguments(self, labels: Tensor | None, options: dict[str, Any]) -> dict[str, Any]:
        inputs = self.inputs
        from_head = {"bias": inputs.bias, "group": inputs.group, "sequence_parallel": inputs.sequence_parallel}
        for name in from_head.keys() & options.keys():
            raise TypeError(f"{name} comes from the model's output layer; leave it out")
        arguments = self.transform.before(inputs.defaults | options) | from_head
        arguments |= {"hidden": inputs.hidden, "weight": inputs.weight_and_sink()}
        arguments["labels"] = self._to_head("labels", labels)
        for name in ("temperature", "mask"):
            if isinstance(value := options.get(name), Tensor) and value.numel() != 1:
                arguments[name] = self._to_head(name, value, broadcasts=True)
        for name in ("score_ids", "support_ids"):
            if options.get(name) is not None:
                arguments[name] = self._to_head(name, options[name], "K")
        if self.transposed and isinstance(teacher := options.get("teacher"), Teacher):
            arguments["teacher"] = replace(teacher, hidden=teacher.hidden.transpose(0, 1))
        return arguments

    def _to_head(self, name: str, value: Any, trailing: str = "", broadcasts: bool = False) -> Tensor:
        """A per-token tensor in the head's layout. It is checked here, so that errors speak the caller's layout.

        `trailing` is what may follow the tokens' dimensions: nothing, one dimension ("K") or any number ("...").
        """
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}; pass a [batch, sequence] tensor")
        tokens = list(self.inputs.logits_shape[:-1])
        if self.transposed:
            tokens[0], tokens[1] = tokens[1], tokens[0]
        extra = value.ndim - len(tokens)
        fits = extra >= 0 if trailing == "..." else extra == len(trailing)
        if not fits or any(n != m and not (broadcasts and n == 1) for n, m in zip(value.shape, tokens, strict=False)):
            shape = ", ".join(map(str, [*tokens, trailing] if trailing else tokens))
            per_sample = f", or as [{tokens[0]}, 1] for one value a sample" if broadcasts else ""
            raise ValueError(
                f"{name} has shape {list(value.shape)}; lay it out like the tokens that reach this rank's "
                f"output layer, [{shape}]{per_sample}"
            )
        if value.device == self.moved_to:
            value = value.to(self.inputs.hidden.device)
        return value.transpose(0, 1) if self.transposed else value

    def _to_caller(self, out: LogProbs) -> LogProbs:
        if self.moved_to is not None:
            out = tree_map_only(Tensor, lambda x: x.to(self.moved_to), out)
        return tree_map_only(Tensor, lambda x: x.transpose(0, 1).contiguous(), out) if self.transposed else out
