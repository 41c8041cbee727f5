"""The peers: what each needs, and which cases it can run."""

from __future__ import annotations

from dataclasses import dataclass

from .._cases import STOCK, Case
from . import peer_calls
from .peer_calls import Loader


@dataclass(frozen=True)
class Peer:
    log_probs: Loader | None
    packages: dict[str, str]  # module: distribution
    note: str
    full_logits: bool
    cross_entropy: Loader | None = None  # if it has a function of its own for the mean cross entropy
    divergence: Loader | None = None
    entropy: bool = True
    needs_gpu: bool = False
    vocab_parallel: bool = False  # of `log_probs`; none of the other functions is
    reduces_d_hidden: bool = False  # else the suite adds the all-reduce, as the peer's callers do
    eager: bool = False  # compiles nothing for a new shape
    processes: int = 1  # the most over which its slow compiling is spread

    def loader(self, case: Case) -> Loader | None:
        """None if the peer has no function for this case of the op."""
        if case.has_teacher:
            return self.divergence
        return self.cross_entropy if case.mean_loss and self.cross_entropy else self.log_probs


_MEGATRON = {"megatron": "megatron-core"}
PEERS = {
    STOCK: Peer(None, {}, "the trainer's own code", full_logits=False, eager=True, processes=6),
    "torch": Peer(
        peer_calls.eager, {}, "bf16 logits, fp32 log_softmax", full_logits=True, divergence=peer_calls.eager, eager=True
    ),
    "torch.compile": Peer(
        peer_calls.compiled,
        {},
        "the torch peer's function, compiled for each shape",
        full_logits=True,
        divergence=peer_calls.compiled,
        processes=4,
    ),
    "torch-chunked": Peer(
        peer_calls.torch_chunked,
        {},
        "F.linear_cross_entropy, from torch 2.13, in chunks of 4096 tokens",
        full_logits=False,
        entropy=False,
        eager=True,
    ),
    "megatron": Peer(
        peer_calls.megatron,
        _MEGATRON,
        "fused_vocab_parallel_cross_entropy",
        full_logits=True,
        entropy=False,
        vocab_parallel=True,
    ),
    "transformer-engine": Peer(
        peer_calls.transformer_engine,
        {"transformer_engine": "transformer-engine"},
        "parallel_cross_entropy",
        full_logits=True,
        entropy=False,
        needs_gpu=True,
        vocab_parallel=True,
    ),
    "verl-unfused": Peer(
        peer_calls.verl_unfused,
        {"verl": "verl", **_MEGATRON},
        "vocab_parallel_entropy and Megatron's loss",
        full_logits=True,
        eager=True,
        vocab_parallel=True,
    ),
    "verl-fused": Peer(
        peer_calls.verl_fused,
        {"verl": "verl"},
        "linear_cross_entropy",
        full_logits=False,
        needs_gpu=True,
        vocab_parallel=True,
    ),
    "liger": Peer(
        peer_calls.liger,
        {"liger_kernel": "liger-kernel"},
        "fused linear scaled cross entropy (CuTe DSL on Hopper), cross entropy or JSD; sums dW in bf16",
        full_logits=False,
        cross_entropy=peer_calls.liger_cross_entropy,
        divergence=peer_calls.liger_divergence,
        vocab_parallel=True,
        reduces_d_hidden=True,
        processes=3,
    ),
    "liger-sm90": Peer(
        None,
        {"liger_kernel": "liger-kernel", "cutlass": "nvidia-cutlass-dsl"},
        "LigerFusedLinearCrossEntropySM90Function; needs N and V to be multiples of 128 and 256",
        full_logits=True,
        cross_entropy=peer_calls.liger_sm90,
        entropy=False,
        needs_gpu=True,
    ),
    "unsloth": Peer(
        peer_calls.unsloth,
        {"unsloth": "unsloth", "unsloth_zoo": "unsloth-zoo"},
        "fused_linear_logprobs",
        full_logits=False,
        needs_gpu=True,
    ),
    "trl": Peer(
        peer_calls.trl,
        {"trl": "trl"},
        "ChunkedLogProbFunction, with bf16 logits, or ChunkedDivergenceFunction",
        full_logits=False,
        divergence=peer_calls.trl_divergence,
    ),
    "cut-cross-entropy": Peer(
        peer_calls.cut_cross_entropy,
        {"cut_cross_entropy": "cut-cross-entropy"},
        "linear_cross_entropy; drops small gradients",
        full_logits=False,
        entropy=False,
        needs_gpu=True,
    ),
    "quack": Peer(
        None,
        {"quack": "quack-kernels"},
        "chunked_linear_cross_entropy",
        full_logits=False,
        cross_entropy=peer_calls.quack,
        entropy=False,
        needs_gpu=True,
    ),
}
