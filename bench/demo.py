"""`python -m logitless.bench.demo`: a batch with per-token temperatures, beside plain PyTorch."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

import logitless

from ._cases import CASES
from ._measure.batch import Batch, make_batch
from ._measure.place import Place
from ._measure.reference import Reference, errors
from ._measure.timing import MIB, burst, peak_bytes
from ._shapes import Shape

GPU_SHAPE = Shape("demo", 4096, 1024, 151936)  # Qwen3-0.6B's head
CPU_SHAPE = Shape("demo", 1024, 576, 49152)  # SmolLM2-135M's


def with_logitless(batch: Batch, backend: str) -> dict[str, Tensor]:
    out = logitless.linear_logprobs(batch.hidden, batch.weight, batch.labels, backend=backend, **batch.options)
    return vars(out)


def with_torch(batch: Batch) -> dict[str, Tensor]:
    logits = (batch.hidden @ batch.weight.T).float() / batch.options["temperature"][:, None]
    log_p = logits.log_softmax(-1)
    return {
        "log_probs": log_p.gather(1, batch.labels[:, None])[:, 0],
        "entropy": -(log_p.exp() * log_p).sum(-1),
    }


def pick_backend(place: Place) -> str:
    """The kernels where they run at speed. Asking for them by name raises where they cannot."""
    if not place.on_gpu:
        return "unfused"
    try:
        with_logitless(make_batch(GPU_SHAPE.with_tokens(16), CASES["temperature"], place), "fused")
    except (RuntimeError, ValueError) as error:
        print(f"The Triton kernels cannot run here: {error}")
        return "unfused"
    return "fused"


def main(shape: Shape | None = None) -> None:
    place = Place.find()
    if shape is None and place.on_gpu:  # plain PyTorch holds four fp32 copies of the logits
        room = torch.cuda.mem_get_info()[0] // (32 * GPU_SHAPE.vocab)
        shape = GPU_SHAPE.with_tokens(max(16, min(GPU_SHAPE.tokens, room)))
    shape = shape or CPU_SHAPE
    backend = pick_backend(place)
    batch = make_batch(shape, CASES["temperature"], place)
    answer = Reference(batch, place).answer(entropy=True, d_weight=False)

    device = torch.cuda.get_device_name() if place.on_gpu else "CPU (no GPU found, so a small batch)"
    print(f"Device:  {device}")
    print(f"Backend: {backend} ({'Triton kernels' if backend == 'fused' else 'plain PyTorch, in chunks'})")
    print(
        f"Batch:   {shape.tokens} tokens, hidden size {shape.hidden}, vocabulary {shape.vocab}, bf16, "
        "a temperature for each token\n"
    )
    print(f"{'':<14}{'log-prob error':>16}{'entropy error':>16}{'time':>14}{'peak memory':>16}")
    for name, call in (
        ("logitless", functools.partial(with_logitless, batch, backend)),
        ("plain PyTorch", functools.partial(with_torch, batch)),
    ):
        call()  # compiles
        ms = burst(call, 0.6, place)
        results, peak = peak_bytes(call, place)
        sample = {key: batch.sample(key, results[key]) for key in answer}
        error = {key: "not finite" if e is None else f"{e:.1e}" for key, e in errors(sample, answer).items()}
        print(f"{name:<14}{error['log_probs']:>16}{error['entropy']:>16}{ms:>11.1f} ms{peak / MIB:>12.1f} MiB")
    print(f"\nErrors are the largest against fp64 over {len(answer['entropy'])} of the tokens.")


if __name__ == "__main__":
    main()
