"""Launches every kernel on ragged shapes, for compute-sanitizer to watch. See docs/contributing.md."""

import os

# In a cached block, an access just past a tensor would go unnoticed.
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import torch

from logitless import Teacher, linear_logprobs, linear_token_loss
from tests.support.cases import make, make_low_rank, rand, rand_ids, run
from tests.support.limits import SMALLEST, limits


def loss(out):
    """Some tokens have no gradient, and drop out of the slab."""
    return (out.log_probs if out.divergence is None else out.log_probs - out.divergence).clamp(min=-8)


def one_pass(*args, **options):
    return linear_token_loss(*args, loss, **options)


def one_pass_for_all(*args, **options):
    """No token drops out, so no row of the slab moves."""
    return linear_token_loss(*args, lambda out: out.divergence, **options)


def frozen(hidden, weight, labels, **options):
    out = linear_logprobs(hidden, weight.detach(), labels, **options)
    return out.log_probs.sum() + weight.sum(), out


def calls(n, h, v, dtype):
    head = make((n,), h, v, dtype)
    ids, mask = rand_ids((n,), 3, v), rand(n) > 0.3
    yield linear_logprobs, head, {}
    yield linear_logprobs, head, {"mask": mask, "top_k": 1}
    yield linear_logprobs, head, {"mask": torch.zeros_like(mask)}
    yield linear_logprobs, head, {"mask": mask, "support_ids": ids, "entropy": False}
    yield one_pass, head, {"mask": mask, "bias": rand(v), "top_k": 3, "score_ids": ids}
    yield one_pass, head, {"mask": mask, "entropy": False}
    cold = torch.where(torch.arange(v) < 256, 0.0, -9.0).to(mask.device)
    teacher = Teacher(*make((n,), h + 5, v, dtype, seed=1)[:2], bias=cold)
    sparse_head = *head[:2], torch.where(rand(n, seed=3) > 0.1, head[2] % 256, head[2])
    yield linear_logprobs, sparse_head, {"mask": mask, "bias": cold, "skip_mass": 0.01}
    yield linear_logprobs, sparse_head, {"mask": mask, "bias": cold, "skip_mass": 0.01, "teacher": teacher}
    yield linear_logprobs, head, {"teacher": teacher, "divergence": 0.5, "mean_logit": True}
    yield one_pass, head, {"mask": mask, "teacher": teacher, "divergence": 0.5}
    for divergence in "reverse_kl", "forward_kl":  # one matmul serves both heads, and one pass keeps their gaps
        yield linear_logprobs, head, {"mask": mask, "teacher": teacher, "divergence": divergence, "top_k": 1}
        yield one_pass, head, {"mask": mask, "teacher": teacher, "divergence": divergence}
    yield one_pass_for_all, head, {"teacher": teacher}
    # Each segment of a matmul has a type of its own.
    teacher = Teacher(teacher.hidden.half(), teacher.weight.half(), bias=cold)
    yield linear_logprobs, head, {"mask": mask, "teacher": teacher}
    yield linear_logprobs, sparse_head, {"mask": mask, "bias": cold, "skip_mass": 0.01, "teacher": teacher}
    yield one_pass, head, {"mask": mask, "teacher": teacher}
    screened = {"mask": mask, "tolerance": 0.01, "low_rank": make_low_rank((n,), 5, v, dtype)}
    yield linear_logprobs, head, screened
    yield linear_logprobs, sparse_head, screened | {"bias": cold, "skip_mass": 0.01}
    yield one_pass, head, screened
    yield linear_logprobs, head, {"mask": mask, "memory_budget": 2**30}  # forward keeps its logits
    yield frozen, head, {"mask": mask, "memory_budget": 2 * 128 * v}


if __name__ == "__main__":
    for shape in (131, 267, 541, torch.bfloat16), (1, 80, 257, torch.bfloat16), (67, 37, 133, torch.float32):
        for function, head, options in calls(*shape):
            # Several of everything, with just enough room for a band in a slab.
            with limits(
                **SMALLEST | {"slab": 2**20 * ("skip_mass" in options)}, least_screened=(0, 0), least_chunk=128
            ):
                _, grads = run(function, *head, backend="fused", **options)
            assert all(grad.isfinite().all() for grad in grads)
        print(*shape, "done", flush=True)
    for shape in (5, 80, 4500), (1300, 80, 3700):  # dH splits its K; there are more tiles than SMs
        _, grads = run(linear_logprobs, *make(shape[:1], *shape[1:], torch.bfloat16), backend="fused")
        assert all(grad.isfinite().all() for grad in grads)
        print(*shape, "done", flush=True)
