"""Megatron-Core without logits. Megatron itself is imported only when a model is handed over."""

from ._forward import forward_logprobs, forward_teacher, forward_token_loss
from ._layout import TokenLayout
from ._patch import PatchReport, patch, unpatch
from ._seam import DeferredLogits, defer_logits

__all__ = [
    "DeferredLogits",
    "PatchReport",
    "TokenLayout",
    "defer_logits",
    "forward_logprobs",
    "forward_teacher",
    "forward_token_loss",
    "patch",
    "unpatch",
]
