"""Answers the accuracy metric of Megatron's MTP heads from the op's top token, so that it needs no logits."""

from typing import Any

from torch import Tensor


def answer_from_predictions(
    predictions: Tensor, width: int, rank: int, name: str, operands: tuple, kwargs: dict[str, Any]
) -> Any:
    """A `DeferredLogits.shortcut`, given the [s, b] most probable ids and this rank's share of the vocabulary."""
    if (operands, kwargs) != ((), {"dim": -1}):
        return None
    if name == "argmax":
        return predictions
    if name == "max":
        # The metric of 0.19 and 0.20 compares these values only to find the rank with the prediction.
        return (predictions // width == rank).float(), predictions % width
    return None
