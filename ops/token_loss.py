"""`linear_token_loss`: calls the user's loss on each chunk of tokens, and differentiates it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.statistics import Upstream
from . import run
from .arguments import Call, parse, without_sink
from .checks import check_on_device, check_tensor
from .grad_sink import WeightAndGradSink
from .logprobs import flat_logprobs, with_defaults
from .plan import Plan, Schedule, plan_for, two_passes_suffice
from .result import LogProbs, assemble, map_fields, unflatten
from .torch_private import is_traced_by_make_fx, untraced
from .types import Inputs, Outputs

LossFunction = Callable[..., Tensor]


def linear_token_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor | None,
    loss_fn: LossFunction,
    *per_token: Tensor,
    **options: Any,
) -> tuple[Tensor, LogProbs]:
    """A loss that is a sum over tokens, in three matmuls instead of the four of `linear_logprobs`.

    Args:
        hidden, weight, labels, **options: As in `linear_logprobs`.
        loss_fn: Called as `loss_fn(chunk, *per_token_chunks)` on flat chunks of n tokens, where `chunk` is a
            `LogProbs`. Returns n losses, each of which depends on its own token alone. Those of unscored
            tokens are dropped. After several chunks it is called once more, on all the tokens, to check that.
        *per_token: Tensors whose leading dimensions are labels', such as advantages. They get no gradient.

    Returns:
        The sum of the scored tokens' losses, differentiable in hidden, weight, bias and low_rank; and the tokens'
        `LogProbs`, detached.
    """
    return token_loss_with_sink(hidden, without_sink(weight), labels, loss_fn, *per_token, **options)


def log_likelihood(out: LogProbs, counted: Tensor | None = None) -> Tensor:
    """The `loss_fn` of a trainer's plain cross entropy. It needs none of the checks that a user's gets."""
    return out.log_probs if counted is None else torch.where(counted, out.log_probs, 0)


def token_loss_with_sink(
    hidden: Tensor,
    weight: WeightAndGradSink,
    labels: Tensor | None,
    loss_fn: LossFunction,
    *per_token: Tensor,
    **options: Any,
) -> tuple[Tensor, LogProbs]:
    """`linear_token_loss` for the Megatron patch and the adapters. See `logprobs_with_sink`."""
    if torch.compiler.is_dynamo_compiling():  # the chunk loop calls autograd, which a graph cannot hold
        return torch.compiler.disable(token_loss_with_sink)(hidden, weight, labels, loss_fn, *per_token, **options)
    if torch.compiler.is_exporting() or is_traced_by_make_fx():
        raise RuntimeError(
            "linear_token_loss calls autograd, which make_fx and torch.export cannot record. Use linear_logprobs"
        )
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (LogProbs, *per_token), got {type(loss_fn).__name__}")
    call = parse(hidden, weight, labels, with_defaults(options))
    extras = [_flatten(f"per_token[{i}]", x, call) for i, x in enumerate(per_token)]
    if loss_fn is log_likelihood and two_passes_suffice(call.inputs, call.options):
        result = flat_logprobs(call)
        return log_likelihood(result, *extras).sum(), unflatten(map_fields(Tensor.detach, result), call.shape)
    scored = call.inputs.labels != call.options.ignore_index

    plan = plan_for(call.inputs, call.options, call.needs, "token loss")
    if isinstance(plan, Plan) and plan.schedule is Schedule.ONE_PASS and call.inputs.token_count:
        loss, result = _in_one_pass(plan, call, loss_fn, extras, scored)
    else:
        result = flat_logprobs(call)
        loss = _token_losses(loss_fn, result, extras, scored).sum()
        result = map_fields(Tensor.detach, result)
    return loss, unflatten(result, call.shape)


def _flatten(name: str, x: Tensor, call: Call) -> Tensor:
    check_tensor(name, x, None, call.inputs.labels)
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad but would get none. Detach it, or use linear_logprobs")
    shape = call.shape
    leading, rest = x.shape[: len(shape)], x.shape[len(shape) :]
    if len(leading) != len(shape) or any(a not in (1, b) for a, b in zip(leading, shape, strict=True)):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but its leading dimensions must be labels' "
            f"{tuple(shape)}, or 1 where it broadcasts"
        )
    return x.expand(shape + rest).reshape(shape.numel(), *rest)


def _token_losses(loss_fn: LossFunction, result: LogProbs, extras: Sequence[Tensor], scored: Tensor) -> Tensor:
    losses = loss_fn(map_fields(Tensor.clone, result), *extras)  # a copy, because loss_fn may change it in place
    if not isinstance(losses, Tensor) or losses.shape != scored.shape:
        got = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise ValueError(f"loss_fn must return one loss per token, shape {tuple(scored.shape)}, but gave {got}")
    return torch.where(scored, losses.float(), 0)


def _in_one_pass(
    plan: Plan, call: Call, loss_fn: LossFunction, extras: Sequence[Tensor], scored: Tensor
) -> tuple[Tensor, LogProbs]:
    results: list[LogProbs] = []
    losses: list[Tensor] = []
    # The check needs them as they are now, and loss_fn may change its chunks of them in place.
    unchanged = [x.clone() for x in extras] if len(plan.chunks) > 1 else []

    def chunk_loss(tokens: slice, chunk: Inputs, outputs: Outputs) -> tuple[Tensor, Upstream]:
        leaves = {
            name: x.detach().requires_grad_()
            for name, x in zip(Upstream._fields, outputs, strict=False)
            if x is not None
        }
        # This small graph is used up here. The hooks hide it from those of activation checkpointing.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_with_version, _if_unchanged):
            result = assemble(outputs._replace(**leaves), call._replace(inputs=chunk))
            by_token = _token_losses(loss_fn, result, [x[tokens] for x in extras], scored[tokens])
            loss = by_token.sum()
        results.append(map_fields(Tensor.detach, result))
        losses.append(by_token.detach())
        if not loss.requires_grad:
            return loss, Upstream()
        _refuse_other_parameters(loss, list(leaves.values()))
        # Handing so small a graph to the device's thread and back takes longer than running it.
        with torch.autograd.set_multithreading_enabled(False):
            grads = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
        return loss.detach(), Upstream(**dict(zip(leaves, grads, strict=True)))

    inputs = call.inputs
    loss = run.fused_passes().OnePass.apply(plan, inputs, call.group, call.sink, chunk_loss, *inputs[: len(call.needs)])
    if len(results) == 1:
        return loss, results[0]
    result = map_fields(lambda *chunks: torch.cat(chunks), *results)
    _check_chunking(torch.cat(losses), _token_losses(loss_fn, result, unchanged, scored))
    return loss, result


def _check_chunking(in_chunks: Tensor, at_once: Tensor) -> None:
    """Allows for rounding: a kernel's arithmetic can depend on the size of its tensor."""
    gap, size = (in_chunks - at_once).abs(), at_once.abs().nan_to_num(0, 0)
    check_on_device(
        ~(gap > 1e-3 * (size + size.mean())).any(),
        "loss_fn: a token's loss changed with the chunk that it was in. It must depend on that token alone, so divide "
        "by the number of tokens afterwards. For a loss that couples tokens or is random, use linear_logprobs",
    )


def _refuse_other_parameters(loss: Tensor, leaves: Sequence[Tensor]) -> None:
    """A tensor that loss_fn reaches through its closure would silently get no gradient."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and not any(node.variable is leaf for leaf in leaves):
            raise ValueError(
                f"loss_fn depends on another tensor that requires grad, of shape {tuple(node.variable.shape)}, "
                "which would get none. Detach it, or use linear_logprobs"
            )
        pending.extend(child for child, _ in node.next_functions)


def _with_version(x: Tensor) -> tuple[Tensor, int]:
    return x.detach(), x._version


@untraced  # compiled autograd would trace the check away
def _if_unchanged(saved: tuple[Tensor, int]) -> Tensor:
    """Repeats autograd's check for changes in place, which any saved-tensor hook turns off."""
    x, version = saved
    if x._version != version:
        raise RuntimeError(
            f"loss_fn changed a tensor in place, of shape {tuple(x.shape)}, that its gradient needs. "
            "Write `x = x * y` for `x *= y`"
        )
    return x
