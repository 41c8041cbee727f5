"""NeMo-RL's Megatron policy worker, without logits.

    python -m logitless.adapters.nemo_rl examples/run_grpo.py --config ...

This is the driver's side, which has no Megatron. Importing it registers `WORKER` with NeMo-RL.
"""

from typing import Any

from nemo_rl.distributed.ray_actor_environment_registry import ACTOR_ENVIRONMENT_REGISTRY
from nemo_rl.models.policy import lm_policy

from logitless.ops.warn import warn_once

from ._seams import NEMO_RL

__all__ = ["WORKER", "enable"]

WORKER = "logitless.adapters.nemo_rl._worker.LogitlessPolicyWorker"
_STOCK_WORKER = "nemo_rl.models.policy.workers.megatron_policy_worker.MegatronPolicyWorker"

NEMO_RL.require(lm_policy, "resolve_policy_worker_cls", "default_cls", "config")
_stock_resolve = lm_policy.resolve_policy_worker_cls
ACTOR_ENVIRONMENT_REGISTRY[WORKER] = ACTOR_ENVIRONMENT_REGISTRY[_STOCK_WORKER]


def enable() -> None:
    """Every `Policy` made from now on takes `WORKER` in place of the stock Megatron worker."""
    lm_policy.resolve_policy_worker_cls = _resolve


def _resolve(default_cls: str, config: dict[str, Any]) -> str:
    chosen = _stock_resolve(default_cls, config)
    if chosen == _STOCK_WORKER:
        return WORKER
    warn_once(f"logitless leaves {chosen} alone: it extends only the plain Megatron worker")
    return chosen
