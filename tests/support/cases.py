"""Builds inputs, and holds the op to the oracle on them."""

import torch

import logitless
from tests.support.oracle import oracle

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FIELDS = ["log_probs", "entropy", "sum_p_squared", "scores", "top_ids", "top_log_probs", "logsumexp", "mean_logit"]
FIELDS += ["divergence", "teacher_log_probs"]
DIFFERENTIABLE = ["log_probs", "entropy", "scores", "logsumexp", "mean_logit", "divergence"]

VALUE_TOLERANCE = 2e-4
# In relative norm. A bf16 gradient is rounded twice, once as dz and once as the result, by up to 2⁻⁸ each.
# The benchmarks' 3e-3 needs many elements to average over, and is tested where there are that many.
GRAD_TOLERANCE = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}


def make(shape=(37,), h=48, v=300, dtype=torch.float32, seed=0):
    """Hidden states, a weight and labels, with logits of standard deviation 3."""
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randn(*shape, h, generator=generator)
    weight = torch.randn(v, h, generator=generator) * 3 / h**0.5
    labels = torch.randint(v, shape, generator=generator)
    return hidden.to(DEVICE, dtype), weight.to(DEVICE, dtype), labels.to(DEVICE)


def make_teacher(shape=(37,), h=32, v=300, dtype=torch.float32, **transform):
    """A head that is unrelated to `make`'s, and narrower."""
    hidden, weight, _ = make(shape, h, v, dtype, seed=5)
    return logitless.Teacher(hidden, weight, **transform)


def make_low_rank(shape=(37,), r=5, v=300, dtype=torch.float32):
    """A term that adds 1 to the logits' variance."""
    u, b, _ = make(shape, r, v, dtype, seed=7)
    return u, b / 3


def rand(*shape, seed=1):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def rand_ids(shape, k, v, seed=2):
    """Id lists with padding and repeats."""
    ids = (rand(*shape, k, seed=seed) * v).long()
    ids = torch.where(rand(*shape, k, seed=seed + 1) < 0.2, ids.roll(1, -1), ids)
    return torch.where(rand(*shape, k, seed=seed + 2) < 0.2, -1, ids)


def from_logits(z, dtype=torch.float32, tokens=1):
    """Hidden states and a weight whose product is the row `z` for every token."""
    hidden = torch.zeros(tokens, 16, dtype=dtype, device=DEVICE)
    weight = torch.zeros(len(z), 16, dtype=dtype, device=DEVICE)
    hidden[:, 0], weight[:, 0] = 1, torch.tensor(z, dtype=dtype)
    return hidden.requires_grad_(), weight.requires_grad_()


def ints(*values):
    return torch.tensor(values, device=DEVICE)


def weighted_loss(out):
    """A loss with a different upstream gradient for every differentiable element."""
    values = [(i, getattr(out, name)) for i, name in enumerate(DIFFERENTIABLE)]
    return sum((x * (rand(*x.shape, seed=10 + i) * 2 - 1)).sum() for i, x in values if x is not None)


def run(function, hidden, weight, labels, loss=weighted_loss, **options):
    """The result and the gradients, on leaves of its own. The oracle's leaves are fp64."""

    def leaf(x):
        return (x.detach().double() if function is oracle else x.detach()).requires_grad_()

    leaves = [leaf(hidden), leaf(weight)]
    if options.get("bias") is not None:
        options["bias"] = leaf(options["bias"])
        leaves.append(options["bias"])
    if options.get("low_rank") is not None:
        options["low_rank"] = tuple(map(leaf, options["low_rank"]))
        leaves += options["low_rank"]
    out = function(leaves[0], leaves[1], labels, **options)
    total, out = out if isinstance(out, tuple) else (loss(out), out)
    return out, torch.autograd.grad(total, leaves)


def relative_error(got, want):
    return ((got.double() - want).norm() / want.norm().clamp(min=1e-30)).item()


def assert_values(got, want, tolerance=VALUE_TOLERANCE):
    for name in FIELDS:
        a, b = getattr(got, name), getattr(want, name)
        assert (a is None) == (b is None), name
        if a is not None:
            assert a.dtype == (torch.int64 if name == "top_ids" else torch.float32), name
            torch.testing.assert_close(a.double(), b.double(), atol=tolerance, rtol=0, msg=f"{name}: {{}}".format)


def assert_grads(got, want, tolerance):
    for name, (a, b) in enumerate(zip(got, want, strict=False)):
        assert a.shape == b.shape
        assert relative_error(a, b) <= tolerance, f"gradient {name}: {relative_error(a, b):.3g}"


def check(hidden, weight, labels, backend, loss=weighted_loss, memory_budget=None, **options):
    """Compares every field and every gradient with the oracle's, and returns the op's."""
    got, grads = run(
        logitless.linear_logprobs, hidden, weight, labels, loss, backend=backend, memory_budget=memory_budget, **options
    )
    want, want_grads = run(oracle, hidden, weight, labels, loss, **options)
    assert_values(got, want)
    assert_grads(grads, want_grads, max(GRAD_TOLERANCE[hidden.dtype], GRAD_TOLERANCE[weight.dtype]))
    return got, grads


def assert_same_bits(a, b):
    """For results, tensors, and sequences of either."""
    if isinstance(a, torch.Tensor):
        torch.testing.assert_close(a, b, atol=0, rtol=0, equal_nan=True)
    elif isinstance(a, (list, tuple)):
        for x, y in zip(a, b, strict=True):
            assert_same_bits(x, y)
    elif a is None or b is None:
        assert a is b
    else:
        assert_same_bits(*([getattr(x, name) for name in FIELDS] for x in (a, b)))
