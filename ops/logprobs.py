"""`linear_logprobs`, the op with a forward and a backward pass over the vocabulary."""

from typing import Any

import torch
from torch import Tensor

from .arguments import Call, parse, unwired
from .backends.choice import get_backend
from .checks import is_traced_by_make_fx
from .core.autograd import eager_forward
from .core.bands import share_of
from .core.custom_ops import traced_forward
from .core.forward import forward
from .core.logit_grad import logit_grad
from .core.types import Outputs
from .grad_sink import WeightAndGradSink
from .result import LogProbs, assemble, unflatten
from .teacher import Teacher


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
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
) -> LogProbs:
    """Each token's log-probability and entropy under softmax(hidden @ weight.T / temperature), without the logits.

    Args:
        hidden: [..., H] in bf16, fp16 or fp32, with any strides.
        weight: [V, H]; this rank's rows under vocab parallelism.
        labels: [...] global token ids, already shifted; int64 or int32.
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
    """
    call = parse(
        hidden,
        unwired(weight),
        labels,
        temperature=temperature,
        entropy=entropy,
        mask=mask,
        ignore_index=ignore_index,
        bias=bias,
        logit_scale=logit_scale,
        softcap=softcap,
        vocab_size=vocab_size,
        group=group,
        sequence_parallel=sequence_parallel,
        backend=backend,
        sum_p_squared=sum_p_squared,
        score_ids=score_ids,
        top_k=top_k,
        support_ids=support_ids,
        logit_dtype=logit_dtype,
        logsumexp=logsumexp,
        mean_logit=mean_logit,
        skip_mass=skip_mass,
        teacher=teacher,
        divergence=divergence,
    )
    return unflatten(flat_logprobs(call), labels.shape)


def logprobs_with_sink(hidden: Tensor, weight: WeightAndGradSink, labels: Tensor, **options: Any) -> LogProbs:
    """`linear_logprobs` for the Megatron patch and the adapters, whose trainers handle gradients in their own way."""
    return unflatten(flat_logprobs(parse(hidden, weight, labels, **with_defaults(options))), labels.shape)


OPTION_DEFAULTS: dict[str, Any] = dict(linear_logprobs.__kwdefaults__ or {})


def with_defaults(options: dict[str, Any]) -> dict[str, Any]:
    for name in options:
        if name not in OPTION_DEFAULTS:
            raise TypeError(f"unknown option {name!r}: the options are those of linear_logprobs")
    return OPTION_DEFAULTS | options


def flat_logprobs(call: Call) -> LogProbs:
    is_traced = torch.compiler.is_compiling() or is_traced_by_make_fx()
    if is_traced and call.wiring.grad_buffer is None:
        outputs = traced_forward(call.inputs, call.options)
    elif torch.compiler.is_dynamo_compiling():  # a graph cannot hold the trainer's callbacks
        outputs = torch.compiler.disable(eager_forward)(call.inputs, call.options, call.wiring)
    elif is_traced:
        raise RuntimeError(
            "a traced graph cannot add dW to the trainer's buffer. Turn gradient accumulation fusion off"
        )
    else:
        outputs = eager_forward(call.inputs, call.options, call.wiring)
    return assemble(outputs, call)


def share_of_work(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> float:
    """For the benchmarks: the share of backward's work that `skip_mass` leaves, if every log-prob has gradient."""
    with torch.enable_grad():
        call = parse(hidden.detach().requires_grad_(), unwired(weight), labels, **with_defaults(options))
    with torch.no_grad():
        outputs, _ = forward(call.inputs, call.options)
        grad = logit_grad(Outputs(log_probs=torch.ones_like(outputs.log_probs)), outputs, call.inputs, call.options)
        keep = get_backend(call.options).band_tokens(call.inputs, call.options, grad)
    return 1.0 if keep is None else share_of(keep, grad, call.options)
