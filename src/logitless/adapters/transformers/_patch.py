"""Makes a causal LM return a stand-in for its logits, and undoes that.

No forward and no loss is copied. The model's own loss, or the trainer's, runs on the stand-in.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from logitless._hosts.linear_head import DATA_PARALLEL, HeadCall, warn_bypassed, warn_unfused
from logitless._hosts.obstacles import why_module_needs_logits
from logitless._hosts.options import SETTINGS, PatchReport, checked_options
from logitless._hosts.replaced import origin, replaced
from logitless.adapters._log import transformers_logger
from logitless.ops import checks
from logitless.ops.dtensors import is_dtensor

from ._model import causal_lm
from ._smoothing import fuse_label_smoother

_OPTIONS = (*SETTINGS, "vocab_size")
_STATE = "_logitless_patch"
_CACHES = ("past_key_values", "cache_params")
_STOCK_LOSS = "transformers.loss.loss_utils.ForCausalLMLoss"


def patch(model: nn.Module, *, without_labels: bool = False, **options: Any) -> PatchReport:
    """Makes `model(**batch, labels=labels)` return a stand-in for its logits, on which its loss needs no memory.

    The real logits are computed only if some code needs them. Patching again replaces the options.

    Args:
        model: A causal LM, bare or inside PEFT, DDP, FSDP or DeepSpeed. It may also be wrapped afterwards.
        without_labels: Also in calls without labels, for a trainer that computes its loss from the logits.
            Generation, and any call with a cache, is left as it is.
        options: `skip_mass`, `tolerance`, `memory_budget`, `vocab_size`, `logit_dtype` and `backend`, as in the op.
    """
    lm = causal_lm(model)
    checks.check_flag("without_labels", without_labels)
    _check_options(lm, options)
    _remove(lm)
    fuse_label_smoother()
    state = _Patch(lm, options, without_labels)
    setattr(lm, _STATE, state)
    state.install()
    reason = _why_unfused(lm)
    return PatchReport("unfused" if reason else "fused", reason)


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. A model that is not patched stays as it is."""
    _remove(causal_lm(model))


class _Patch:
    """Kept on the model. It has no closures, so that a copy or a pickle of the model gets its own."""

    def __init__(self, lm: Any, options: dict[str, Any], without_labels: bool) -> None:
        self.lm, self.options, self.without_labels = lm, options, without_labels
        self.is_on, self.is_generating = True, False
        self.positional = list(inspect.signature(type(lm).forward).parameters)[1:]
        self.methods: dict[str, _Method] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        fuse_label_smoother()

    def install(self) -> None:
        lm = self.lm
        self.methods = {"forward": _Forward(self, "forward")}
        self.methods["_replicate_for_data_parallel"] = _Replicate(self, "_replicate_for_data_parallel")
        self.methods["__getstate__"] = _GetState(self, "__getstate__")
        if self.without_labels:
            self.methods["generate"] = _Generate(self, "generate")
        if "_original_forward" in vars(lm):  # Accelerate's unwrap_model follows __wrapped__ until it finds this
            self.methods["_original_forward"] = _Forward(self, "_original_forward")
            vars(self.methods["forward"])["__wrapped__"] = self.methods["_original_forward"]
        vars(lm).update(self.methods)
        self.hook = lm.base_model.register_forward_pre_hook(self.warn_if_bypassed)

    def warn_if_bypassed(self, *_: Any) -> None:
        """A trainer may put its own forward in the place of ours, and call the backbone from there."""
        if torch.compiler.is_compiling() or vars(self.lm).get("forward") is self.methods["forward"]:
            return
        frames: list[FrameType] = []
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code is _Forward.__call__.__code__:
                return
            frames.append(frame)
            frame = frame.f_back
        for frame in frames:
            if frame.f_code.co_name.endswith("forward") and id(frame.f_locals.get("self")) == id(self.lm):
                warn_bypassed(self.lm, f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}")
                return


class _Method:
    """Takes the place of the model's attribute `name`."""

    def __init__(self, state: _Patch, name: str) -> None:
        self.state, self.name = state, name
        previous = vars(state.lm).get(name)
        # The class's own method is looked up at each call, and a pickle could not name it once we are in its place.
        self.plain_name = name.removeprefix("_original_")
        is_plain = getattr(previous, "__func__", None) is getattr(type(state.lm), self.plain_name)
        self.was_set, self.previous = previous is not None, None if is_plain else previous

    @property
    def stock(self) -> Callable[..., Any]:
        lm = self.state.lm
        return self.previous or functools.partial(getattr(type(lm), self.plain_name), lm)

    @property
    def __signature__(self) -> inspect.Signature:
        """The Trainer picks a batch's columns by it."""
        return inspect.signature(self.stock)


class _Forward(_Method):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A call that is left as it is must stay traceable, since generation compiles it as one graph."""
        state = self.state
        if args and args[0] is state.lm:  # older Accelerate releases bind whatever they unwrap
            args = args[1:]
        given = dict(zip(state.positional, args)) | kwargs  # noqa: B905 (the compiler cannot trace `strict`)
        # A Trainer with a loss of its own keeps the labels from the model, but still passes the number of them.
        has_labels = given.get("labels") is not None or given.get("num_items_in_batch") is not None
        generates = state.is_generating or any(given.get(name) is not None for name in _CACHES)
        if state.is_on and (has_labels or state.without_labels and not generates):
            return self._deferred(args, kwargs)
        if state.is_on and not torch.compiler.is_compiling() and not generates:
            _warn_if_training(state.lm)
        return self.stock(*args, **kwargs)

    def _deferred(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        lm, options = self.state.lm, self.state.options
        with ExitStack() as stack:
            call = _enter(stack, lm, options, self.stock)
            output = self.stock(*args, **kwargs)
            _announce(call)
        return output


class _Generate(_Method):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self.state, "is_generating", True):
            return self.stock(*args, **kwargs)


class _GetState(_Method):
    def __call__(self) -> Any:
        """Accelerate up to 1.15 binds the `forward` that it unwraps, and a bound method is copied by name alone."""
        attributes = vars(self.state.lm)
        if isinstance(forward := getattr(attributes.get("forward"), "__func__", None), _Forward):
            attributes["forward"] = forward
        return self.stock()


class _Replicate(_Method):
    def __call__(self) -> nn.Module:
        """A replica copies the model's attributes, and our `forward` would have it run the original's weights."""
        warn_unfused(type(self.state.lm).__name__, DATA_PARALLEL)
        replica = self.stock()
        _restore_methods(replica, vars(replica).pop(_STATE))
        return replica


@torch.compiler.disable
def _enter(stack: ExitStack, lm: Any, options: dict[str, Any], forward: Callable[..., Any]) -> HeadCall | None:
    if options.get("vocab_size") and origin(lm.loss_function) == _STOCK_LOSS:
        loss = functools.partial(_loss_without_padding, lm.loss_function, options["vocab_size"])
        stack.enter_context(replaced(lm, "_loss_function", loss))
    call: HeadCall = HeadCall(lm, defaults=options)
    if HeadCall.is_open_on(call.head):  # the caller defers the logits, with its own options
        return None
    call.forward = forward
    return stack.enter_context(call)


def _loss_without_padding(
    stock: Callable[..., Tensor], width: int, /, logits: Tensor, labels: Any, vocab_size: int, *args: Any, **kwargs: Any
) -> Tensor:
    return stock(logits[..., :width], labels, min(width, vocab_size), *args, **kwargs)


@torch.compiler.disable
def _announce(call: HeadCall | None) -> None:
    if call and (outputs := call.outputs()) and not outputs.passes.logits_exist:
        announce_once()


@functools.cache
def announce_once() -> None:
    transformers_logger.info("logitless computes the model's loss without logits")


def _warn_if_training(lm: Any) -> None:
    if lm.training and torch.is_grad_enabled() and not HeadCall.is_open_on(lm.get_output_embeddings()):
        warn_unfused(type(lm).__name__, "it is trained without labels; use patch(model, without_labels=True)")


def _remove(lm: Any) -> None:
    if (state := vars(lm).pop(_STATE, None)) is not None:
        state.is_on = False  # this disarms a method that someone else has wrapped since
        state.hook.remove()
        _restore_methods(lm, state)


def _restore_methods(lm: Any, state: _Patch) -> None:
    attributes = vars(lm)
    for name, method in list(attributes.items()):
        if isinstance(method, _Method) and method.state is state:
            if method.was_set or name != method.name:
                attributes[name] = method.previous or MethodType(getattr(type(lm), method.plain_name), lm)
            else:
                del attributes[name]


def _why_unfused(lm: Any) -> str | None:
    """What shows without a call. What the model's code does with its logits shows at the first one."""
    head = lm.get_output_embeddings()
    if (forward := origin(type(lm).forward)).startswith("liger_kernel."):
        return f"its forward is {forward}"
    for weight in head.parameters():
        if type(weight) is not nn.Parameter and not is_dtensor(weight):
            return f"its output layer's weight is a {type(weight).__name__}, not a plain tensor"
        if weight.dtype not in checks.FLOATS:
            return f"its output layer's weight is in {weight.dtype}"
    return why_module_needs_logits(head)


def _check_options(lm: Any, options: dict[str, Any]) -> None:
    for name in options.keys() - set(_OPTIONS):
        raise TypeError(
            f"{name}={options[name]!r} was passed, but patch keeps the model's own loss and takes only "
            f"{', '.join(_OPTIONS)}. Use causal_lm_logprobs for the other options"
        )
    checked_options(**options)
    if options.get("vocab_size") is not None:
        checks.check_integer("vocab_size", options["vocab_size"], 1, lm.config.get_text_config().vocab_size)
