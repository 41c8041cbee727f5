"""Keeps a policy's log-prob pass and its training pass on the same arithmetic.

The op keeps logits in fp32, where a trainer's own code rounds them to the model's dtype. If one pass went each way,
on-policy ratios would be off by a few percent, and be clipped. So once a pass has needed the logits, the later ones
run the trainer's own code too. Only the training steps that follow a fused log-prob pass keep their log-probs fused,
even if they make logits for another reader.
"""

import torch
from torch import Tensor

from logitless._hosts.logits import DeferredLogits
from logitless.ops.warn import warn_fallback


class Passes:
    """One for each policy. A pass without gradients counts as a log-prob pass."""

    def __init__(self, trainer: str) -> None:
        self.trainer = trainer
        self._needs_logits = False
        self._old_are_fused = False  # whether the op scored the latest log-prob pass

    def need_logits(self, reason: str) -> None:
        """Call it before a pass whose logits something will read."""
        warn_fallback(f"logitless leaves {self.trainer} its full logits: {reason}")
        self._needs_logits = True

    def defers(self, obstacle: str | None = None) -> bool:
        """Whether this pass should defer its logits. `obstacle` is why the op cannot give its log-probs."""
        if obstacle:
            self.need_logits(obstacle)
        if obstacle or self._needs_logits and not torch.is_grad_enabled():
            self._old_are_fused = False
        return self._old_are_fused or not self._needs_logits

    def to_score(self, logits: Tensor, obstacle: str | None = None) -> DeferredLogits | None:
        """The stand-in to score for a pass that deferred its logits. None: the trainer's code gets `real(logits)`."""
        self.note_reads(logits)
        if obstacle and not self.defers(obstacle):
            return None
        if not _is_real(logits):
            assert isinstance(logits, DeferredLogits)
            self._old_are_fused |= not torch.is_grad_enabled()
            return logits
        return logits if self.defers() and isinstance(logits, DeferredLogits) and logits.fused else None

    def note_reads(self, logits: Tensor) -> None:
        """Call it after any code that may have read the stand-in, which has then given the warning."""
        self._needs_logits |= _is_real(logits)


def real(logits: Tensor) -> Tensor:
    return logits.materialize() if isinstance(logits, DeferredLogits) else logits


def _is_real(logits: Tensor) -> bool:
    return not isinstance(logits, DeferredLogits) or logits.computed
