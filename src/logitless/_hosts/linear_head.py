"""Makes a `torch.nn` head return a stand-in, while the caller runs a model.

    with HeadCall(lm, lambda logits: logits.logprobs(labels)) as call:
        output = model(**inputs)
    out = call.result(output.logits)

The head's own forward runs, and each `linear` in it whose result is as wide as the vocabulary is deferred. So a
wrapper's or a subclass's code round the matmul counts, and LoRA's second matmul is deferred too.
"""

import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from logitless.ops.dtensors import is_dtensor
from logitless.ops.warn import warn_fallback

from .head import HeadInputs
from .logits import DeferredLogits, HeadOutputs
from .obstacles import why_call_needs_logits, why_module_needs_logits
from .replaced import origin, replaced
from .scoring import next_habit

Result = TypeVar("Result")

DATA_PARALLEL = "nn.DataParallel gathers them on one device; use DistributedDataParallel"
_REPLICATE = "_replicate_for_data_parallel"
_NO_MATMUL = "its output layer is not one plain matmul over the whole vocabulary"


class HeadCall(Generic[Result]):
    """A block in which the head of `lm`, a Transformers model or else the head itself, returns stand-ins.

    `defaults` are options of the op for whoever scores them.
    """

    def __init__(
        self, lm: Any, score: Callable[[DeferredLogits], Result] | None = None, defaults: dict[str, Any] | None = None
    ) -> None:
        self.lm, self.score, self.defaults = lm, score, defaults or {}
        is_model = hasattr(lm, "get_output_embeddings")
        self.head = lm.get_output_embeddings() if is_model else lm
        listed = getattr(lm.config.get_text_config(), "vocab_size", 0) if is_model else lm.out_features
        self.width, self.vocab_size = sorted((listed, getattr(self.head, "out_features", listed)))
        self.fused = False  # whether `result` did without the real logits
        self.outputs: Callable[[], HeadOutputs | None] = lambda: None  # of the head's last call, while they are in use
        self.forward: Callable[..., Any] | None = None  # the model's, for a warning, if `lm.forward` is our own
        self._was_called = False
        self._swaps = ExitStack()

    @staticmethod
    def is_open_on(head: nn.Module) -> bool:
        return isinstance(vars(head).get("forward"), _Swap)

    @torch.compiler.disable
    def __enter__(self) -> "HeadCall[Result]":
        forward = self.head.forward
        forward = forward.stock if isinstance(forward, _Swap) else forward  # the inner of two blocks counts
        swaps: dict[str, Any] = {"forward": partial(self._forward, forward), _REPLICATE: self._replicate}
        for name, function in swaps.items():
            self._swaps.enter_context(replaced(self.head, name, _Swap(self.head, name, function)))
        return self

    @torch.compiler.disable
    def __exit__(self, error_type: Any, *_: Any) -> None:
        self._swaps.close()
        if not self._was_called and error_type is None:
            warn_bypassed(self.lm, origin(self.forward or self.lm.forward))

    @torch.compiler.disable
    def result(self, logits: Tensor, other_score: Callable[[DeferredLogits], Result] | None = None) -> Result:
        """`score`, or `other_score` if given, of the logits that the model ended up with."""
        score = other_score or self.score
        assert score is not None
        is_known_shard = isinstance(logits, DeferredLogits) and logits._virtual.values.head.mesh is not None
        if 2 * logits.shape[-1] <= self.vocab_size + 1 and _is_distributed() and not is_known_shard:
            raise ValueError(
                f"model returned logits {logits.shape[-1]} wide for a vocabulary of {self.vocab_size}: one rank's "
                "shard of a tensor-parallel output layer. Have the layer return the whole vocabulary"
            )
        if not isinstance(logits, DeferredLogits):
            logits = DeferredLogits.of_real(logits, defaults=self.defaults)
        self.fused = not logits.computed
        return score(logits)

    @torch.compiler.disable
    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._was_called = True
        if reason := why_module_needs_logits(self.head):
            self._warn(reason)
            return forward(*args, **kwargs)
        grad_enabled = torch.is_grad_enabled()
        outputs = HeadOutputs(partial(_warn_of_read, type(self.lm).__name__), next_habit(self.head))
        self.outputs = weakref.ref(outputs)

        def defer(*operands: Any) -> Tensor:
            with torch.set_grad_enabled(grad_enabled):
                return self._linear(outputs, *operands)

        mode = _OnLinear(defer, self.width)
        # Without gradients, Transformers' tensor parallelism would hand `linear` a bare shard.
        is_split = is_dtensor(self.head._parameters.get("weight"))
        with torch.set_grad_enabled(grad_enabled or is_split), mode, _without_deepspeeds_linear():
            output = forward(*args, **kwargs)
        if not mode.was_reached:
            self._warn(_NO_MATMUL)
        return output

    def _linear(self, outputs: HeadOutputs, given: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_split, places = is_dtensor(weight), getattr(given, "placements", None)
        hidden = given.to_local() if is_split and places and all(place.is_replicate() for place in places) else given
        if reason := why_call_needs_logits(HeadInputs(hidden, weight, bias).tensors):
            self._warn(reason)
            return torch._C._nn.linear(given, weight, bias)
        # The stand-in may be used when the weight is no longer gathered. ZeRO-3 only lets go of that memory, so a
        # view keeps it. FSDP frees it, so that takes a copy, which dies with the stand-in.
        under_fsdp = getattr(self.head, "_is_fsdp_managed_module", False)
        keep = Tensor.clone if under_fsdp else lambda x: x.view_as(x)
        kept = HeadInputs(
            hidden,
            keep(weight),
            None if bias is None else keep(bias),
            fsdp_weight=weight.detach() if under_fsdp and not is_split else None,
            defaults=self.defaults,
        )
        return outputs.add(kept, _run)

    def _replicate(self) -> nn.Module:
        """A replica copies the head's attributes, and our `forward` would have it run the original's weight."""
        self._swaps.close()
        self._was_called = True
        self._warn(DATA_PARALLEL)
        return self.head._replicate_for_data_parallel()

    def _warn(self, reason: str) -> None:
        warn_unfused(type(self.lm).__name__, reason)


class _Swap:
    """Takes the place of a head's method. A copy of the head that is made meanwhile gets the head's own method."""

    def __init__(self, head: nn.Module, name: str, function: Callable[..., Any]) -> None:
        own = vars(head).get(name) or partial(getattr(type(head), name), head)
        self.stock: Callable[..., Any] = own.stock if isinstance(own, _Swap) else own
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.stock,)


def _warn_of_read(model_name: str, operation: str) -> None:
    warn_unfused(model_name, f"its logits go through `{operation}`")


def warn_unfused(model_name: str, reason: str) -> None:
    warn_fallback(f"logitless computes {model_name}'s full logits: {reason}")


def warn_bypassed(lm: nn.Module, forward: str) -> None:
    """`forward` is the module and name of a forward that does without the model's output layer, or without ours."""
    advice = {
        "trl": "TRL scores the hidden states itself, so use logitless.adapters.trl.enable() instead",
        "liger_kernel": "pass liger_kernel_config={'fused_linear_cross_entropy': False} to keep Liger's other kernels",
    }
    fix = advice.get(forward.partition(".")[0], "patch the model last, and have its forward call the output layer")
    warn_fallback(f"logitless has no effect on this {type(lm).__name__}, whose forward is {forward}: {fix}")


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _without_deepspeeds_linear() -> AbstractContextManager[None]:
    """ZeRO-3 swaps `linear` for an autograd Function that does the same, inside which nothing can be deferred."""
    if "deepspeed" in sys.modules and origin(nn.functional.linear).startswith("deepspeed."):
        return replaced(nn.functional, "linear", torch._C._nn.linear)
    return nullcontext()


class _OnLinear(TorchFunctionMode):
    """Hands `defer` each `linear` with at least `width` outputs."""

    def __init__(self, defer: Callable[[Tensor, Tensor, Tensor | None], Tensor], width: int) -> None:
        super().__init__()
        self.defer, self.width, self.was_reached = defer, width, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if function is torch._C._nn.linear else function)(*args, **kwargs or {})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The parameters have `torch.nn.functional.linear`'s names."""
        if weight.ndim != 2 or weight.shape[0] < max(2, self.width) or isinstance(input, DeferredLogits):
            return torch._C._nn.linear(input, weight, bias)
        self.was_reached = True
        return self.defer(input, weight, bias)


def _run(inputs: HeadInputs) -> Tensor:
    assert inputs.weight is not None
    hidden = inputs.hidden
    if inputs.mesh is not None:
        from torch.distributed.tensor import DTensor

        hidden = DTensor.from_local(hidden, inputs.mesh, run_check=False)
    return torch._C._nn.linear(hidden, inputs.weight, inputs.bias)
