"""Lines a Transformers batch up with the rows of the model's logits, and the results with the batch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from logitless import LogProbs
from logitless._result import map_fields

_TEXT_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "token_type_ids"}
_REFUSED = {
    "past_key_values": "pass whole sequences",
    "cache_params": "pass whole sequences",
    "logits_to_keep": "choose tokens with mask=",
    "shift_labels": "pass labels, lined up with input_ids",
}


class Batch:
    """Row t of the logits scores token `self.targets[b, t]` of the caller's batch."""

    def __init__(self, batch: Mapping[str, Any], options: dict[str, Any]) -> None:
        self.inputs, labels = _split(batch)
        attended: Any = self.inputs.get("attention_mask")
        padded = isinstance(attended, Tensor) and attended.ndim == 2
        attended = attended.to(labels.device).bool() if padded else torch.ones_like(labels, dtype=torch.bool)
        order = torch.arange(labels.shape[1], device=labels.device).expand_as(labels)
        if padded and self.inputs.keys() <= _TEXT_INPUTS:
            # With the padding moved to the right, any kind of position embedding sees the unpadded sequence.
            order = (~attended).argsort(dim=1, stable=True)
            self.inputs = {name: _take(value, order) for name, value in self.inputs.items()}
            attended = _take(attended, order)
        self.targets = order.roll(-1, 1)

        scored = attended & attended.roll(-1, 1)
        scored[:, -1:] = False
        positions = self.inputs.get("position_ids")
        if isinstance(positions, Tensor) and positions.ndim == 2:
            scored &= (positions.roll(-1, 1) > positions).to(labels.device)  # a packed sequence ends here
        self.labels = torch.where(scored, _take(labels, self.targets), options.get("ignore_index", -100))
        self.options = {name: self._line_up(name, value) for name, value in options.items()}

    def arguments(self, device: torch.device) -> dict[str, Any]:
        arguments = self.options | {"labels": self.labels}
        return {name: x.to(device) if isinstance(x, Tensor) else x for name, x in arguments.items()}

    def restore(self, result: LogProbs) -> LogProbs:
        rows = self.targets.argsort(dim=1)
        return map_fields(lambda x: _take(x, rows), result)

    def _line_up(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.numel() == 1:
            return value
        b, s = self.labels.shape
        if value.ndim < 2 or value.shape[0] not in (1, b) or value.shape[1] not in (1, s):
            raise ValueError(
                f"{name} has shape {list(value.shape)}. Line it up with input_ids, unshifted: [{b}, {s}], "
                f"or [{b}, 1] for one value a sample"
            )
        return _take(value.expand(b, s, *value.shape[2:]), self.targets)


def _split(batch: Mapping[str, Any]) -> tuple[dict[str, Any], Tensor]:
    """The model's inputs, and the tokens to score."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch is a {type(batch).__name__}. Pass a mapping, such as {{'input_ids': ids}}")
    inputs = {name: value for name, value in batch.items() if value is not None}
    for name in inputs.keys() & _REFUSED.keys():
        raise ValueError(f"batch holds {name!r}, which is not supported. Remove it and {_REFUSED[name]}")
    source = "labels" if "labels" in inputs else "input_ids"
    labels = inputs.pop("labels", inputs.get("input_ids"))
    if not isinstance(labels, Tensor) or labels.ndim != 2:
        got = f"has shape {list(labels.shape)}" if isinstance(labels, Tensor) else f"is {labels!r:.40}"
        raise ValueError(f"batch[{source!r}] {got}. Pass a [batch, sequence] tensor (return_tensors='pt')")
    for name in inputs.keys() & _TEXT_INPUTS:
        value = inputs[name]
        if name == "attention_mask" and getattr(value, "ndim", 4) == 4:  # a prepared mask, or a dict of them
            continue
        if value.shape[:2] != labels.shape:
            raise ValueError(
                f"batch[{name!r}] has shape {list(value.shape)} and batch[{source!r}] {list(labels.shape)}. "
                "Give them the same batch and sequence sizes, with labels unshifted"
            )
    return inputs, labels


def _take(x: Tensor, index: Tensor) -> Tensor:
    """x[b, index[b, t], ...]"""
    index = index.to(x.device).reshape(index.shape + (1,) * (x.ndim - 2))
    return x.gather(1, index.expand_as(x))
