"""Send verl's FSDP engine down its unfused branch, with a stand-in where that branch has logits.

Its `prepare_model_inputs` already shifts, pads and Ulysses-splits the labels and the temperature. The model's own
forward runs, so its scale, softcap and FSDP's hooks all count. Only `prepare_model_outputs` is replaced.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from logitless._hosts.linear_head import HeadCall
from logitless._hosts.replaced import origin, replaced
from logitless.adapters._obstacles import defaults_of, why_replaced, why_unknown
from logitless.adapters._passes import real
from logitless.ops.arguments import MIN_TEMPERATURE
from logitless.ops.warn import warn_fallback

from . import _centering
from ._distillation import Split
from ._engine_config import why_configured
from ._host import VERL, announce
from ._request import FLAGS, Options, Request

ENGINE_MODULE = "verl.workers.engine.fsdp.transformer_impl"
# The settings of a batch that verl's `prepare_model_outputs` reads, and that `_Step` honours in its place.
_KNOWN_SETTINGS = {*FLAGS, "temperature", "use_remove_padding", "use_fused_kernels", "pad_mode", "max_response_length"}
_KNOWN_ARGUMENTS = ("output", "output_args", "micro_batch", "logits_processor_func")


def patch_engine(module: ModuleType) -> None:
    _check_seams(module)
    engine_class = module.FSDPEngineWithLMHead
    stock_build, stock_shard = engine_class._build_module, engine_class._build_fsdp_module
    stock_step = engine_class.forward_step

    def serves(engine: Any) -> bool:
        """Value models, VeOmni and FSDPTurbo have subclasses of this engine."""
        if isinstance(engine, module.FSDPEngineWithValueHead) or engine.engine_config.strategy not in ("fsdp", "fsdp2"):
            return False
        for name, expected in (("forward_step", __name__), ("prepare_model_outputs", ENGINE_MODULE)):
            if origin(getattr(engine, name)) != f"{expected}.{name}":
                warn_fallback(f"logitless leaves {type(engine).__name__} as it is: it has its own {name}")
                return False
        return True

    @functools.wraps(stock_build)
    def build_module(engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not serves(engine):
            return stock_build(engine, *args, **kwargs)
        Options.of(engine)  # refuses a bad one now, and not after the first rollout
        # verl's fused option would give the model's class a forward that never calls the head.
        engine.engine_config.use_fused_kernels = False
        with replaced(engine.model_config, "use_fused_kernels", False):
            return stock_build(engine, *args, **kwargs)

    @functools.wraps(stock_shard)
    def build_fsdp_module(engine: Any, *args: Any, **kwargs: Any) -> Any:
        offload = module.enable_activation_offloading
        if serves(engine):
            offload = functools.partial(_offload_all_but_the_head, offload)
        with replaced(module, "enable_activation_offloading", offload):
            return stock_shard(engine, *args, **kwargs)

    @functools.wraps(stock_step)
    def forward_step(engine: Any, micro_batch: Any, loss_function: Any, *args: Any, **kwargs: Any) -> Any:
        if not serves(engine):
            return stock_step(engine, micro_batch, loss_function, *args, **kwargs)
        request = Request(engine, Split("FSDP", engine.ulysses_sequence_parallel_size), micro_batch, loss_function)
        request.turn_verls_kernel_off()
        lm = _language_model(engine.module)
        if not request.passes.defers(_why_stock(module, engine, lm, micro_batch)):
            return stock_step(engine, micro_batch, loss_function, *args, **kwargs)

        with ExitStack() as stack:
            step = _Step(engine, lm, request, stack)
            stack.enter_context(replaced(engine, "prepare_model_inputs", step.prepare_model_inputs))
            stack.enter_context(replaced(engine, "prepare_model_outputs", step.prepare_model_outputs))
            result = stock_step(engine, micro_batch, loss_function, *args, **kwargs)
        if not step.ran:
            raise VERL.unsupported("it needs forward_step to call prepare_model_inputs and prepare_model_outputs")
        return result

    engine_class._build_module, engine_class._build_fsdp_module = build_module, build_fsdp_module
    engine_class.forward_step = forward_step


def _check_seams(module: ModuleType) -> None:
    VERL.require(module, "FSDPEngineWithLMHead")
    VERL.require(module, "FSDPEngineWithValueHead")
    VERL.require(module.FSDPEngineWithLMHead, "_build_module")
    VERL.require(module.FSDPEngineWithLMHead, "forward_step", "micro_batch", "loss_function")
    VERL.require(module.FSDPEngineWithLMHead, "prepare_model_inputs", "micro_batch")
    VERL.require(module.FSDPEngineWithLMHead, "prepare_model_outputs", "output")
    VERL.require(module.FSDPEngineWithLMHead, "_build_fsdp_module")
    VERL.require(module, "enable_activation_offloading")


def _language_model(model: nn.Module) -> Any:
    """The outermost Transformers model that names its output layer, under FSDP's and PEFT's wrappers."""
    from transformers import PreTrainedModel

    models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return next((lm for lm in models if lm.get_output_embeddings() is not None), None)


def _offload_all_but_the_head(enable: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """verl takes a head that FSDP shards alone for a layer, and runs it in autograd Functions, which need real logits.

    The head has no activations to offload, so verl is shown the model without it, as if the embeddings were tied.
    """
    lm = _language_model(model)
    head = None if lm is None else lm.get_output_embeddings()
    with ExitStack() as stack:
        for parent in list(model.modules()):
            if any(child is head for child in parent.children()):
                others = {name: child for name, child in parent._modules.items() if child is not head}
                stack.enter_context(replaced(parent, "_modules", others))
        enable(model, *args, **kwargs)


def _why_stock(module: ModuleType, engine: Any, lm: Any, batch: Any) -> str | None:
    if lm is None:
        return "the model's get_output_embeddings() returns None"
    # A later verl may take more from its logits when the batch says so. Its code then names that setting.
    named = set(batch.keys()).intersection(inspect.unwrap(engine.prepare_model_outputs).__code__.co_consts)
    settings = {key: batch[key] or None for key in sorted(named) if not isinstance(batch[key], Tensor)}
    return (
        why_unknown("prepare_model_outputs", settings, _KNOWN_SETTINGS, {})
        or why_configured(engine, engine.prepare_model_outputs)
        or why_replaced("verl", module, "logprobs_from_logits")
        or why_replaced("verl", module.verl_F, "entropy_from_logits", "calculate_sum_pi_squared_from_logits")
    )


class _Step:
    """One micro-batch. verl calls the two methods before and after the model."""

    def __init__(self, engine: Any, lm: Any, request: Request, stack: ExitStack) -> None:
        self.engine, self.lm, self.request, self.stack = engine, lm, request, stack
        self.stock_inputs, self.stock_outputs = engine.prepare_model_inputs, engine.prepare_model_outputs
        self.ran = False

    def prepare_model_inputs(self, micro_batch: Any, *args: Any, **kwargs: Any) -> Any:
        request = self.request
        request.batch = micro_batch  # now on the device
        model_inputs, output_args = self.stock_inputs(micro_batch, *args, **kwargs)
        packed = request.asks("use_remove_padding", default=True)
        for key in ("input_ids_rmpad_rolled", "temperature_rmpad" if packed else "temperature"):
            if key not in output_args:
                raise VERL.unsupported(f"it needs prepare_model_inputs to return {key}")

        label, self.offsets = output_args["input_ids_rmpad_rolled"], request.offsets
        self.layout: _Packed | _Padded
        if packed:
            self.layout = _Packed(request.token_count, len(label), self.engine.ulysses_sequence_parallel_size)
            label, temperature = label[None], output_args["temperature_rmpad"][None]
        else:
            self.layout = _Padded(self.offsets, model_inputs["input_ids"].shape[1])
            label, temperature = self.layout.lay_out(label), output_args["temperature"][:, None]
        wanted = request.positions_to_score()
        scored = self.layout.lay_out(
            label.new_ones(request.token_count, dtype=torch.bool) if wanted is None else wanted
        )
        top_k = {name: self.layout.lay_out(x.values()) for name, x in request.top_k_inputs().items()}
        temperature = temperature.clamp(min=MIN_TEMPERATURE)

        self.call = HeadCall(self.lm, lambda logits: request.score(logits, label, temperature, scored, **top_k))
        self.stack.enter_context(self.call)
        return model_inputs, output_args

    def prepare_model_outputs(self, output: Any, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        self.ran = True
        request, results = self.request, {}
        given = inspect.signature(self.stock_outputs).bind(output, *args, **kwargs).arguments
        unknown = why_unknown("prepare_model_outputs", given, _KNOWN_ARGUMENTS, defaults_of(self.stock_outputs))
        logits = request.passes.to_score(output.logits, unknown)
        if logits is not None:
            per_token = self.call.result(logits)
            terms = self._centering_terms(per_token.pop(_centering.SCORES)) if _centering.SCORES in per_token else {}
            flat = {name: self.layout.end_to_end(x) for name, x in per_token.items()} | terms
            results = {name: torch.nested.nested_tensor_from_jagged(x, self.offsets) for name, x in flat.items()}
        if logits is None or request.loss_needs_logits:
            output.logits = real(output.logits)
            return self.stock_outputs(output, *args, **kwargs) | results
        if not logits.computed:
            announce("FSDP")
        return results

    def _centering_terms(self, scores: Tensor) -> dict[str, Tensor]:
        """End to end. verl computes them on packed tokens."""
        terms = functools.partial(_centering.terms, self.request.loss_function, self.request.batch)
        if isinstance(self.layout, _Padded):
            return {name: x[0] for name, x in terms(self.layout.end_to_end(scores)[None]).items()}
        bucket = self.engine.pad_to_length_bucket if self.engine.pad_to_length else None
        return {name: self.layout.end_to_end(x) for name, x in terms(scores, pad_to_length_bucket=bucket).items()}


class _Packed:
    """The samples end to end in one row, padded at the end, and cut into a part for each Ulysses rank."""

    def __init__(self, tokens: int, tokens_per_rank: int, ulysses_ranks: int) -> None:
        self.tokens, self.padding = tokens, tokens_per_rank * ulysses_ranks - tokens
        self.split = ulysses_ranks > 1

    def lay_out(self, x: Tensor) -> Tensor:
        from verl.utils.ulysses import slice_input_tensor

        row = (torch.cat([x, x.new_zeros(self.padding, *x.shape[1:])]) if self.padding else x)[None]
        return slice_input_tensor(row, dim=1, padding=False) if self.split else row

    def end_to_end(self, x: Tensor) -> Tensor:
        from verl.utils.ulysses import gather_outputs_and_unpad

        whole = gather_outputs_and_unpad(x.squeeze(0), gather_dim=0) if self.split else x.squeeze(0)
        return whole[: self.tokens] if self.padding else whole


class _Padded:
    """A row for each sample, padded on the right."""

    def __init__(self, offsets: Tensor, width: int) -> None:
        self.present = torch.arange(width, device=offsets.device) < offsets.diff()[:, None]

    def lay_out(self, x: Tensor) -> Tensor:
        return x.new_zeros(*self.present.shape, *x.shape[1:]).index_put_((self.present,), x)

    def end_to_end(self, x: Tensor) -> Tensor:
        return x[self.present]
