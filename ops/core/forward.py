"""The forward pass: reduce this rank's vocabulary rows to per-token sums, gather those of all ranks, merge them."""

from typing import Any

from ...kernels.backlog import compiling_together
from ..backends.choice import get_backend
from .collectives import gather_ranks
from .merge import empty_outputs, merge_ranks
from .teacher_forward import teacher_forward
from .types import Inputs, Options, Outputs


@compiling_together()
def forward(inputs: Inputs, options: Options, keep: bool = False) -> tuple[Outputs, Any]:
    """Scores the tokens, given all their hidden states. With `keep`, also returns the backend's kept logits."""
    if inputs.token_count == 0:  # on every rank alike, since labels are never sharded
        return empty_outputs(inputs, options), None
    if options.beta is not None:
        return teacher_forward(inputs, options, keep)
    own, kept = get_backend(options).shard_stats(inputs, options, keep)
    return merge_ranks(own, gather_ranks(own.shared(), inputs, options), inputs, options), kept
