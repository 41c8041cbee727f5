"""How each peer is called: through its own public function, with its fastest settings.

A loader imports its peer and returns a function of `(hidden, weight, labels)`, or in a case with a teacher of
`(hidden, weight, teacher_hidden, teacher_weight)`. That function returns the per-token outputs that the peer has, under
the names of LogProbs's fields, or else the mean loss as "loss".
"""

from __future__ import annotations

import functools
import inspect
import math
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._cases import Case
from .place import Place

Results = dict[str, Tensor]
Function = Callable[..., Results]
Loader = Callable[[Case, Place], Function]


def plain_log_probs(hidden: Tensor, weight: Tensor, labels: Tensor, entropy: bool = True) -> Results:
    log_p = (hidden @ weight.T).float().log_softmax(-1)
    # nll_loss, not gather: the compiler fuses its backward, where gather's fills another [N, V].
    results = {"log_probs": -F.nll_loss(log_p, labels, reduction="none")}
    if entropy:
        results["entropy"] = -(log_p.exp() * log_p).sum(-1)
    return results


def plain_divergence(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, beta: float
) -> Results:
    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return (log_a.exp() * (log_a - log_b)).sum(-1)

    student = (hidden @ weight.T).float().log_softmax(-1)
    teacher = (teacher_hidden @ teacher_weight.T).float().log_softmax(-1)
    if beta in (0, 1):
        return {"divergence": kl(student, teacher) if beta else kl(teacher, student)}
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return {"divergence": beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)}


def eager(case: Case, place: Place) -> Function:
    if case.beta is not None:
        return functools.partial(plain_divergence, beta=case.beta)
    return functools.partial(plain_log_probs, entropy=case.entropy)


def compiled(case: Case, place: Place) -> Function:
    _compile_every_shape()
    return torch.compile(eager(case, place), fullgraph=True, dynamic=False)


def megatron(case: Case, place: Place) -> Function:
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

    _compile_every_shape()
    group = _megatron_group(place)

    def score(hidden: Tensor, weight: Tensor, labels: Tensor) -> Results:
        loss = fused_vocab_parallel_cross_entropy((hidden @ weight.T)[:, None], labels[:, None], group)
        return {"log_probs": -loss.squeeze(1)}

    return score


def transformer_engine(case: Case, place: Place) -> Function:
    from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy

    known = inspect.signature(parallel_cross_entropy).parameters
    fastest = {name: True for name in ("overwrite_input", "is_cg_capturable") if name in known}

    def score(hidden: Tensor, weight: Tensor, labels: Tensor) -> Results:
        logits = (hidden @ weight.T)[None]
        loss = parallel_cross_entropy(logits, labels[None], dist_process_group=place.group, **fastest)
        return {"log_probs": -loss.squeeze(0)}

    return score


def verl_unfused(case: Case, place: Place) -> Function:
    from verl.utils.megatron.tensor_parallel import vocab_parallel_entropy, vocab_parallel_log_probs_from_logits

    _compile_every_shape()
    _megatron_group(place)

    def score(hidden: Tensor, weight: Tensor, labels: Tensor) -> Results:
        logits = (hidden @ weight.T).float()  # as Float16Module hands them to verl's engine
        if not case.entropy:
            return {"log_probs": vocab_parallel_log_probs_from_logits(logits, labels)}
        copy = logits.clone()  # as verl's engine does: both functions write to their input
        entropy = vocab_parallel_entropy(logits)
        return {"log_probs": vocab_parallel_log_probs_from_logits(copy, labels), "entropy": entropy}

    return score


def verl_fused(case: Case, place: Place) -> Function:
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    def score(hidden: Tensor, weight: Tensor, labels: Tensor) -> Results:
        log_probs, entropy = linear_cross_entropy(hidden, weight, labels, 1.0, "none", place.group)
        return {"log_probs": log_probs, "entropy": entropy}

    return score


def liger(case: Case, place: Place) -> Function:
    from liger_kernel.ops import (
        LigerFusedLinearScaledCrossEntropyFunction,
        LigerFusedLinearScaledCrossEntropyTPFunction,
    )

    os.environ.setdefault("LIGER_SCALED_CE_SM90_VALIDATE_TARGETS", "0")  # saves it a host sync
    apply = LigerFusedLinearScaledCrossEntropyFunction.apply
    if place.group is not None:
        apply = functools.partial(LigerFusedLinearScaledCrossEntropyTPFunction.apply, tp_group=place.group)

    def score(hidden: Tensor, weight: Tensor, labels: Tensor) -> Results:
        if not case.entropy:
            return {"log_probs": -apply(hidden, weight, labels)}
        loss, entropy = apply(hidden, weight, labels, return_entropy=True)
        return {"log_probs": -loss, "entropy": entropy}

    return score


def liger_cross_entropy(case: Case, place: Place) -> Function:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    # Its default chunk is a few hundred tokens. This makes it 4096 at shape A.
    return lambda *inputs: {"loss": liger_fused_linear_cross_entropy(*inputs, chunk_mem_const=8)}


def liger_divergence(case: Case, place: Place) -> Function:
    from liger_kernel.transformers.fused_linear_jsd import LigerFusedLinearJSD

    divergence = LigerFusedLinearJSD(jsd_beta=case.beta)
    return lambda *heads: {"loss": divergence(*heads, shift_labels=None)}


def trl(case: Case, place: Place) -> Function:
    from trl.kernels import ChunkedLogProbFunction

    def score(hidden: Tensor, weight: Tensor, labels: Tensor) -> Results:
        bias, temperature, softcap, scale, outputs = None, 1.0, None, 1.0, ("entropy",) if case.entropy else ()
        chunk = min(32768, len(weight))  # what TRL's trainers pass
        log_probs, entropy, *_ = ChunkedLogProbFunction.apply(
            hidden, weight, bias, labels, temperature, chunk, softcap, scale, outputs, None, None
        )
        return {"log_probs": log_probs} | ({"entropy": entropy} if case.entropy else {})

    return score


def trl_divergence(case: Case, place: Place) -> Function:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    def score(hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor) -> Results:
        bias, temperature, scale, softcap = None, 1.0, 1.0, None
        heads = hidden, weight, bias, teacher_hidden, teacher_weight, bias
        divergence, _ = ChunkedDivergenceFunction.apply(*heads, case.beta, temperature, scale, softcap, scale, softcap)
        return {"divergence": divergence}

    return score


def cut_cross_entropy(case: Case, place: Place) -> Function:
    from cut_cross_entropy import linear_cross_entropy

    return lambda *inputs: {"log_probs": -linear_cross_entropy(*inputs, reduction="none")}


def quack(case: Case, place: Place) -> Function:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    def score(hidden: Tensor, weight: Tensor, labels: Tensor) -> Results:
        # Its default is 4096, but it raises when a chunk, the last one included, has exactly H tokens.
        tokens, width = hidden.shape
        chunk = next((size for size in (4096, 8192, 2048) if width not in (min(size, tokens), tokens % size)), 4096)
        return {"loss": chunked_linear_cross_entropy(hidden, weight, labels, chunk_size=chunk)}

    return score


def _compile_every_shape() -> None:
    """By default torch.compile goes to slower dynamic code at a second shape, and eager at a ninth."""
    from torch._dynamo import config

    config.automatic_dynamic_shapes = False
    config.recompile_limit = config.accumulated_recompile_limit


def _megatron_group(place: Place) -> dist.ProcessGroup:
    from megatron.core import parallel_state

    if not dist.is_initialized():
        dist.init_process_group("nccl" if place.on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(place.ranks, create_gloo_process_groups=False)
    group = parallel_state.get_tensor_model_parallel_group()
    dist.all_reduce(torch.zeros(1, device=place.device), group=group)  # connect while memory is free
    return group
