"""Megatron's output layer with its matmul deferred, and its gradients sent where Megatron would put them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logitless._hosts.head import HeadInputs
from logitless._hosts.logits import HeadOutputs
from logitless._hosts.obstacles import why_call_needs_logits
from logitless._hosts.per_thread import current, redirected
from logitless._hosts.scoring import next_habit
from logitless.ops.grad_sink import WeightAndGradSink

from ._model import tp_group, vocabulary_layers
from ._options import patch_options
from ._reasons import own_logits, warn_unfused

_LOGITS_USED = "code between its output layer and its loss reads or changes them"


def deferring_head(lm: Any, defer_gathered: bool) -> AbstractContextManager[None]:
    """Within the block, `ColumnParallelLinear.forward` gives a stand-in when it runs as `lm`'s output layer.

    The forward of a subclass or of an adapter still runs around that, so the stand-in sees its scale, softcap or sum.
    """
    return redirected(lm.output_layer, "forward", partial(_forward, lm, defer_gathered))


@torch.compiler.disable  # the compiler cannot make a stand-in
def _forward(lm: Any, defer_gathered: bool, /, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.tensor_parallel import ColumnParallelLinear

    head, layers, real_matmul = lm.output_layer, vocabulary_layers(lm), current(ColumnParallelLinear.forward)
    outputs: HeadOutputs | None = None

    def matmul(layer: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal outputs
        if layer not in layers:
            return real_matmul(layer, *args, **kwargs)
        outputs = outputs or HeadOutputs(lambda _: warn_unfused(lm, _LOGITS_USED), next_habit(head))
        return _defer_matmul(lm, layer, partial(real_matmul, layer), outputs, defer_gathered, *args, **kwargs)

    with redirected(ColumnParallelLinear, "forward", matmul):
        output = type(head).forward(head, *args, **kwargs)
    if not (outputs or kwargs.get("output_cross_entropy_loss")):
        warn_unfused(lm, own_logits(head))
    return output


def _defer_matmul(
    lm: Any,
    layer: Any,
    real_matmul: Callable[..., Any],
    outputs: HeadOutputs,
    defer_gathered: bool,
    input_: Tensor,
    weight: Tensor | None = None,
    runtime_gather_output: bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """From `input_` on, the arguments and the result are those of `ColumnParallelLinear.forward`."""
    group = tp_group(lm)
    weight = layer.weight if weight is None else weight

    def run(hidden: Tensor) -> Any:
        return real_matmul(hidden, weight, runtime_gather_output, *args, **kwargs)

    split = group.size() > 1
    gathered = split and bool(layer.gather_output if runtime_gather_output is None else runtime_gather_output)
    if weight is None or input_.ndim != 3 or gathered and not defer_gathered:
        return run(input_)
    inputs = MegatronHead(
        input_,
        weight,
        bias=None if layer.skip_bias_add else layer.bias,
        group=group if split else None,
        gathered=gathered,
        sequence_parallel=split and layer.sequence_parallel,
        reduce_hidden_grad=layer.sequence_parallel or layer.allreduce_dgrad or not layer.disable_grad_reduce,
        into_main_grad=layer.gradient_accumulation_fusion,
        defaults=patch_options(lm),
    )
    if reason := why_call_needs_logits(inputs.tensors):
        warn_unfused(lm, reason)
        return run(input_)
    logits = outputs.add(inputs, lambda given: run(given.hidden)[0])
    return logits, layer.bias if layer.skip_bias_add else None


@dataclass(frozen=True, eq=False)
class MegatronHead(HeadInputs):
    """`hidden` is [s, b, H], or [s/tp, b, H] under sequence parallelism."""

    reduce_hidden_grad: bool = True
    into_main_grad: bool = False

    def aliased(self) -> "MegatronHead":
        return replace(self, hidden=self.hidden.view_as(self.hidden))  # the real layer takes its own parameters

    def with_whole_sequence(self) -> "MegatronHead":
        from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

        if not self.sequence_parallel:
            return self
        # The op then sums the gradient over the ranks, so the gather's backward only takes this rank's part.
        gather = partial(gather_from_sequence_parallel_region, tensor_parallel_output_grad=False, group=self.group)
        states: Any = {name: gather(x) for name, x in self.tensors.items() if name.endswith("hidden")}
        return replace(self, **states, sequence_parallel=False)

    def with_adapter(self, adapter: HeadInputs, scale: float) -> HeadInputs | None:
        from megatron.core.tensor_parallel import scatter_to_sequence_parallel_region

        if not isinstance(adapter, MegatronHead) or adapter.reduce_hidden_grad != self.reduce_hidden_grad:
            return None
        if self.sequence_parallel and not adapter.sequence_parallel:  # as in Megatron-Bridge's LoRA
            part = scatter_to_sequence_parallel_region(adapter.hidden, group=self.group)
            adapter = replace(adapter, hidden=part, sequence_parallel=True)
        return super().with_adapter(adapter, scale)

    def weight_and_sink(self) -> WeightAndGradSink:
        if self.into_main_grad and hasattr(self.weight, "main_grad"):
            target = _MainGrad(self.weight)
            return WeightAndGradSink(self.weight, target.buffer, target.finish, self.reduce_hidden_grad)
        return WeightAndGradSink(self.weight, reduce_hidden_grad=self.reduce_hidden_grad)


class _MainGrad:
    """gradient_accumulation_fusion: dW goes straight into `weight.main_grad`."""

    def __init__(self, weight: Any) -> None:
        self.weight = weight
        self.scratch: Tensor | None = None

    def buffer(self) -> Tensor:
        main_grad = self.weight.main_grad
        if main_grad.dtype == torch.float32:
            return main_grad
        self.scratch = torch.zeros_like(main_grad, dtype=torch.float32)
        return self.scratch

    def finish(self) -> Any:
        weight = self.weight
        if self.scratch is not None:
            weight.main_grad.add_(self.scratch)
            self.scratch = None
        if not hasattr(weight, "grad_added_to_main_grad"):  # no DDP
            return None
        # DDP's hook wants a gradient. A ZeroTensor has no memory and can be added to any other gradient, so the
        # flag that tells DDP to drop the gradient stays unset, and a tied embedding keeps its share.
        return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)
