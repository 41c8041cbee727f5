"""NeMo-RL's Megatron policy worker, without logits.

    python -m logitless.adapters.nemo_rl examples/run_grpo.py --config ...

This is the driver's side, which has no Megatron. Importing it registers `WORKER` with NeMo-RL.
"""

import functools
from typing import Any

from nemo_rl.distributed.ray_actor_environment_registry import ACTOR_ENVIRONMENT_REGISTRY
from nemo_rl.models.policy import lm_policy

from logitless._hosts.options import checked_options
from logitless.ops.warn import warn_once

from ._seams import NEMO_RL, SKIP_MASS_KEY

__all__ = ["WORKER", "enable"]

WORKER = "logitless.adapters.nemo_rl._worker.LogitlessPolicyWorker"
_STOCK_WORKER = "nemo_rl.models.policy.workers.megatron_policy_worker.MegatronPolicyWorker"

NEMO_RL.require(lm_policy, "resolve_policy_worker_cls", "default_cls", "config")
_stock_resolve = lm_policy.resolve_policy_worker_cls
ACTOR_ENVIRONMENT_REGISTRY[WORKER] = ACTOR_ENVIRONMENT_REGISTRY[_STOCK_WORKER]


def enable(*, skip_mass: float = 0.0) -> None:
    """Every `Policy` made from now on takes `WORKER` in place of the stock Megatron worker.

    `skip_mass` is the op's. It becomes the policy's `megatron_cfg.logitless_skip_mass`, unless that is set.
    """
    checked_options(skip_mass=skip_mass)
    lm_policy.resolve_policy_worker_cls = functools.partial(_resolve, skip_mass)


def _resolve(skip_mass: float, default_cls: str, config: dict[str, Any]) -> str:
    chosen = _stock_resolve(default_cls, config)
    if chosen == _STOCK_WORKER:
        if skip_mass:  # the config is all that travels to the workers
            config["megatron_cfg"].setdefault(SKIP_MASS_KEY, skip_mass)
        return WORKER
    warn_once(f"logitless leaves {chosen} alone: it extends only the plain Megatron worker")
    return chosen
