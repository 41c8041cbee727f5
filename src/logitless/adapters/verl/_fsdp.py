"""Send verl's FSDP engine down its unfused branch, with a stand-in where that branch has logits.

Its `prepare_model_inputs` already shifts, pads and Ulysses-splits the labels and the temperature. The model's own
forward runs, so its scale, softcap and FSDP's hooks all count. Only `prepare_model_outputs` is replaced.
"""

import functools
import inspect
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from logitless._hosts.linear_head import HeadCall
from logitless._hosts.replaced import origin, replaced
from logitless.ops.arguments import MIN_TEMPERATURE
from logitless.ops.warn import warn_once

from ._host import VERL, announce, warn_full_logits
from ._request import FLAGS, Options, Request

ENGINE_MODULE = "verl.workers.engine.fsdp.transformer_impl"
# The settings of a batch that verl's `prepare_model_outputs` reads, and that `_Step` honours in its place.
_KNOWN_SETTINGS = {*FLAGS, "temperature", "use_remove_padding", "use_fused_kernels", "pad_mode", "max_response_length"}


def patch_engine(module: ModuleType) -> None:
    _check_seams(module)
    engine_class = module.FSDPEngineWithLMHead
    stock_build, stock_step = engine_class._build_module, engine_class.forward_step

    def serves(engine: Any) -> bool:
        """Value models, VeOmni and FSDPTurbo have subclasses of this engine."""
        if isinstance(engine, module.FSDPEngineWithValueHead) or engine.engine_config.strategy not in ("fsdp", "fsdp2"):
            return False
        for name, expected in (("forward_step", __name__), ("prepare_model_outputs", ENGINE_MODULE)):
            if origin(getattr(engine, name)) != f"{expected}.{name}":
                warn_once(f"logitless leaves {type(engine).__name__} as it is: it has its own {name}")
                return False
        return True

    @functools.wraps(stock_build)
    def build_module(engine: Any) -> Any:
        if not serves(engine):
            return stock_build(engine)
        Options.of(engine)  # refuses a bad one now, and not after the first rollout
        # verl's fused option would give the model's class a forward that never calls the head.
        engine.engine_config.use_fused_kernels = False
        with replaced(engine.model_config, "use_fused_kernels", False):
            return stock_build(engine)

    @functools.wraps(stock_step)
    def forward_step(engine: Any, micro_batch: Any, loss_function: Any, *args: Any, **kwargs: Any) -> Any:
        if not serves(engine):
            return stock_step(engine, micro_batch, loss_function, *args, **kwargs)
        module.tu.assign_non_tensor(micro_batch, use_fused_kernels=False)
        request = Request("FSDP", micro_batch, loss_function, Options.of(engine))
        _refuse_unknown_settings(engine, micro_batch)
        lm = _language_model(engine.module)
        reason = "the model's get_output_embeddings() returns None" if lm is None else request.why_logits_needed()
        if reason:
            warn_full_logits(reason)
            return stock_step(engine, micro_batch, loss_function, *args, **kwargs)

        with ExitStack() as stack:
            step = _Step(engine, lm, request, stack)
            stack.enter_context(replaced(engine, "prepare_model_inputs", step.prepare_model_inputs))
            stack.enter_context(replaced(engine, "prepare_model_outputs", step.prepare_model_outputs))
            result = stock_step(engine, micro_batch, loss_function, *args, **kwargs)
        if not step.ran:
            raise VERL.unsupported("it needs forward_step to call prepare_model_inputs and prepare_model_outputs")
        return result

    engine_class._build_module, engine_class.forward_step = build_module, forward_step


def _check_seams(module: ModuleType) -> None:
    VERL.require(module, "FSDPEngineWithLMHead")
    VERL.require(module, "FSDPEngineWithValueHead")
    VERL.require(module.FSDPEngineWithLMHead, "_build_module")
    VERL.require(module.FSDPEngineWithLMHead, "forward_step", "micro_batch", "loss_function")
    VERL.require(module.FSDPEngineWithLMHead, "prepare_model_inputs", "micro_batch")
    VERL.require(module.FSDPEngineWithLMHead, "prepare_model_outputs", "output")


def _language_model(model: nn.Module) -> Any:
    """The outermost Transformers model that names its output layer, under FSDP's and PEFT's wrappers."""
    from transformers import PreTrainedModel

    models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return next((lm for lm in models if lm.get_output_embeddings() is not None), None)


def _refuse_unknown_settings(engine: Any, batch: Any) -> None:
    """A later verl may take more from its logits when the batch says so. Its code then names that setting."""
    named = inspect.unwrap(engine.prepare_model_outputs).__code__.co_consts
    for key in set(batch.keys()).intersection(named) - _KNOWN_SETTINGS:
        if not isinstance(batch[key], Tensor) and batch[key]:
            raise VERL.unsupported(f"it needs a prepare_model_outputs without {key}, which it would ignore")


class _Step:
    """One micro-batch. verl calls the two methods before and after the model."""

    def __init__(self, engine: Any, lm: Any, request: Request, stack: ExitStack) -> None:
        self.engine, self.lm, self.request, self.stack = engine, lm, request, stack
        self.stock_prepare = engine.prepare_model_inputs
        self.ran = False

    def prepare_model_inputs(self, micro_batch: Any) -> Any:
        request = self.request
        request.batch = micro_batch  # now on the device
        model_inputs, output_args = self.stock_prepare(micro_batch=micro_batch)
        packed = request.asks("use_remove_padding", default=True)
        for key in ("input_ids_rmpad_rolled", "temperature_rmpad" if packed else "temperature"):
            if key not in output_args:
                raise VERL.unsupported(f"it needs prepare_model_inputs to return {key}")

        ids, label = micro_batch["input_ids"], output_args["input_ids_rmpad_rolled"]
        self.offsets = ids.offsets()
        self.layout: _Packed | _Padded
        if packed:
            self.layout = _Packed(len(ids.values()), len(label), self.engine.ulysses_sequence_parallel_size)
            label, temperature = label[None], output_args["temperature_rmpad"][None]
        else:
            self.layout = _Padded(self.offsets, model_inputs["input_ids"].shape[1])
            label, temperature = self.layout.lay_out(label), output_args["temperature"][:, None]
        wanted = request.positions_to_score()
        scored = self.layout.lay_out(torch.ones_like(ids.values(), dtype=torch.bool) if wanted is None else wanted)
        teacher = {name: self.layout.lay_out(x.values()) for name, x in request.teacher().items()}
        temperature = temperature.clamp(min=MIN_TEMPERATURE) * scored

        self.call = HeadCall(self.lm, lambda logits: request.score(logits, label, temperature, **teacher))
        self.stack.enter_context(self.call)
        return model_inputs, output_args

    def prepare_model_outputs(self, output: Any, *_: Any, **__: Any) -> dict[str, Tensor]:
        results = self.call.result(output.logits)
        self.ran = True
        if self.call.fused:
            announce("FSDP")
        jagged = torch.nested.nested_tensor_from_jagged
        return {name: jagged(self.layout.end_to_end(x), self.offsets) for name, x in results.items()}


class _Packed:
    """The samples end to end in one row, padded at the end, and cut into a part for each Ulysses rank."""

    def __init__(self, tokens: int, tokens_per_rank: int, ulysses_ranks: int) -> None:
        self.tokens, self.padding = tokens, tokens_per_rank * ulysses_ranks - tokens
        self.split = ulysses_ranks > 1

    def lay_out(self, x: Tensor) -> Tensor:
        from verl.utils.ulysses import slice_input_tensor

        row = torch.cat([x, x.new_zeros(self.padding, *x.shape[1:])])[None]
        return slice_input_tensor(row, dim=1, padding=False) if self.split else row

    def end_to_end(self, x: Tensor) -> Tensor:
        from verl.utils.ulysses import gather_outputs_and_unpad

        whole = gather_outputs_and_unpad(x[0], gather_dim=0) if self.split else x[0]
        return whole[: self.tokens]


class _Padded:
    """A row for each sample, padded on the right."""

    def __init__(self, offsets: Tensor, width: int) -> None:
        self.present = torch.arange(width, device=offsets.device) < offsets.diff()[:, None]

    def lay_out(self, x: Tensor) -> Tensor:
        return x.new_zeros(*self.present.shape, *x.shape[1:]).index_put_((self.present,), x)

    def end_to_end(self, x: Tensor) -> Tensor:
        return x[self.present]
