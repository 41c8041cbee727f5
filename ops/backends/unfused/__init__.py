"""The plain-PyTorch backend: the kernels' twin, for any device. It works on one block of logits at a time."""

from ...core.logit_grad import logit_grad
from .backward import band_tokens, joined_slab, slabs
from .forward import both_heads, kl_sums, shard_stats, token_stats

__all__ = ["band_tokens", "both_heads", "joined_slab", "kl_sums", "logit_grad", "shard_stats", "slabs", "token_stats"]
