"""How each peer is called: through its own public function, with its fastest settings.

A loader imports its peer and returns a function of `(hidden, weight, labels)`, or in a case with a teacher of
`(hidden, weight, teacher_hidden, teacher_weight)`; any `support_ids` come last. That function returns the per-token
outputs that the peer has, under the names of LogProbs's fields, or else the mean loss as "loss".
"""

from __future__ import annotations

import functools
import importlib
import inspect
import math
import os
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._cases import Case
from .models import compile_every_shape, megatron_group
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


def plain_support(hidden: Tensor, weight: Tensor, labels: Tensor, support_ids: Tensor) -> Results:
    logits = (hidden @ weight.T).gather(1, torch.cat([labels[:, None], support_ids], 1)).float()
    repeats_label = F.pad(support_ids == labels[:, None], (1, 0))
    return {"log_probs": logits.masked_fill(repeats_label, -math.inf).log_softmax(-1)[:, 0]}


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
    return functools.partial(plain_log_probs, entropy=case.entropy) if case.whole_vocabulary else plain_support


def compiled(case: Case, place: Place) -> Function:
    compile_every_shape()
    return torch.compile(eager(case, place), fullgraph=True, dynamic=False)


def torch_chunked(case: Case, place: Place) -> Function:
    from torch.nn import LinearCrossEntropyOptions  # type: ignore[attr-defined, unused-ignore]
    from torch.nn.functional import linear_cross_entropy  # type: ignore[attr-defined, unused-ignore]

    # Its default chunk is a few hundred tokens.
    options = LinearCrossEntropyOptions(batch_chunk_size=4096, chunking_method=None)
    score = functools.partial(linear_cross_entropy, options=options)
    if case.mean_loss:
        return lambda *inputs: {"loss": score(*inputs)}
    return lambda *inputs: {"log_probs": -score(*inputs, reduction="none").float()}


def megatron(case: Case, place: Place) -> Function:
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

    group = megatron_group(place)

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

    megatron_group(place)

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

    # From 0.10 on a job's default is "auto": TileLang if that is installed, and otherwise Triton.
    backend = {"impl_backend": "auto"} if "impl_backend" in inspect.signature(linear_cross_entropy).parameters else {}

    def score(hidden: Tensor, weight: Tensor, labels: Tensor) -> Results:
        log_probs, entropy = linear_cross_entropy(hidden, weight, labels, 1.0, "none", place.group, **backend)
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


def liger_sm90(case: Case, place: Place) -> Function:
    from liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90 import LigerFusedLinearCrossEntropySM90Function

    return lambda *inputs: {"loss": LigerFusedLinearCrossEntropySM90Function.apply(*inputs)}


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


def unsloth(case: Case, place: Place) -> Function:
    importlib.import_module("unsloth")  # unsloth_zoo refuses to load before it
    from unsloth_zoo.fused_losses.fused_linear import fused_linear_logprobs

    def score(*inputs: Tensor) -> Results:
        if not case.entropy:
            return {"log_probs": fused_linear_logprobs(*inputs)}
        log_probs, entropy = fused_linear_logprobs(*inputs, return_entropy=True)
        return {"log_probs": log_probs, "entropy": entropy}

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
