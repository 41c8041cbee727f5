"""The Trainer's label smoothing in one pass.

Its own code is right on a stand-in, but asks two questions and scores ignored tokens too. The same loss as one
`cross_entropy` takes three matmuls.
"""

import functools
from typing import Any

from torch import Tensor, nn
from transformers import trainer_pt_utils

from logitless._hosts.logits import DeferredLogits
from logitless._hosts.replaced import origin


def fuse_label_smoother() -> None:
    """`LabelSmoother` now scores a stand-in. With real logits, or arguments that we do not know, it runs as before."""
    stock = trainer_pt_utils.LabelSmoother.__call__
    if origin(stock) != f"{trainer_pt_utils.__name__}.__call__":  # ours already, or someone else's
        return

    @functools.wraps(stock)
    def smooth(self: Any, model_output: Any, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        logits = model_output["logits"] if isinstance(model_output, dict) else model_output[0]
        if not isinstance(logits, DeferredLogits):
            return stock(self, model_output, labels, *args, **kwargs)
        vocab_size = logits._virtual.values.head.defaults.get("vocab_size")
        is_known = len(args) <= 2 and kwargs.keys() <= {"shift_labels", "num_items_in_batch"}
        if logits.computed or not is_known or labels.shape != logits.shape[:-1]:
            logits = logits.materialize() if logits.computed else logits
            return stock(self, {"logits": logits[..., :vocab_size]}, labels, *args, **kwargs)
        return _smoothed_loss(self, logits[..., :vocab_size], labels, *args, **kwargs)

    trainer_pt_utils.LabelSmoother.__call__ = smooth


def _smoothed_loss(
    smoother: Any, logits: Tensor, labels: Tensor, shift_labels: bool = False, num_items_in_batch: Any = None
) -> Tensor:
    if shift_labels:
        labels = nn.functional.pad(labels[..., 1:], (0, 1), value=smoother.ignore_index)
    loss = nn.functional.cross_entropy(
        logits.float().flatten(0, -2),
        labels.to(logits.device).flatten(),
        ignore_index=smoother.ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
        label_smoothing=smoother.epsilon,
    )
    if num_items_in_batch is None:
        return loss
    return loss / (num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch)
