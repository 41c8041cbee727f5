"""Checks the options of the op that a patch or an adapter takes once, for every later call."""

from typing import Any

from logitless.ops import checks


def checked_options(**options: Any) -> dict[str, Any]:
    """Refuses now what the op would refuse only at the first step, and in a pipeline only on the last stage."""
    if options.get("vocab_size") is not None:
        checks.check_integer("vocab_size", options["vocab_size"], 1, 2**31 - 1)
    checks.check_skip_mass(options.get("skip_mass", 0.0))
    checks.check_choice("logit_dtype", options.get("logit_dtype"), (None, *checks.FLOATS))
    checks.check_choice("backend", options.get("backend", "auto"), checks.BACKENDS)
    return options
