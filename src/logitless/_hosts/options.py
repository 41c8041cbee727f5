"""What a patch or an adapter takes once, for every later call, and what a patch reports."""

from dataclasses import dataclass
from typing import Any, Literal

from logitless.ops import checks

# The options of the op that leave a trainer's loss as it is, but for rounding or within a bound that they state.
SETTINGS = ("skip_mass", "tolerance", "memory_budget", "logit_dtype", "backend")


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did to a model or a chunk. An unfused one gives the same results, from its full logits."""

    status: Literal["fused", "unfused", "skipped"]
    reason: str | None = None


def checked_options(**options: Any) -> dict[str, Any]:
    """Refuses now what the op would refuse only at the first step, and in a pipeline only on the last stage."""
    if options.get("vocab_size") is not None:
        checks.check_integer("vocab_size", options["vocab_size"], 1, 2**31 - 1)
    checks.check_skip_mass(options.get("skip_mass", 0.0))
    checks.check_tolerance(options.get("tolerance", 0.0))
    checks.check_memory_budget(options.get("memory_budget"))
    checks.check_choice("logit_dtype", options.get("logit_dtype"), (None, *checks.FLOATS))
    checks.check_choice("backend", options.get("backend", "auto"), checks.BACKENDS)
    return options
