"""Makes a `torch.nn` head return a stand-in, for one forward of a model that the caller runs.

    call = HeadCall(lm, lambda logits: logits.logprobs(labels))
    with call:
        output = model(**inputs)
    out = call.result(output.logits)

FSDP frees the gathered weight after the forward pass and gathers it again for backward. The op can share that
memory only if it runs inside the head's own call, before the model has shown how it scales or caps its logits.
So under FSDP `score` runs there with the transform of the last call, and again in `result` if that was wrong.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from logitless.ops.warn import warn_once

from .graph import inside_function, tie
from .head import HeadInputs
from .logits import DeferredLogits
from .replaced import origin, replaced
from .transform import Transform

Result = TypeVar("Result")

DATA_PARALLEL = "nn.DataParallel gathers them on one device; use DistributedDataParallel"
_NO_MATMUL = "its output layer is not one plain matmul over the whole vocabulary"

# What each head's logits went through on its last call; None if they were read. Only speed depends on it.
_last_transform: WeakKeyDictionary[nn.Module, Transform | None] = WeakKeyDictionary()


class HeadCall(Generic[Result]):
    """One forward of the Transformers model `lm`. `score` may run twice, so it must have no side effects.

    `defaults` are options of the op for whoever scores the stand-in.
    """

    def __init__(
        self, lm: Any, score: Callable[[DeferredLogits], Result], defaults: dict[str, Any] | None = None
    ) -> None:
        self.head, self.score, self.defaults = lm.get_output_embeddings(), score, defaults or {}
        self.model_name = type(lm).__name__
        self.vocab_size = getattr(lm.config.get_text_config(), "vocab_size", 0)
        self.grad_enabled = torch.is_grad_enabled()
        self.fused = False  # whether `result` did without the real logits
        self._obstacle: str | None = _NO_MATMUL  # None once the head has returned a stand-in
        self._early: dict[Transform, Result] = {}  # what was scored inside the head's call
        self._swaps = ExitStack()

    @torch.compiler.disable
    def __enter__(self) -> None:
        forward = self.head.forward

        @torch.compiler.disable
        def watched(*args: Any, **kwargs: Any) -> Any:
            with _OnLinear(self._linear), _without_deepspeeds_linear():
                return forward(*args, **kwargs)

        self._swaps.enter_context(replaced(self.head, "forward", watched))
        self._swaps.enter_context(replaced(self.head, "_replicate_for_data_parallel", self._replicate))

    @torch.compiler.disable
    def __exit__(self, error_type: Any, *_: Any) -> None:
        self._swaps.close()
        if self._obstacle and error_type is None:
            warn_unfused(self.model_name, self._obstacle)

    @torch.compiler.disable
    def result(self, logits: Tensor, other_score: Callable[[DeferredLogits], Result] | None = None) -> Result:
        """`score`, or `other_score` if given, of the logits that the model ended up with."""
        early, self._early = self._early, {}
        if not isinstance(logits, DeferredLogits):
            logits = DeferredLogits.of_real(logits, defaults=self.defaults)
        self.fused = not logits.computed
        _last_transform[self.head] = logits.transform if self.fused else None
        if other_score or not (self.fused and logits.transform in early):
            return (other_score or self.score)(logits)
        scored = early[logits.transform]
        return tie(scored, [logits]) if logits.requires_grad else tree_map_only(Tensor, Tensor.detach, scored)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Takes the place of `torch.nn.functional.linear`, whose parameters have these names."""
        inputs = HeadInputs(input, weight, bias, defaults=self.defaults)
        if self._obstacle is None or weight.ndim != 2 or len(weight) < self.vocab_size:
            return _run(inputs)
        self._obstacle = self._why_unfused(inputs)
        if self._obstacle:
            return _run(inputs)
        # The stand-in may be read when the weight is no longer gathered. ZeRO-3 only lets go of that memory, so a
        # view keeps it. FSDP frees it, so that takes a copy, which dies with the stand-in.
        under_fsdp = getattr(self.head, "_is_fsdp_managed_module", False)
        keep = Tensor.clone if under_fsdp else lambda x: x.view_as(x)
        if under_fsdp and (expected := _last_transform.get(self.head, Transform())) is not None:
            self._early = {expected: self.score(expected.apply(DeferredLogits.of_head(inputs, _run, self._on_read)))}
        kept = replace(inputs, weight=keep(weight), bias=None if bias is None else keep(bias))
        upstream = [x for x in tree_leaves(list(self._early.values())) if isinstance(x, Tensor)]
        return DeferredLogits.of_head(kept, _run, self._on_read, upstream)

    def _why_unfused(self, inputs: HeadInputs) -> str | None:
        for name, x in inputs.tensors.items():
            if type(x) not in (Tensor, nn.Parameter):
                return f"its output layer's {name} is a {type(x).__name__}, not a plain tensor"
        if self.grad_enabled and inside_function():  # only a real tensor can carry a gradient out of it
            return "its output layer runs inside a torch.autograd.Function, as a quantized layer does"
        return None

    def _on_read(self, operation: str) -> None:
        _last_transform[self.head] = None
        warn_unfused(self.model_name, f"its logits go through `{operation}`")

    def _replicate(self) -> nn.Module:
        """A replica copies the head's attributes, and our `forward` would have it run the original's weight."""
        self._swaps.close()
        self._obstacle = DATA_PARALLEL
        return self.head._replicate_for_data_parallel()


def warn_unfused(model_name: str, reason: str) -> None:
    warn_once(f"logitless computes {model_name}'s full logits: {reason}")


def _without_deepspeeds_linear() -> AbstractContextManager[None]:
    """ZeRO-3 swaps `linear` for an autograd Function that does the same, inside which nothing can be deferred."""
    if origin(nn.functional.linear).startswith("deepspeed."):
        return replaced(nn.functional, "linear", torch._C._nn.linear)
    return nullcontext()


class _OnLinear(TorchFunctionMode):
    def __init__(self, linear: Callable[..., Tensor]) -> None:
        super().__init__()
        self.linear = linear

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.linear if function is torch._C._nn.linear else function)(*args, **kwargs or {})


def _run(inputs: HeadInputs) -> Tensor:
    assert inputs.weight is not None
    return torch._C._nn.linear(inputs.hidden, inputs.weight, inputs.bias)
