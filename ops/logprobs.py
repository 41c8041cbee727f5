"""`linear_logprobs`, the op with a forward and a backward pass over the vocabulary."""

from typing import Any

import torch
from torch import Tensor

from .arguments import Call, parse, without_sink
from .autograd import eager_forward
from .custom_ops import traced_forward
from .grad_sink import WeightAndGradSink
from .result import LogProbs, assemble, unflatten
from .teacher import Teacher
from .torch_private import is_traced_by_make_fx


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor | None,
    *,
    temperature: float | Tensor = 1.0,
    entropy: bool = True,
    mask: Tensor | None = None,
    ignore_index: int = -100,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    group: Any = None,
    sequence_parallel: bool = False,
    backend: str = "auto",
    sum_p_squared: bool = False,
    score_ids: Tensor | None = None,
    top_k: int | None = None,
    support_ids: Tensor | None = None,
    logit_dtype: torch.dtype | None = None,
    logsumexp: bool = False,
    mean_logit: bool = False,
    skip_mass: float = 0.0,
    teacher: Teacher | None = None,
    divergence: str | float = "reverse_kl",
    low_rank: tuple[Tensor, Tensor] | None = None,
    tolerance: float = 0.0,
    memory_budget: int | None = None,
) -> LogProbs:
    """Each token's log-probability and entropy under softmax(hidden @ weight.T / temperature), without the logits.

    Args:
        hidden: [..., H] in bf16, fp16 or fp32, with any strides.
        weight: [V, H]; this rank's rows under vocab parallelism. Or a DTensor that is split by rows.
        labels: [...] global token ids, already shifted; int64 or int32. With None there are no `log_probs`.
        temperature: A positive number, or a tensor with one element or with labels' number of dimensions.
        entropy: Whether to compute the entropy.
        mask: Broadcasts like `temperature`. False or 0 means not scored: the outputs and gradients are 0.
        ignore_index: A label that is not scored either.
        bias: [V], added to the logits.
        logit_scale: Multiplies the logits, bias included.
        softcap: Then makes them softcap·tanh(x / softcap). Temperature comes last.
        vocab_size: The true global size. Rows of weight past it take no probability.
        group: The vocab-parallel process group. Rank r holds the r-th equal block of rows.
        sequence_parallel: Whether hidden is split along dim 0 over `group`. All else is whole.
        backend: "fused" (Triton), "unfused" (plain PyTorch) or "auto" (fused wherever it can run).
        sum_p_squared: Whether to compute the sum of squared probabilities.
        score_ids: [..., K] ids whose log-probabilities to return as well; -1 is padding.
        top_k: How many of the most probable tokens to return.
        support_ids: [..., K] ids over which, with the label, `log_probs` is renormalized; -1 is padding.
        logit_dtype: Rounds hidden @ weight.T + bias to this dtype, as an output layer in that dtype does.
        logsumexp: Whether to return log Σ exp z, with z the logits after temperature.
        mean_logit: Whether to return the mean of z over the vocabulary.
        skip_mass: In [0, 1). Lets backward leave out, for each token, vocabulary rows that together hold at most
            skip_mass·(1 − p[label]) of its probability. The outputs do not change.
        teacher: A frozen second head. The result then has `divergence` and `teacher_log_probs`.
        divergence: "reverse_kl" is KL(student‖teacher) and "forward_kl" is KL(teacher‖student). A number β between
            them, from 0 (forward) to 1 (reverse), is the generalized Jensen-Shannon divergence.
        low_rank: (u, b), with u [..., r] and b [V, r]. Adds u @ b.T to hidden @ weight.T, as LoRA on the head does.
        tolerance: In [0, 1). Lets improbable logits be computed in int8. Each log-prob then stays within about
            tolerance·(1 − p[label]) of the exact one.
        memory_budget: The bytes that the call may take for logits or their gradient, in place of the default. With
            2·N·V a step takes three matmuls, and 0 asks for the least memory. The outputs do not change.
    """
    options = {
        "temperature": temperature,
        "entropy": entropy,
        "mask": mask,
        "ignore_index": ignore_index,
        "bias": bias,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "vocab_size": vocab_size,
        "group": group,
        "sequence_parallel": sequence_parallel,
        "backend": backend,
        "sum_p_squared": sum_p_squared,
        "score_ids": score_ids,
        "top_k": top_k,
        "support_ids": support_ids,
        "logit_dtype": logit_dtype,
        "logsumexp": logsumexp,
        "mean_logit": mean_logit,
        "skip_mass": skip_mass,
        "teacher": teacher,
        "divergence": divergence,
        "low_rank": low_rank,
        "tolerance": tolerance,
        "memory_budget": memory_budget,
    }
    call = parse(hidden, without_sink(weight), labels, options)
    return unflatten(flat_logprobs(call), call.shape)


def logprobs_with_sink(hidden: Tensor, weight: WeightAndGradSink, labels: Tensor | None, **options: Any) -> LogProbs:
    """`linear_logprobs` for the Megatron patch and the adapters, whose trainers handle gradients in their own way."""
    call = parse(hidden, weight, labels, with_defaults(options))
    return unflatten(flat_logprobs(call), call.shape)


OPTION_DEFAULTS: dict[str, Any] = dict(linear_logprobs.__kwdefaults__ or {})


def with_defaults(options: dict[str, Any]) -> dict[str, Any]:
    for name in options:
        if name not in OPTION_DEFAULTS:
            raise TypeError(f"unknown option {name!r}: the options are those of linear_logprobs")
    return OPTION_DEFAULTS | options


def flat_logprobs(call: Call) -> LogProbs:
    is_traced = torch.compiler.is_compiling() or is_traced_by_make_fx()
    if is_traced and call.sink.grad_buffer is None:
        outputs = traced_forward(call.inputs, call.options, call.group)
    elif torch.compiler.is_dynamo_compiling():  # a graph cannot hold the trainer's callbacks
        outputs = torch.compiler.disable(eager_forward)(call.inputs, call.options, call.needs, call.group, call.sink)
    elif is_traced:
        raise RuntimeError(
            "a traced graph cannot add dW to the trainer's buffer. Turn gradient accumulation fusion off"
        )
    else:
        outputs = eager_forward(call.inputs, call.options, call.needs, call.group, call.sink)
    return assemble(outputs, call)
