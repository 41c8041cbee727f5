"""The Ray actor. NeMo-RL imports this module by name, in the worker's own environment."""

from typing import Any

import ray
from nemo_rl.models.policy.utils import get_runtime_env_for_policy_worker
from nemo_rl.models.policy.workers.megatron_policy_worker import MegatronPolicyWorkerImpl

from ._step import activate


class LogitlessPolicyWorkerImpl(MegatronPolicyWorkerImpl):
    def __init__(self, config: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if config["megatron_cfg"].get("use_fused_linear_logprobs"):
            raise ValueError(
                "policy.megatron_cfg.use_fused_linear_logprobs is true, and logitless takes that path's "
                "place. Set it to false"
            )
        activate(config)
        super().__init__(config, *args, **kwargs)


@ray.remote(runtime_env=get_runtime_env_for_policy_worker("megatron_policy_worker"))
class LogitlessPolicyWorker(LogitlessPolicyWorkerImpl):
    pass
