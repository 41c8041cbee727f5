"""The options of the op that a job sets once, in any trainer. Every adapter passes them to each call of the op."""

from collections.abc import Mapping
from typing import Any

from logitless._hosts.options import checked_options

JOB_OPTIONS = ("skip_mass", "tolerance", "memory_budget")
PREFIX = "logitless_"  # before their names, in a config that is the trainer's own


def job_options(given: Mapping[str, Any], prefix: str = "", others: tuple[str, ...] = ()) -> dict[str, Any]:
    """The entries of `given` that start with `prefix`, checked and without it. `others` are further options to take."""
    options = {key.removeprefix(prefix): value for key, value in given.items() if key.startswith(prefix)}
    names = (*JOB_OPTIONS, *others)
    for name in options.keys() - names:
        raise TypeError(f"logitless has no option {prefix}{name} here. Use {', '.join(prefix + n for n in names)}")
    return checked_options(**options)
