"""The Triton backend: lays the op's tensors out for the kernels.

`backward` sizes the slabs and fills them, in the `layouts` of the exact and the sparse backward. `kept` makes a slab
from logits that forward has kept, and `joined` one from those of several chunks. `values` multiplies them out.
"""

from .backward import band_tokens, slabs
from .forward import both_heads, kl_sums, shard_stats, token_stats
from .joined import joined_slab
from .logit_grad import logit_grad

__all__ = ["band_tokens", "both_heads", "joined_slab", "kl_sums", "logit_grad", "shard_stats", "slabs", "token_stats"]
