"""The seam for trainers that take logits from a model and turn them into log-probs themselves.

    with defer_logits(model):                    # one chunk, wrapped or bare, patched or not
        output = model(ids, positions, None)     # call the same object that you passed
    if isinstance(output, DeferredLogits):       # not on other pipeline stages, nor with a value head
        out = output.logprobs(labels, temperature=t, mask=m, entropy=True)   # LogProbs in [b, s]

`DeferredLogits` takes the place of the [b, s, V/tp] logits, in a tuple too. Code that reads it gets the real
logits, and a warning. Score it inside the block or after it, until the weights next change. Tensors are [b, s]
or [b, s, K], laid out like this rank's rows: shifted, packed and CP-split already, whole across TP. Every TP rank
must make the same calls.

The seam sees to TP, SP, muP, tied weights and `main_grad`. A head that is not plain runs for real, warns
once, and comes back in the same stand-in. Labels given to the model itself only feed its MTP heads, which
are fused and never see your options: the stand-in comes back all the same.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from logitless._hosts.logits import DeferredLogits
from logitless._hosts.replaced import replaced

from ._call import FusedMethod, to_deferred
from ._model import has_value_head, holds_head, language_model

__all__ = ["DeferredLogits", "defer_logits"]


@contextmanager
def defer_logits(model: nn.Module) -> Iterator[None]:
    """Within the block, `model(...)` returns a `DeferredLogits` where it would return logits or a loss."""
    lm = language_model(model)
    if not holds_head(lm) or has_value_head(lm):
        yield
        return

    def hand_over(module: nn.Module, args: Any, output: Any) -> Any:
        if type(output) in (tuple, list) and output:  # vision wrappers put the logits first
            return type(output)([hand_over(module, args, output[0]), *output[1:]])
        if isinstance(output, Tensor) and output.ndim == 3:
            return to_deferred(lm, output)
        return tree_map_only(DeferredLogits, lambda logits: to_deferred(lm, logits), output)

    fused = FusedMethod(lm, "forward", defer=True)
    with replaced(lm, "forward", fused), model.register_forward_hook(hand_over):
        yield
