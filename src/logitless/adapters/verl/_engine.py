"""Send verl's Megatron engine down its unfused branch, with a stand-in where that branch has logits.

That branch already packs, shifts and CP-splits labels and temperature for every layout and model, then hands
them with the logits to a `logits_processor`. Only the processor is replaced.
"""

import functools
import importlib
import inspect
import logging
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from logitless._hosts.replaced import origin, replaced
from logitless._hosts.seams import Host
from logitless.megatron._model import language_model
from logitless.megatron._seam import DeferredLogits, defer_logits
from logitless.ops.arguments import MAX_TOP_K, MIN_TEMPERATURE
from logitless.ops.warn import warn_once

from ._losses import DISTILLATION_LOSS, forward_kl_topk, positions_read

VERL = Host("verl", "verl", "Use verl 0.7.1, 0.8 or 0.9, or take the adapter out of external_lib")
_logger = logging.getLogger(__package__)
_logger.setLevel(logging.INFO)  # verl sets the root logger to WARNING

_GETTERS = ("get_mcore_engine_forward_fn", "get_mcore_forward_no_padding_fn")  # from 0.8; 0.7
_PROCESSOR = "_lm_head_logits_processor"  # from 0.9; before, a closure that no subclass can change
_STOCK_PROCESSOR = f"verl.workers.engine.megatron.transformer_impl.{_PROCESSOR}"
_PROCESSOR_TAKES = {
    *("self", "logits", "label", "temperature", "calculate_entropy", "calculate_sum_pi_squared"),
    *("distillation_use_topk", "distillation_only", "logits_processor_func", "batch", "data_format"),
}


def missing_seam(what: str) -> RuntimeError:
    return VERL.unsupported(f"it needs {what}")


def patch_engine(module: ModuleType) -> None:
    engine_class: Any = getattr(module, "MegatronEngineWithLMHead", None)
    mcore = importlib.import_module("verl.models.mcore")
    getter = _check_seams(engine_class, mcore)
    stock_step, stock_enable = engine_class.forward_step, engine_class._maybe_enable_fused_kernels

    @functools.wraps(stock_enable)
    def leave_fused_kernels_off(engine: Any) -> None:
        if engine.is_value_model:
            stock_enable(engine)
        else:
            engine.engine_config.use_fused_kernels = False

    @functools.wraps(stock_step)
    def forward_step(engine: Any, batch_iter: Iterator[Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        batch = next(batch_iter)
        module.tu.assign_non_tensor(batch, use_fused_kernels=False)
        postprocess = kwargs.get("postprocess_micro_batch_func") or args[-1]
        step = _Step(engine, getattr(postprocess, "keywords", {}).get("loss_function", postprocess), batch)
        own_processor = hasattr(engine, _PROCESSOR) and origin(getattr(engine, _PROCESSOR)) != _STOCK_PROCESSOR
        if reason := f"the engine has its own {_PROCESSOR}" if own_processor else step.why_stock(model):
            warn_once(f"logitless leaves verl to compute the full logits: {reason}")
            return stock_step(engine, iter([batch]), model, *args, **kwargs)

        get_forward = getattr(mcore, getter)
        with (
            replaced(engine, "prepare_model_inputs", step.prepare_model_inputs),
            replaced(mcore, getter, lambda config: functools.partial(step.forward, get_forward(config))),
        ):
            result = stock_step(engine, iter([batch]), model, *args, **kwargs)
        if not step.ran:
            raise missing_seam(f"forward_step to call verl.models.mcore.{getter}")
        return result

    engine_class.forward_step, engine_class._maybe_enable_fused_kernels = (
        forward_step,
        leave_fused_kernels_off,
    )


def _check_seams(engine_class: Any, mcore: ModuleType) -> str:
    """The name of the function from which `forward_step` gets its unfused forward."""
    for name in ("forward_step", "prepare_model_inputs", "_maybe_enable_fused_kernels"):
        if not hasattr(engine_class, name):
            raise missing_seam(f"MegatronEngineWithLMHead.{name}")
    takes = list(inspect.signature(engine_class.forward_step).parameters)
    if takes[1:3] + takes[-1:] != ["batch_iter", "model", "postprocess_micro_batch_func"]:
        raise missing_seam(f"forward_step(batch_iter, model, ..., postprocess_micro_batch_func), not {takes}")
    if processor := getattr(engine_class, _PROCESSOR, None):
        unknown = set(inspect.signature(processor).parameters) - _PROCESSOR_TAKES
        if unknown:
            raise missing_seam(f"a {_PROCESSOR} without {', '.join(sorted(unknown))}, which it would ignore")
    for getter in _GETTERS:
        if hasattr(mcore, getter):
            return getter
    raise missing_seam(f"verl.models.mcore.{_GETTERS[0]}")


class _Step:
    """One micro-batch on one model chunk."""

    def __init__(self, engine: Any, loss_function: Any, batch: Any) -> None:
        self.loss_function, self.batch, self.ran = loss_function, batch, False
        self.options = engine.model_config.fused_kernel_options or {}
        self.stock_prepare = engine.prepare_model_inputs

    def asks(self, flag: str) -> bool:
        from verl.utils.tensordict_utils import get_non_tensor_data

        return bool(get_non_tensor_data(self.batch, flag, False))

    def why_stock(self, model: Any) -> str | None:
        try:
            language_model(model)
        except TypeError:
            return "it finds no Megatron language model under .module or .language_model"
        if not self.asks("distillation_use_topk"):
            return None
        if origin(self.loss_function) != DISTILLATION_LOSS:
            return f"the distillation loss {origin(self.loss_function)} takes the student's logits"
        if (k := self.batch["teacher_ids"].shape[-1]) > MAX_TOP_K:
            return f"the teacher's topk is {k}, above {MAX_TOP_K}"
        return None

    def prepare_model_inputs(self, batch: Any) -> Any:
        self.batch = batch  # now on the device, and under 0.8's dynamic CP cut down to this rank's samples
        return self.stock_prepare(batch)

    def forward(self, stock_forward: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        self.ran = True
        _announce()
        per_token = kwargs["logits_processor_args"]
        # verl gives padding the temperature 0. Positions that nobody reads get it too, and none is scored.
        temperature = per_token["temperature"].values().clamp(min=MIN_TEMPERATURE)
        read = None if self.options.get("score_prompts") else positions_read(self.loss_function, self.batch)
        per_token["temperature"] = torch.nested.nested_tensor_from_jagged(
            temperature if read is None else temperature * read, per_token["temperature"].offsets()
        )
        if self.asks("distillation_use_topk"):
            per_token |= {name: self.batch[name] for name in ("teacher_ids", "teacher_logprobs")}
        with defer_logits(model):
            return stock_forward(model, *args, **kwargs | {"logits_processor": self.process})

    def process(
        self,
        logits: DeferredLogits,
        label: Tensor,
        temperature: Tensor,
        teacher_ids: Tensor | None = None,
        teacher_logprobs: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Every tensor is [b, s] or [b, s, K], laid out like this rank's tokens."""
        scored = temperature != 0
        out = logits.logprobs(
            label,
            temperature=temperature,
            mask=scored,
            entropy=self.asks("calculate_entropy"),
            sum_p_squared=self.asks("calculate_sum_pi_squared"),
            score_ids=teacher_ids,
            top_k=None if teacher_ids is None else teacher_ids.shape[-1],
        )
        results = {"sum_pi_squared": out.sum_p_squared, "entropy": out.entropy}
        if teacher_ids is not None and teacher_logprobs is not None:
            floor = self.loss_function.keywords["distillation_config"].distillation_loss.log_prob_min_clamp
            results |= forward_kl_topk(out, teacher_ids, teacher_logprobs, floor, scored)
        if not self.asks("distillation_only"):
            results["log_probs"] = out.log_probs
        return {name: value for name, value in results.items() if value is not None}


@functools.cache
def _announce() -> None:
    _logger.info("logitless now computes the log-probs of verl's Megatron engine")
