"""Transformers' causal LMs without logits: their own loss by `patch`, and log-probs by `causal_lm_logprobs`."""

from ._logprobs import causal_lm_logprobs, causal_lm_teacher
from ._patch import patch, unpatch

__all__ = ["causal_lm_logprobs", "causal_lm_teacher", "patch", "unpatch"]
