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
from contextlib import ExitStack
from functools import partial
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
from .replaced import replaced
from .transform import Transform

Result = TypeVar("Result")

# What each head's logits went through on its last call; None if they were read. Only speed depends on it.
_last_transform: WeakKeyDictionary[nn.Module, Transform | None] = WeakKeyDictionary()


class HeadCall(Generic[Result]):
    """One forward of the Transformers model `lm`. `score` may run twice, so it must have no side effects."""

    def __init__(self, lm: Any, score: Callable[[DeferredLogits], Result]) -> None:
        self.head, self.score, self.model_name = lm.get_output_embeddings(), score, type(lm).__name__
        self.vocab_size = getattr(lm.config.get_text_config(), "vocab_size", 0)
        self.grad_enabled = torch.is_grad_enabled()
        self.deferred = False  # whether the head has returned a stand-in
        self.fused = False  # whether `result` did without the real logits
        self._early: dict[Transform, Result] = {}  # what was scored inside the head's call
        self._stack = ExitStack()

    def __enter__(self) -> None:
        forward = self.head.forward

        @torch.compiler.disable
        def watched(*args: Any, **kwargs: Any) -> Any:
            with _OnLinear(self._linear):
                return forward(*args, **kwargs)

        self._stack.enter_context(replaced(self.head, "forward", watched))

    def __exit__(self, *_: Any) -> None:
        self._stack.close()

    def result(self, logits: Tensor) -> Result:
        """`score` of the logits that the model ended up with."""
        early, self._early = self._early, {}
        if not isinstance(logits, DeferredLogits):
            if not self.deferred:
                _warn(self.model_name, "its output layer is not one plain matmul over the whole vocabulary")
            logits = DeferredLogits.of_real(logits)
        self.fused = not logits.computed
        _last_transform[self.head] = logits.transform if self.fused else None
        if not (self.fused and logits.transform in early):
            return self.score(logits)
        tied = tree_map_only(Tensor, lambda x: tie(x, logits) if x.requires_grad else x, early[logits.transform])
        return tied if logits.requires_grad else tree_map_only(Tensor, Tensor.detach, tied)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        inputs = HeadInputs(input, weight, bias)
        plain = all(type(x) in (Tensor, nn.Parameter) for x in inputs.tensors.values())
        # A quantized layer calls linear inside its own autograd Function, which only a real tensor can leave.
        in_function = self.grad_enabled and inside_function()
        if self.deferred or in_function or not plain or weight.ndim != 2 or len(weight) < self.vocab_size:
            return _run(inputs)
        self.deferred = True
        on_read = partial(_warn_read, self.model_name)
        if getattr(self.head, "_is_fsdp_managed_module", False):
            if (expected := _last_transform.get(self.head, Transform())) is not None:
                self._early = {expected: self.score(expected.apply(DeferredLogits.of_head(inputs, _run, on_read)))}
            # For whoever reads the logits after FSDP has freed the weight. The copy dies with the stand-in.
            inputs = HeadInputs(input, weight.clone(), None if bias is None else bias.clone())
        upstream = [x for x in tree_leaves(list(self._early.values())) if isinstance(x, Tensor)]
        return DeferredLogits.of_head(inputs, _run, on_read, upstream)


class _OnLinear(TorchFunctionMode):
    def __init__(self, linear: Callable[..., Tensor]) -> None:
        super().__init__()
        self.linear = linear

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.linear if function is torch._C._nn.linear else function)(*args, **kwargs or {})


def _run(inputs: HeadInputs) -> Tensor:
    assert inputs.weight is not None
    return torch._C._nn.linear(inputs.hidden, inputs.weight, inputs.bias)


def _warn_read(model_name: str, operation: str) -> None:
    _warn(model_name, f"its logits go through `{operation}`")


def _warn(model_name: str, reason: str) -> None:
    warn_once(f"logitless computes {model_name}'s full logits: {reason}")
