"""The options of the op that `patch` keeps on a model, for every later call."""

from typing import Any

PATCH_OPTIONS = "_logitless_options"  # the attribute that marks a model as patched


def patch_options(lm: Any) -> dict[str, Any]:
    return vars(lm).get(PATCH_OPTIONS, {})
