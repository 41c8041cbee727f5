"""What the adapter tells the user."""

import functools
import logging

from logitless._hosts.seams import Host

VERL = Host("verl", "verl", "Use verl 0.7.1 to 0.10, or take the adapter out of external_lib")

_logger = logging.getLogger(__package__)
_logger.setLevel(logging.INFO)  # verl sets the root logger to WARNING


@functools.cache
def announce(engine: str) -> None:
    """Call it only after a step that made no logits."""
    _logger.info("logitless now computes the log-probs of verl's %s engine", engine)
