"""What verl wants from one micro-batch's logits, and how the op gives it. Both engines use this."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from logitless._hosts.logits import DeferredLogits
from logitless.ops.arguments import MAX_TOP_K
from logitless.ops.checks import check_skip_mass

from ._losses import distillation_settings, forward_kl_topk, positions_read, why_not_forward_kl_topk

# The flags of a batch that decide what is computed from its logits.
FLAGS = ("calculate_entropy", "calculate_sum_pi_squared", "distillation_use_topk", "distillation_only")


@dataclass(frozen=True)
class Options:
    """Our entries in the model's `fused_kernel_options`."""

    skip_mass: float
    score_prompts: bool | None  # None skips the prompts only on a verl that was checked

    @staticmethod
    def of(engine: Any) -> "Options":
        given = engine.model_config.fused_kernel_options or {}
        options = Options(given.get("skip_mass", 0.0), given.get("score_prompts"))
        check_skip_mass(options.skip_mass)
        return options


@dataclass
class Request:
    engine: Literal["FSDP", "Megatron"]
    batch: Any  # a TensorDict
    loss_function: Any  # None when the trainer only wants the outputs
    options: Options

    def asks(self, flag: str, default: bool = False) -> bool:
        from verl.utils.tensordict_utils import get_non_tensor_data

        return bool(get_non_tensor_data(self.batch, flag, default))

    def why_logits_needed(self) -> str | None:
        if not self.asks("distillation_use_topk"):
            return None
        if reason := why_not_forward_kl_topk(self.loss_function, self.engine):
            return reason
        k = self.batch["teacher_ids"].shape[-1]
        return f"the teacher's topk is {k}, above {MAX_TOP_K}" if k > MAX_TOP_K else None

    def positions_to_score(self) -> Tensor | None:
        """A mask of the batch's tokens, end to end. None means all of them."""
        if self.options.score_prompts:
            return None
        return positions_read(self.loss_function, self.batch, trust_names=self.options.score_prompts is not None)

    def teacher(self) -> dict[str, Tensor]:
        """The jagged tensors that the engine must lay out like the labels, and pass to `score` by these names."""
        names = ("teacher_ids", "teacher_logprobs") if self.asks("distillation_use_topk") else ()
        return {name: self.batch[name] for name in names}

    def score(
        self,
        logits: DeferredLogits,
        label: Tensor,
        temperature: Tensor,
        teacher_ids: Tensor | None = None,
        teacher_logprobs: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """verl's outputs. Tensors are [b, s] or [b, s, K], like this rank's tokens. Temperature 0 skips a token."""
        scored = temperature != 0
        out = logits.logprobs(
            label,
            temperature=temperature,
            mask=scored,
            entropy=self.asks("calculate_entropy"),
            sum_p_squared=self.asks("calculate_sum_pi_squared"),
            score_ids=teacher_ids,
            top_k=None if teacher_ids is None else teacher_ids.shape[-1],
            skip_mass=self.options.skip_mass,
        )
        results = {"sum_pi_squared": out.sum_p_squared, "entropy": out.entropy}
        if teacher_ids is not None and teacher_logprobs is not None:
            floor = distillation_settings(self.loss_function).log_prob_min_clamp
            results |= forward_kl_topk(out, teacher_ids, teacher_logprobs, floor, scored, self.engine)
        if not self.asks("distillation_only"):
            results["log_probs"] = out.log_probs
        return {name: value for name, value in results.items() if value is not None}
