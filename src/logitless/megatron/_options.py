"""The options of the op that `patch` and the adapters take once, for every later call."""

from typing import Any

from logitless.ops import checks

PATCH_OPTIONS = "_logitless_options"  # the attribute that marks a model as patched


def patch_options(lm: Any) -> dict[str, Any]:
    return vars(lm).get(PATCH_OPTIONS, {})


def checked_options(**options: Any) -> dict[str, Any]:
    """Refuses now what the op would refuse only at the first step, and only on the last pipeline stage."""
    if options.get("vocab_size") is not None:
        checks.check_integer("vocab_size", options["vocab_size"], 1, 2**31 - 1)
    checks.check_skip_mass(options.get("skip_mass", 0.0))
    checks.check_choice("logit_dtype", options.get("logit_dtype"), (None, *checks.FLOATS))
    checks.check_choice("backend", options.get("backend", "auto"), ("auto", "fused", "unfused"))
    return options
