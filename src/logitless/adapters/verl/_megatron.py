"""Send verl's Megatron engine down its unfused branch, with a stand-in where that branch has logits.

That branch already packs, shifts and CP-splits labels and temperature for every layout and model, then hands
them with the logits to a `logits_processor`. Only the processor is replaced.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from logitless._hosts.replaced import origin, replaced
from logitless.adapters._obstacles import defaults_of, why_replaced, why_unknown
from logitless.adapters._passes import real
from logitless.megatron import defer_logits
from logitless.megatron._model import holds_head, language_model, tp_group
from logitless.megatron._reasons import is_batch_invariant, why_unfused
from logitless.ops.arguments import MIN_TEMPERATURE
from logitless.ops.warn import warn_fallback

from . import _centering
from ._distillation import Split
from ._engine_config import why_configured
from ._host import VERL, announce
from ._request import FLAGS, Options, Request

ENGINE_MODULE = "verl.workers.engine.megatron.transformer_impl"
_GETTERS = ("get_mcore_engine_forward_fn", "get_mcore_forward_no_padding_fn")  # from 0.8; 0.7
_POSTPROCESS = "postprocess_micro_batch_func"
_PROCESSOR = "_lm_head_logits_processor"  # from 0.9; before, a closure that no subclass can change
# With these verl's top-k losses lay out a batch's tensors. A fused step gets its ids laid out with the labels.
_LAYOUT = ("data_format", "pad_to_length_bucket", "cp_layout", "local_cp_size")
_PROCESSOR_TAKES = {*FLAGS, *_LAYOUT, "label", "temperature", "logits_processor_func", "batch"}
_HELPERS = ("vocab_parallel_log_probs_from_logits", "vocab_parallel_entropy", "vocab_parallel_sum_pi_squared")


def patch_engine(module: ModuleType) -> None:
    mcore = importlib.import_module("verl.models.mcore")
    getter = _check_seams(module, mcore)
    engine_class = module.MegatronEngineWithLMHead
    stock_step, stock_enable = engine_class.forward_step, engine_class._maybe_enable_fused_kernels
    signature = inspect.signature(stock_step)

    @functools.wraps(stock_enable)
    def leave_fused_kernels_off(engine: Any, *args: Any, **kwargs: Any) -> None:
        if engine.is_value_model:
            stock_enable(engine, *args, **kwargs)
        else:
            Options.of(engine)  # refuses a bad one now, and not after the first rollout
            engine._logitless_may_use_verls_kernel = engine.engine_config.use_fused_kernels
            engine.engine_config.use_fused_kernels = False

    @functools.wraps(stock_step)
    def forward_step(engine: Any, batch_iter: Iterator[Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        batch = next(batch_iter)
        run = functools.partial(stock_step, engine, iter([batch]), model, *args, **kwargs)
        postprocess = signature.bind(engine, batch_iter, model, *args, **kwargs).arguments[_POSTPROCESS]
        loss_function = getattr(postprocess, "keywords", {}).get("loss_function", postprocess)
        request = Request(engine, _split(), batch, loss_function)
        request.turn_verls_kernel_off()
        if not request.passes.defers(_why_stock(engine, model) or why_replaced("verl", module, *_HELPERS)):
            return run()
        if reason := _why_verls_kernel(engine, model, request):
            warn_fallback(f"logitless leaves this model to verl's fused kernel: {reason}")
            module.tu.assign_non_tensor(batch, use_fused_kernels=True)
            with _verls_kernel(engine, stock_enable):
                return run()

        step, get_forward = _Step(engine, request), getattr(mcore, getter)
        with (
            replaced(engine, "prepare_model_inputs", step.prepare_model_inputs),
            replaced(mcore, getter, lambda *a, **k: functools.partial(step.forward, get_forward(*a, **k))),
        ):
            result = run()
        if not step.ran:
            raise VERL.unsupported(f"it needs forward_step to call verl.models.mcore.{getter}")
        return result

    engine_class.forward_step, engine_class._maybe_enable_fused_kernels = forward_step, leave_fused_kernels_off


def _check_seams(module: ModuleType, mcore: ModuleType) -> str:
    """Returns the name of the function from which `forward_step` gets its unfused forward."""
    VERL.require(module, "MegatronEngineWithLMHead")
    engine_class = module.MegatronEngineWithLMHead
    for name in ("prepare_model_inputs", "_maybe_enable_fused_kernels"):
        VERL.require(engine_class, name)
    VERL.require(engine_class, "forward_step", "batch_iter", "model", _POSTPROCESS)
    for getter in _GETTERS:
        if hasattr(mcore, getter):
            return getter
    raise VERL.unsupported(f"it needs verl.models.mcore.{_GETTERS[0]}")


def _split() -> Split:
    from megatron.core import parallel_state

    vocab = parallel_state.get_tensor_model_parallel_group()
    return Split("Megatron", parallel_state.get_context_parallel_world_size(), vocab.size(), vocab.rank())


def _why_stock(engine: Any, model: Any) -> str | None:
    if processor := getattr(engine, _PROCESSOR, None):
        if origin(processor) != f"{ENGINE_MODULE}.{_PROCESSOR}":
            return f"the engine has its own {_PROCESSOR}"
        if reason := why_configured(engine, processor):
            return reason
    try:
        language_model(model)
    except TypeError:
        return "it finds no Megatron language model inside the model's wrappers"
    return None


def _why_verls_kernel(engine: Any, model: Any, request: Request) -> str | None:
    """Why we would make full logits, in a job that asked for verl's kernel and would get right results from it."""
    lm = language_model(model)
    if not (getattr(engine, "_logitless_may_use_verls_kernel", False) and holds_head(lm)):
        return None
    reason = why_unfused(lm)
    return reason if reason and _kernel_fits_model(model, lm) and _kernel_fits_batch(engine, request) else None


def _kernel_fits_model(model: Any, lm: Any) -> bool:
    """verl's kernel multiplies the hidden states by the weight. It never calls the output layer, nor its hooks."""
    from megatron.core.models.gpt import GPTModel
    from verl.utils.megatron_utils import unwrap_model

    head, config, outer = lm.output_layer, lm.config, unwrap_model(model)
    if not (isinstance(lm, GPTModel) and lm in (outer, getattr(outer, "language_model", None))):
        return False
    if not origin(head.forward).startswith("megatron.core."):
        return False
    weight = lm.shared_embedding_or_output_weight() if head.weight is None else head.weight
    ignored_by_the_kernel = (
        head._forward_hooks or head._backward_hooks or head._backward_pre_hooks,
        torch.nn.modules.module._global_forward_hooks,
        not origin(getattr(head, "_forward_impl", head.forward)).startswith("megatron.core."),
        getattr(config, "use_mup", False),
        is_batch_invariant(config),
        config.defer_embedding_wgrad_compute,
        type(weight) not in (Tensor, torch.nn.Parameter) or getattr(head, "gtp_remat_size", 1) > 1,
        getattr(getattr(model, "ddp_config", None), "overlap_param_gather", False),  # a hook waits for the weight
        tp_group(lm).size() > 1 and not config.sequence_parallel,  # the layer would sum dH over the ranks
    )
    return not any(ignored_by_the_kernel)


def _kernel_fits_batch(engine: Any, request: Request) -> bool:
    if not engine.engine_config.use_remove_padding or engine.model_config.mtp.enable:
        return False
    if engine.model_config.use_liger:  # its set-up is a collective, which stages without the head would never join
        return False
    one_temperature = len(torch.as_tensor(request.batch["temperature"]).unique()) == 1
    return one_temperature and not (request.asks("calculate_sum_pi_squared") or request.asks("distillation_use_topk"))


@contextmanager
def _verls_kernel(engine: Any, stock_enable: Callable[[Any], None]) -> Iterator[None]:
    """For one step only, since the next batch may ask for something that the kernel cannot give."""
    from verl.models.mcore.model_forward_fused import unpatch_fused_forward

    with replaced(engine.engine_config, "use_fused_kernels", True):
        stock_enable(engine)
        try:
            yield
        finally:
            for chunk in engine.module:
                unpatch_fused_forward(chunk)


class _Step:
    """One micro-batch on one model chunk."""

    def __init__(self, engine: Any, request: Request) -> None:
        self.request, self.stock_prepare, self.ran = request, engine.prepare_model_inputs, False

    def prepare_model_inputs(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self.request.batch = batch  # now on the device, and under 0.8's dynamic CP cut down to this rank's samples
        return self.stock_prepare(batch, *args, **kwargs)

    def forward(self, stock_forward: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        self.ran = True
        per_token = kwargs["logits_processor_args"]
        # verl lays the temperature out for us, so it carries the mask: it is negative where nobody reads the outputs.
        temperature = per_token["temperature"].values().clamp(min=MIN_TEMPERATURE)
        wanted = self.request.positions_to_score()
        per_token["temperature"] = torch.nested.nested_tensor_from_jagged(
            temperature if wanted is None else temperature.where(wanted, -temperature),
            per_token["temperature"].offsets(),
        )
        per_token |= self.request.top_k_inputs()
        kwargs["logits_processor"] = functools.partial(self.process, kwargs["logits_processor"])
        with defer_logits(model):
            return stock_forward(model, *args, **kwargs)

    def process(self, stock: Callable[..., Any], logits: Tensor, **per_token: Tensor) -> dict[str, Tensor]:
        request, results = self.request, {}
        top_k = {name: per_token.pop(name) for name in request.top_k_inputs()}
        scored, per_token["temperature"] = per_token["temperature"] > 0, per_token["temperature"].abs()  # padding has 0
        given = getattr(stock, "keywords", {}) | per_token
        unknown = why_unknown(_PROCESSOR, given, _PROCESSOR_TAKES, defaults_of(getattr(stock, "func", stock)))
        deferred = request.passes.to_score(logits, unknown)
        if deferred is not None:
            temperature = per_token["temperature"].clamp(min=MIN_TEMPERATURE)
            results = request.score(deferred, per_token["label"], temperature, scored, **top_k)
        if _centering.SCORES in results:
            from verl.models.mcore.util import get_thd_quant_align_size

            packing = {name: given[name] for name in _LAYOUT}
            packing["quant_align_size"] = get_thd_quant_align_size(request.engine.tf_config)
            results |= _centering.terms(request.loss_function, request.batch, results.pop(_centering.SCORES), **packing)
        if deferred is None or request.loss_needs_logits:
            return stock(real(logits), **per_token) | results
        if not deferred.computed:
            announce("Megatron")
        return results
