"""verl's FSDP and Megatron engines without logits. Importing this module turns it on:

actor_rollout_ref.model.external_lib=logitless.adapters.verl
"""

from ._activation import activate
from ._cross_entropy import linear_cross_entropy

__all__ = ["linear_cross_entropy"]

activate()
