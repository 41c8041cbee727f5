"""Settings of an engine's config that change what verl takes from its logits, such as `batch_invariant`."""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable
from types import CodeType
from typing import Any

from logitless.adapters._obstacles import why_unknown

# These only trade time for memory while verl holds logits.
_HARMLESS = ("entropy_checkpointing", "entropy_from_logits_with_chunking", "entropy_from_logits_chunk_size")


def why_configured(engine: Any, method: Callable[..., Any]) -> str | None:
    """Names a setting that the job has changed and that `method` reads. A fused step never calls that method."""
    config, names = engine.engine_config, _settings_read(inspect.unwrap(method).__code__)
    given, defaults = ({name: getattr(owner, name, None) for name in names} for owner in (config, type(config)))
    return why_unknown("the engine", given, _HARMLESS, defaults)


@functools.cache
def _settings_read(code: CodeType) -> list[str]:
    """Each `name` of an `engine_config.name` or a `getattr(engine_config, "name")` in the code."""
    names = (step.argval for step in dis.get_instructions(code) if isinstance(step.argval, str))
    return sorted({name for owner, name in itertools.pairwise(names) if owner == "engine_config"})
