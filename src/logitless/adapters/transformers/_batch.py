"""Lines a Transformers batch up with the rows of the model's logits, and the results with the batch."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from logitless import LogProbs, Teacher
from logitless.ops.teacher import check_unchanged

_SKIPPED = -100  # Transformers' own mark, whatever ignore_index is
_TEXT_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "token_type_ids"}
# These tell the model where each token is, and may reach its layers through **kwargs.
_PLACING_INPUTS = {"position_ids", "cache_position", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"}
_PADS_ON_THE_LEFT = {"cpmant"}  # it ignores attention_mask, and takes the padding to come first
FORCED_INPUTS = {"use_cache": False, "return_dict": True}
_REFUSED = {
    "past_key_values": "pass whole sequences",
    "cache_params": "pass whole sequences",
    "logits_to_keep": "choose tokens with mask=",
    "shift_labels": "pass labels, lined up with input_ids",
}


class Batch:
    """Row t of the logits follows token `sources[b, t]` of the caller's batch, and scores token `targets[b, t]`."""

    def __init__(self, lm: Any, batch: Mapping[str, Any], options: dict[str, Any]) -> None:
        self.inputs, labels = _split(batch)
        attended: Any = self.inputs.get("attention_mask")
        padded = isinstance(attended, Tensor) and attended.ndim == 2
        attended = attended.to(labels.device).bool() if padded else torch.ones_like(labels, dtype=torch.bool)
        # With the padding moved to the right, each token but the last predicts its neighbour.
        order = (~attended).argsort(dim=1, stable=True)
        self.targets, scored = order.roll(-1, 1), _take(attended, order).roll(-1, 1)
        scored[:, -1:] = False
        self.sources = order
        self.moved_padding = padded and _padding_can_move(lm, self.inputs)
        if self.moved_padding:  # any position embedding then sees the bare sequence
            self.inputs |= {name: _take(self.inputs[name], order) for name in self.inputs.keys() & _TEXT_INPUTS}
        else:
            back = order.argsort(dim=1)
            self.sources, self.targets, scored = (_take(x, back) for x in (order, self.targets, scored))
        if (positions := _text_positions(self.inputs.get("position_ids"), labels)) is not None:
            scored &= _take(positions, self.targets) > positions  # else a packed sequence ends here
        labels = _take(labels, self.targets)
        self.labels = torch.where(scored & (labels != _SKIPPED), labels, options.get("ignore_index", _SKIPPED))
        self.options = {name: self.line_up(name, value) for name, value in options.items()}

    def arguments(self, device: torch.device) -> dict[str, Any]:
        arguments = self.options | {"labels": self.labels}
        return {name: _to(device, value) for name, value in arguments.items()}

    def restore(self, result: LogProbs) -> LogProbs:
        rows = self.targets.argsort(dim=1)
        return tree_map_only(Tensor, lambda x: _take(x, rows), result)

    def restore_teacher(self, teacher: Teacher) -> Teacher:
        return replace(teacher, hidden=_take(teacher.hidden, self.sources.argsort(dim=1)))

    def restore_outputs(self, outputs: Any) -> Any:
        """The model's output without its logits, with the padding back where the batch has it."""
        places = self.sources.argsort(dim=1)
        undo = {
            "hidden_states": lambda x: _take(x, places),
            "attentions": lambda x: _take(_take(x.movedim(2, 1), places).movedim(3, 1), places).permute(0, 3, 2, 1),
            "router_logits": lambda x: _take(x.reshape(*places.shape, -1), places).view(x.shape),
        }
        fields = {name: x for name, x in outputs.items() if name != "logits"}
        if self.moved_padding:
            fields |= {name: tree_map_only(Tensor, undo[name], fields[name]) for name in fields.keys() & undo.keys()}
        return type(outputs)(**fields)

    def check_rows(self, logits: Tensor) -> None:
        if logits.shape[:-1] != self.labels.shape:
            raise ValueError(
                f"model returned logits of shape {list(logits.shape)} for a batch of {list(self.labels.shape)} "
                "tokens. Use a model that gives one row of logits a token; prompt tuning, for one, adds rows"
            )

    def line_up(self, name: str, value: Any) -> Any:
        b, s = self.labels.shape
        if isinstance(value, Teacher) and isinstance(value.hidden, Tensor):
            if value.hidden.shape[:-1] != (b, s):
                raise ValueError(
                    f"teacher.hidden has shape {list(value.hidden.shape)}. Give it one state for each of input_ids, "
                    f"[{b}, {s}, H], as causal_lm_teacher does for the same batch"
                )
            return replace(value, hidden=_take(value.hidden, self.sources))
        if name.startswith("per_token") and not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}. Pass a [batch, sequence] tensor")
        if not isinstance(value, Tensor) or value.numel() == 1:
            return value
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
    inputs = {name: value for name, value in batch.items() if value is not None and name not in FORCED_INPUTS}
    inputs.pop("num_items_in_batch", None)  # only the model's loss reads it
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


def _padding_can_move(lm: Any, inputs: dict[str, Any]) -> bool:
    """Not if the model reads another tensor, which may be lined up with the tokens. Flags and unread keys are inert."""
    if lm.config.model_type in _PADS_ON_THE_LEFT:
        return False
    others = inputs.keys() - _TEXT_INPUTS
    tensors = {name for name in others if any(isinstance(x, Tensor) for x in tree_leaves(inputs[name]))}
    if not tensors or tensors & _PLACING_INPUTS:
        return not tensors
    parts = (type(module) for module in lm.modules() if isinstance(module, PreTrainedModel))
    return not any(tensors & inspect.signature(part.forward).parameters.keys() for part in parts)


def _text_positions(positions: Any, labels: Tensor) -> Tensor | None:
    """Multimodal positions are [3, b, s], which tell nothing of packing, or [4, b, s] with the text's first."""
    if not isinstance(positions, Tensor) or positions.ndim > 2 and len(positions) != 4:
        return None
    return (positions[0] if positions.ndim > 2 else positions).to(labels.device).expand_as(labels)


def _to(device: torch.device, value: Any) -> Any:
    if isinstance(value, Teacher):
        if value.weight.device != device:  # the op will see only a copy
            check_unchanged(value)
        return replace(value, **{name: _to(device, field) for name, field in vars(value).items()})
    return value.to(device) if isinstance(value, Tensor) else value


def _take(x: Tensor, index: Tensor) -> Tensor:
    """x[b, index[b, t], ...]"""
    index = index.to(x.device).reshape(index.shape + (1,) * (x.ndim - 2))
    return x.gather(1, index.expand_as(x))
