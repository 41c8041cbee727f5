"""Launches every kernel on ragged shapes, for compute-sanitizer to watch. See docs/contributing.md."""

import os

# In a cached block, an access just past a tensor would go unnoticed.
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import torch

from logitless import linear_logprobs, linear_token_loss
from logitless.kernels.forward import scan
from logitless.ops.backends import fused
from logitless.ops.core import one_pass as chunking
from tests.support.cases import make, rand, rand_ids, run


def one_pass(*args, **options):
    return linear_token_loss(*args, lambda out: out.log_probs.clamp(min=-8), **options)  # some rows drop out


def calls(n, h, v, dtype):
    head = make((n,), h, v, dtype)
    ids, mask = rand_ids((n,), 3, v), rand(n) > 0.3
    yield linear_logprobs, head, {}
    yield linear_logprobs, head, {"mask": mask, "top_k": 1}
    yield linear_logprobs, head, {"mask": torch.zeros_like(mask)}
    yield linear_logprobs, head, {"mask": mask, "support_ids": ids, "entropy": False}
    yield one_pass, head, {"mask": mask, "bias": rand(v), "top_k": 3, "score_ids": ids}


if __name__ == "__main__":
    fused.SLAB_BYTES = chunking.KEPT_BYTES = scan.SCRATCH_BYTES = scan.TOP_K_BYTES = 0  # several of everything
    for shape in (131, 267, 541, torch.bfloat16), (1, 80, 257, torch.bfloat16), (67, 37, 133, torch.float32):
        for function, head, options in calls(*shape):
            _, grads = run(function, *head, backend="fused", **options)
            assert all(grad.isfinite().all() for grad in grads)
        print(*shape, "done", flush=True)
