"""Megatron-Core without logits. Megatron itself is imported only when a model is handed over."""

from ._forward import forward_logprobs, forward_token_loss
from ._layout import TokenLayout
from ._patch import PatchReport, patch, unpatch

__all__ = ["PatchReport", "TokenLayout", "forward_logprobs", "forward_token_loss", "patch", "unpatch"]
