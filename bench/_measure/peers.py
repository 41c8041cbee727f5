"""The peers, each called through its own public function with its fastest settings."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .place import Place

Scores = tuple[Tensor, Tensor | None]  # log-probs, and entropy if the peer has it
Score = Callable[[Tensor, Tensor, Tensor], Scores]  # of hidden, weight and labels


@dataclass(frozen=True)
class Peer:
    load: Callable[[Place], Score]
    packages: dict[str, str]  # module: distribution
    note: str
    full_logits: bool
    entropy: bool = True
    needs_gpu: bool = False
    vocab_parallel: bool = False
    reduces_d_hidden: bool = False  # else the suite adds the all-reduce, as the peer's callers do
    eager: bool = False  # compiles nothing for a new shape
    process_per: str = ""  # "shape" or "study": spreads a slow compiler's work over the cores


def plain(hidden: Tensor, weight: Tensor, labels: Tensor) -> Scores:
    log_p = (hidden @ weight.T).float().log_softmax(-1)
    # nll_loss, not gather: the compiler fuses its backward, where gather's fills another [N, V].
    return -F.nll_loss(log_p, labels, reduction="none"), -(log_p.exp() * log_p).sum(-1)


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


def _compiled(place: Place) -> Score:
    _compile_every_shape()
    return torch.compile(plain, fullgraph=True, dynamic=False)


def _megatron(place: Place) -> Score:
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

    _compile_every_shape()
    group = _megatron_group(place)

    def score(hidden: Tensor, weight: Tensor, labels: Tensor) -> Scores:
        loss = fused_vocab_parallel_cross_entropy((hidden @ weight.T)[:, None], labels[:, None], group)
        return -loss.squeeze(1), None

    return score


def _verl_unfused(place: Place) -> Score:
    from verl.utils.megatron.tensor_parallel import (
        vocab_parallel_entropy,
        vocab_parallel_log_probs_from_logits,
    )

    _compile_every_shape()
    _megatron_group(place)

    def score(hidden: Tensor, weight: Tensor, labels: Tensor) -> Scores:
        logits = (hidden @ weight.T).float()  # as Float16Module hands them to verl's engine
        copy = logits.clone()  # as verl's engine does: both functions write to their input
        entropy = vocab_parallel_entropy(logits)
        return vocab_parallel_log_probs_from_logits(copy, labels), entropy

    return score


def _verl_fused(place: Place) -> Score:
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    return lambda hidden, weight, labels: linear_cross_entropy(hidden, weight, labels, 1.0, "none", place.group)


def _liger(place: Place) -> Score:
    from liger_kernel.ops import (
        LigerFusedLinearScaledCrossEntropyFunction,
        LigerFusedLinearScaledCrossEntropyTPFunction,
    )

    os.environ.setdefault("LIGER_SCALED_CE_SM90_VALIDATE_TARGETS", "0")  # saves it a host sync

    def score(hidden: Tensor, weight: Tensor, labels: Tensor) -> Scores:
        if place.group is None:
            loss, entropy = LigerFusedLinearScaledCrossEntropyFunction.apply(
                hidden, weight, labels, return_entropy=True
            )
        else:
            loss, entropy = LigerFusedLinearScaledCrossEntropyTPFunction.apply(
                hidden, weight, labels, place.group, return_entropy=True
            )
        return -loss, entropy

    return score


def _trl(place: Place) -> Score:
    from trl.kernels import ChunkedLogProbFunction

    def score(hidden: Tensor, weight: Tensor, labels: Tensor) -> Scores:
        bias, temperature, softcap, scale = None, 1.0, None, 1.0
        chunk = min(32768, len(weight))  # what TRL's trainers pass
        return ChunkedLogProbFunction.apply(
            hidden, weight, bias, labels, temperature, chunk, softcap, scale, ("entropy",), None, None
        )[:2]

    return score


def _cut_cross_entropy(place: Place) -> Score:
    from cut_cross_entropy import linear_cross_entropy

    return lambda hidden, weight, labels: (
        -linear_cross_entropy(hidden, weight, labels, reduction="none"),
        None,
    )


def _transformer_engine(place: Place) -> Score:
    from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy

    known = inspect.signature(parallel_cross_entropy).parameters
    fastest = {name: True for name in ("overwrite_input", "is_cg_capturable") if name in known}

    def score(hidden: Tensor, weight: Tensor, labels: Tensor) -> Scores:
        logits = (hidden @ weight.T)[None]
        loss = parallel_cross_entropy(logits, labels[None], dist_process_group=place.group, **fastest)
        return -loss.squeeze(0), None

    return score


_MEGATRON = {"megatron": "megatron-core"}
PEERS = {
    "torch": Peer(lambda place: plain, {}, "bf16 logits, fp32 log_softmax", full_logits=True, eager=True),
    "torch.compile": Peer(
        _compiled,
        {},
        "the torch peer's function, compiled for each shape",
        full_logits=True,
        process_per="study",
    ),
    "megatron": Peer(
        _megatron,
        _MEGATRON,
        "fused_vocab_parallel_cross_entropy",
        full_logits=True,
        entropy=False,
        vocab_parallel=True,
    ),
    "transformer-engine": Peer(
        _transformer_engine,
        {"transformer_engine": "transformer-engine"},
        "parallel_cross_entropy",
        full_logits=True,
        entropy=False,
        needs_gpu=True,
        vocab_parallel=True,
    ),
    "verl-unfused": Peer(
        _verl_unfused,
        {"verl": "verl", **_MEGATRON},
        "vocab_parallel_entropy and Megatron's loss",
        full_logits=True,
        eager=True,
        vocab_parallel=True,
    ),
    "verl-fused": Peer(
        _verl_fused,
        {"verl": "verl"},
        "linear_cross_entropy",
        full_logits=False,
        needs_gpu=True,
        vocab_parallel=True,
    ),
    "liger": Peer(
        _liger,
        {"liger_kernel": "liger-kernel"},
        "fused linear scaled cross entropy (CuTe DSL on Hopper); sums dW in bf16",
        full_logits=False,
        vocab_parallel=True,
        reduces_d_hidden=True,
        process_per="shape",
    ),
    "trl": Peer(_trl, {"trl": "trl"}, "ChunkedLogProbFunction; bf16 logits", full_logits=False),
    "cut-cross-entropy": Peer(
        _cut_cross_entropy,
        {"cut_cross_entropy": "cut-cross-entropy"},
        "linear_cross_entropy; drops small gradients",
        full_logits=False,
        entropy=False,
        needs_gpu=True,
    ),
}
