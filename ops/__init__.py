"""Log-probabilities, entropy and their gradients from hidden states, without the logits."""

from pathlib import Path as _Path

if _Path(__file__).parent.name == "ops":
    # An editable install does not find `kernels`, which has no __init__.py so as to shadow no other package.
    __path__.append(str(_Path(__file__).parents[1]))

from ._logprobs import linear_logprobs
from ._result import LogProbs
from ._token_loss import linear_token_loss

__all__ = ["LogProbs", "linear_logprobs", "linear_token_loss"]
