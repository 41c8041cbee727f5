"""Log-probabilities, entropy and their gradients from hidden states, without the logits."""

from ._defer import defer_logits
from .ops.logprobs import linear_logprobs
from .ops.result import LogProbs
from .ops.teacher import Teacher
from .ops.token_loss import linear_token_loss
from .ops.warn import FallbackWarning

__version__ = "0.2.0"
__all__ = ["FallbackWarning", "LogProbs", "Teacher", "defer_logits", "linear_logprobs", "linear_token_loss"]
