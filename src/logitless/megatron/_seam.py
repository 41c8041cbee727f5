"""The way in for a trainer that takes logits from a model and turns them into log-probs itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from logitless._hosts.logits import DeferredLogits
from logitless._hosts.per_thread import current, redirected
from logitless.ops.warn import warn_fallback

from ._call import FusedMethod, to_deferred
from ._model import find_language_model, has_value_head, holds_head

__all__ = ["DeferredLogits", "defer_logits"]


@contextmanager
def defer_logits(model: nn.Module) -> Iterator[None]:
    """Within the block, and in this thread, `model(...)` returns a `DeferredLogits` in place of its logits.

        with defer_logits(model):                 # one chunk, wrapped or bare, patched or not
            output = model(ids, positions, None)  # call the same object that you passed
        if isinstance(output, DeferredLogits):    # not on other pipeline stages, nor with a value head
            out = output.logprobs(labels, temperature=t, mask=m)  # LogProbs in [b, s]

    Score it inside the block or after it, until the weights next change. A head that cannot be fused runs for real,
    warns once, and comes back in the same type. Labels given to the model itself only feed its MTP heads.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass the one chunk that the block calls")
    try:
        lm, unknown_wrapper = find_language_model(model)
    except TypeError:
        warn_fallback(
            f"logitless leaves this {type(model).__name__} its logits: it holds no single Megatron language model"
        )
        lm = unknown_wrapper = None
    if not holds_head(lm) or has_value_head(lm):
        yield
        return

    def hand_over(output: Any) -> Any:
        if type(output) in (tuple, list) and output:  # vision wrappers put the logits first
            return type(output)([hand_over(output[0]), *output[1:]])
        if isinstance(output, Tensor) and output.ndim == 3:
            return to_deferred(lm, output)
        return tree_map_only(DeferredLogits, lambda logits: to_deferred(lm, logits), output)

    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        return hand_over(output) if current(lm.forward) is forward else output

    forward = FusedMethod(lm, "forward", defer=True, unknown_wrapper=unknown_wrapper)
    with redirected(lm, "forward", forward), model.register_forward_hook(hook):
        yield
