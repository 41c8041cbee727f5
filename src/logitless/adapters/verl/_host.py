"""Which versions of verl the adapter knows, and what it tells the user."""

import functools
import hashlib
import importlib
import inspect
import logging

from logitless._hosts.seams import Host
from logitless.ops.warn import warn_once

VERL = Host("verl", "verl", "Use verl 0.7.1, 0.8 or 0.9, or take the adapter out of external_lib")

# The adapter relies on what verl's losses compute and on which positions they read, and no signature shows that.
# These are the releases for which it was checked, and the SHA-256 digests of their losses' source.
_CHECKED_VERSIONS = ("0.7.1", "0.8.0", "0.9.0", "0.9.1")
_CHECKED_SOURCES = {
    "verl.workers.utils.losses": ("c56b084b07b4", "701a0bf7cd7c", "c6dfeb109000"),
    "verl.trainer.distillation.losses": ("8a7a0748d185", "8fc5835f4102", "00c9a6851b9d"),
    "verl.trainer.distillation.fsdp.losses": ("e9594e0adfba", "75fb7ac8b807"),
    "verl.trainer.distillation.megatron.losses": ("62542e90ef2a",),
}

_logger = logging.getLogger(__package__)
_logger.setLevel(logging.INFO)  # verl sets the root logger to WARNING


def why_version_unchecked() -> str | None:
    version = importlib.import_module("verl").__version__
    return None if version in _CHECKED_VERSIONS else f"it has not been checked against verl {version}"


@functools.cache
def why_source_unchecked(*modules: str) -> str | None:
    """A fork or a checkout keeps verl's names, and often its version, while it changes a loss."""
    for name in modules:
        source = inspect.getsource(importlib.import_module(name))
        if not hashlib.sha256(source.encode()).hexdigest().startswith(_CHECKED_SOURCES[name]):
            return f"{name} differs from the releases that it was checked against"
    return None


@functools.cache
def announce(engine: str) -> None:
    """Call it only after a step that made no logits."""
    _logger.info("logitless now computes the log-probs of verl's %s engine", engine)


def warn_full_logits(reason: str) -> None:
    warn_once(f"logitless leaves verl to compute the full logits: {reason}")
