"""Reads the options of the op that a job sets once. Every adapter passes them on to each of its calls."""

from collections.abc import Mapping
from typing import Any

from logitless._hosts.options import SETTINGS, checked_options

PREFIX = "logitless_"  # before their names, in a config that is the trainer's own

# For a loss that divides by the mass outside its `score_ids`. That mass is what these two options approximate.
EXACT_TAIL: dict[str, Any] = {"tolerance": 0.0, "skip_mass": 0.0}


def job_options(given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The entries of `given` that start with `prefix`, checked and without it."""
    options = {key.removeprefix(prefix): value for key, value in given.items() if key.startswith(prefix)}
    for name in options.keys() - SETTINGS:
        raise TypeError(f"logitless has no option {prefix}{name} here. Use {', '.join(prefix + n for n in SETTINGS)}")
    return checked_options(**options)
