"""NeMo-RL's Megatron policy worker, without logits.

    python -m logitless.adapters.nemo_rl examples/run_grpo.py --config ...

This is the driver's side, which has no Megatron. Importing it registers `WORKER` with NeMo-RL.
"""

import os
import runpy
import sys
import warnings
from typing import Any

from nemo_rl.distributed.ray_actor_environment_registry import ACTOR_ENVIRONMENT_REGISTRY
from nemo_rl.models.policy import lm_policy

from ._nemo_rl_seams import require

__all__ = ["WORKER", "enable"]

WORKER = "logitless.adapters._nemo_rl_worker.LogitlessPolicyWorker"
_STOCK_WORKER = "nemo_rl.models.policy.workers.megatron_policy_worker.MegatronPolicyWorker"

require(lm_policy, "resolve_policy_worker_cls", "default_cls", "config")
_stock_resolve = lm_policy.resolve_policy_worker_cls
ACTOR_ENVIRONMENT_REGISTRY[WORKER] = ACTOR_ENVIRONMENT_REGISTRY[_STOCK_WORKER]


def enable() -> None:
    """Every `Policy` made from now on takes `WORKER` in place of the stock Megatron worker."""
    lm_policy.resolve_policy_worker_cls = _resolve


def _resolve(default_cls: str, config: dict[str, Any]) -> str:
    chosen = _stock_resolve(default_cls, config)
    if chosen == _STOCK_WORKER:
        return WORKER
    warnings.warn(f"logitless leaves {chosen} alone: it extends only the plain Megatron worker", stacklevel=2)
    return chosen


def _main() -> None:
    if len(sys.argv) < 2 or not os.path.isfile(sys.argv[1]):
        sys.exit("usage: python -m logitless.adapters.nemo_rl SCRIPT [ARGUMENT ...], as in examples/run_sft.py")
    enable()
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))  # as `python SCRIPT` does
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _main()
