"""What verl wants from one micro-batch's logits, and how the op gives it. Both engines use this."""

import difflib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless._hosts.logits import DeferredLogits
from logitless._hosts.options import SETTINGS
from logitless.adapters._options import EXACT_TAIL, job_options
from logitless.adapters._passes import Passes
from logitless.ops.arguments import MAX_TOP_K
from logitless.ops.checks import check_flag

from . import _centering, _distillation
from ._positions import positions_read

# The flags of a batch that decide what is computed from its logits.
FLAGS = (
    "calculate_entropy",
    "calculate_sum_pi_squared",
    "distillation_use_topk",
    "distillation_only",
    "score_centering",
)


class Options(NamedTuple):
    """Our entries in the model's `fused_kernel_options`."""

    of_op: dict[str, Any]
    score_prompts: bool | None  # None scores them in the passes whose outputs leave the worker

    @staticmethod
    def of(engine: Any) -> "Options":
        given = engine.model_config.fused_kernel_options or {}
        ours = (*SETTINGS, "score_prompts")
        for name in given.keys() - ours:  # verl has entries of its own there, so only a near miss is an error
            for meant in difflib.get_close_matches(name, ours, n=1, cutoff=0.8):
                raise TypeError(f"fused_kernel_options has no entry {name}. Did you mean logitless's {meant}?")
        if (score_prompts := given.get("score_prompts")) is not None:
            check_flag("score_prompts", score_prompts)
        return Options(job_options({name: given[name] for name in SETTINGS if name in given}), score_prompts)


class Request:
    def __init__(self, engine: Any, split: _distillation.Split, batch: Any, loss_function: Any) -> None:
        self.engine, self.split, self.options = engine, split, Options.of(engine)
        self.batch = batch  # a TensorDict
        self.loss_function = loss_function  # None when the trainer only wants the outputs
        self.passes: Passes = vars(engine).setdefault("_logitless_passes", Passes("verl"))
        # Whether verl's own code has to compute the top-k loss. The op may still have to give the log-probs.
        self.loss_needs_logits = False
        if reason := self._why_loss_needs_logits():
            self.passes.need_logits(reason)
            self.loss_needs_logits = True

    def asks(self, flag: str, default: bool = False) -> bool:
        from verl.utils.tensordict_utils import get_non_tensor_data

        return bool(get_non_tensor_data(self.batch, flag, default))

    def turn_verls_kernel_off(self) -> None:
        from verl.utils.tensordict_utils import assign_non_tensor

        if self.asks("use_fused_kernels", default=True):
            assign_non_tensor(self.batch, use_fused_kernels=False)

    @functools.cached_property
    def offsets(self) -> Tensor:
        """Where each sample starts among the batch's tokens, and where the last one ends."""
        return self.batch["input_ids"].offsets()

    @functools.cached_property
    def token_count(self) -> int:
        return len(self.batch["input_ids"].values())

    @functools.cached_property
    def centers(self) -> bool:
        """As in verl, distillation comes first."""
        return self.asks("score_centering") and not self.asks("distillation_use_topk")

    def _why_loss_needs_logits(self) -> str | None:
        if self.centers:
            return _centering.why_needs_logits(self.loss_function, self.batch)
        if not self.asks("distillation_use_topk"):
            return None
        if (k := self.batch["teacher_ids"].shape[-1]) > MAX_TOP_K:
            return f"the teacher's topk is {k}, above {MAX_TOP_K}"
        return _distillation.why_not_forward_kl_topk(self.loss_function, self.split)

    @functools.cached_property
    def outputs(self) -> tuple[str, ...]:
        """The names of the outputs that `score` gives."""
        if self.loss_needs_logits:
            return () if self.asks("distillation_only") else ("log_probs",)
        wanted = {
            "log_probs": not self.asks("distillation_only"),
            "entropy": self.asks("calculate_entropy"),
            "sum_pi_squared": self.asks("calculate_sum_pi_squared"),
            _centering.SCORES: self.centers,
        }
        distilled = _distillation.outputs(self.loss_function) if self.asks("distillation_use_topk") else ()
        return *[name for name in wanted if wanted[name]], *distilled

    def positions_to_score(self) -> Tensor | None:
        """A mask of the batch's tokens, end to end. None means all of them."""
        # Only a training step keeps its outputs in the worker. Whoever gets the others may read any of them.
        may_skip = torch.is_grad_enabled() if self.options.score_prompts is None else not self.options.score_prompts
        if not may_skip or self.asks("return_model_output") or self.loss_needs_logits:
            return None
        group = self.engine.get_data_parallel_group()
        return positions_read(self.loss_function, self.batch, self.offsets, self.token_count, self.outputs, group)

    def top_k_inputs(self) -> dict[str, Tensor]:
        """The jagged tensors that the engine must lay out like the labels, and pass to `score` by these names."""
        if _centering.SCORES in self.outputs:
            return {_centering.IDS: self.batch[_centering.IDS]}
        names = ("teacher_ids", "teacher_logprobs") if "distillation_losses" in self.outputs else ()
        return {name: self.batch[name] for name in names}

    def score(
        self,
        logits: DeferredLogits,
        label: Tensor,
        temperature: Tensor,
        scored: Tensor,
        teacher_ids: Tensor | None = None,
        teacher_logprobs: Tensor | None = None,
        rollout_topk_ids: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """verl's outputs. Tensors are [b, s] or [b, s, K], like this rank's tokens."""
        outputs = self.outputs
        score = functools.partial(logits.logprobs, label, temperature=temperature, mask=scored, **self.options.of_op)
        wanted = {"entropy": "entropy" in outputs, "sum_p_squared": "sum_pi_squared" in outputs}
        ids, top_k = (rollout_topk_ids, None) if teacher_ids is None else (teacher_ids, teacher_ids.shape[-1])
        exact = EXACT_TAIL if {"tail_loss", _centering.SCORES}.intersection(outputs) else {}
        # The log-probs must keep the tolerance that the old ones had, and top_k would turn it off.
        needs_two_calls = top_k and self.options.of_op.get("tolerance") and "log_probs" in outputs
        if not needs_two_calls:
            out = picked = top = score(**wanted, score_ids=ids, top_k=top_k, **exact)
        elif exact:
            out = score(**wanted)
            picked = top = score(entropy=False, score_ids=ids, top_k=top_k, **exact)
        else:
            out = picked = score(**wanted, score_ids=ids)
            with torch.no_grad():
                top = score(entropy=False, top_k=top_k)
        results: dict[str, Any] = {
            "log_probs": out.log_probs,
            "entropy": out.entropy,
            "sum_pi_squared": out.sum_p_squared,
            _centering.SCORES: picked.scores,
        }
        if teacher_ids is not None and teacher_logprobs is not None:
            assert picked.scores is not None and top.top_ids is not None
            log_q = teacher_logprobs.float().where(scored[..., None], 0)  # an unread position may hold anything
            distilled = _distillation.forward_kl_topk(
                self.loss_function, self.split.engine, picked.scores, top.top_ids, teacher_ids, log_q
            )
            results |= {name: value * scored for name, value in distilled.items()}
        return {name: results[name] for name in outputs}
