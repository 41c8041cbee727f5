"""Transformers' causal LMs without logits: their own loss by `patch`, and log-probs by `causal_lm_logprobs`."""

from logitless._hosts.options import PatchReport

from ._logprobs import causal_lm_logprobs, causal_lm_teacher, causal_lm_token_loss
from ._patch import patch, unpatch

__all__ = ["PatchReport", "causal_lm_logprobs", "causal_lm_teacher", "causal_lm_token_loss", "patch", "unpatch"]
