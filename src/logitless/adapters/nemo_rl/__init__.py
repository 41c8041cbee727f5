"""NeMo-RL's Megatron policy worker, without logits.

    python -m logitless.adapters.nemo_rl examples/run_grpo.py --config ...

This is the driver's side, which has no Megatron. Importing it registers `WORKER` with NeMo-RL.
"""

import functools
from typing import Any

from nemo_rl.distributed.ray_actor_environment_registry import ACTOR_ENVIRONMENT_REGISTRY
from nemo_rl.models.policy import lm_policy

from logitless.adapters._options import PREFIX, job_options
from logitless.ops.warn import warn_fallback

from ._seams import NEMO_RL

__all__ = ["WORKER", "enable"]

WORKER = "logitless.adapters.nemo_rl._worker.LogitlessPolicyWorker"
_STOCK_WORKER = "nemo_rl.models.policy.workers.megatron_policy_worker.MegatronPolicyWorker"

NEMO_RL.require(lm_policy, "resolve_policy_worker_cls", "default_cls", "config")
_stock_resolve = lm_policy.resolve_policy_worker_cls
ACTOR_ENVIRONMENT_REGISTRY[WORKER] = ACTOR_ENVIRONMENT_REGISTRY[_STOCK_WORKER]


def enable(**options: Any) -> None:
    """Every `Policy` made from now on takes `WORKER` in place of the stock Megatron worker.

    The op's option NAME becomes the policy's `megatron_cfg.logitless_NAME`, unless that is set.
    """
    lm_policy.resolve_policy_worker_cls = functools.partial(_resolve, job_options(options))


def _resolve(options: dict[str, Any], default_cls: str, config: dict[str, Any], *args: Any, **kwargs: Any) -> str:
    chosen = _stock_resolve(default_cls, config, *args, **kwargs)
    if chosen != _STOCK_WORKER:
        warn_fallback(f"logitless leaves {chosen} alone: it extends only the plain Megatron worker")
        return chosen
    for name, value in options.items():  # the config is all that travels to the workers
        config["megatron_cfg"].setdefault(PREFIX + name, value)
    return WORKER
