"""The rest of what trainers take from logits: Σp², chosen ids, top-k, a sampler's support, rounded logits."""

import math

import pytest
import torch

from logitless import linear_logprobs
from tests.support.cases import (
    DEVICE,
    assert_grads,
    assert_same_bits,
    assert_values,
    check,
    from_logits,
    ints,
    make,
    rand,
    rand_ids,
    run,
)
from tests.support.oracle import oracle

both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def common(shape=(2, 5)):
    return {"temperature": rand(*shape) + 0.5, "mask": rand(*shape, seed=7) > 0.2}


@both_dtypes
def test_sum_p_squared(backend, dtype):
    out, _ = check(*make((2, 5), dtype=dtype), backend, sum_p_squared=True, **common())
    assert not out.sum_p_squared.requires_grad


@both_dtypes
@pytest.mark.parametrize("k", [1, 70, 1024])
def test_score_ids(backend, dtype, k):
    hidden, weight, labels = make((2, 2), dtype=dtype)
    ids = rand_ids((2, 2), k, 300)
    ids[0, :, -1] = labels[0]
    check(hidden, weight, labels, backend, score_ids=ids, **common((2, 2)))


def test_distillation_gradient_survives_cancellation(backend):
    """Near the teacher, the dense and the picked terms of dz cancel to a hundredth of their size."""
    hidden, weight, labels = make((6,), dtype=torch.bfloat16)
    teacher = oracle(hidden, weight, labels, temperature=0.5, top_k=16)
    target = (teacher.top_log_probs + 0.01 * rand(6, 16)).exp()
    check(
        hidden,
        weight,
        labels,
        backend,
        lambda out: (out.scores * target).sum(),
        temperature=0.5,
        score_ids=teacher.top_ids,
    )


@both_dtypes
def test_picked_logits_agree_with_the_normalizer_at_tiny_temperature(backend, dtype):
    if DEVICE.type == "cpu" and backend == "fused":
        pytest.skip("the interpreter leaves the order of a sum to numpy")
    hidden, weight, labels = make((20,), h=512, dtype=dtype)
    best = oracle(hidden, weight, labels, top_k=1).top_ids
    out = linear_logprobs(hidden, weight, labels, temperature=1e-8, score_ids=best, top_k=1, backend=backend)
    assert not out.scores.any() and not out.top_log_probs.any()


@both_dtypes
@pytest.mark.parametrize("k", [1, 5, 128])
def test_top_k(backend, dtype, k):
    shape = (2, 5) if k < 100 else (1, 2)
    out, _ = check(*make(shape, v=600, dtype=dtype), backend, top_k=k, **common(shape))
    assert not out.top_log_probs.requires_grad


@pytest.mark.parametrize("k", [1, 9])
def test_top_k_ties_go_to_the_lower_id(backend, k):
    z = torch.zeros(700)
    z[[650, 300, 290, 5]], z[[3, 699]] = 2, 1
    out = linear_logprobs(*from_logits(z.tolist(), torch.bfloat16), ints(5), top_k=k, backend=backend)
    assert out.top_ids.tolist() == [[5, 290, 300, 650, 3, 699, 0, 1, 2][:k]]


def test_top_k_of_the_whole_vocabulary_with_banned_tokens(backend):
    bias = torch.tensor([-math.inf, 0, -math.inf, 0, 0, 9], device=DEVICE)
    args = *from_logits([0, 1, 0, 3, 2, 0]), ints(1)
    out, _ = check(*args, backend, bias=bias, vocab_size=5, top_k=5, score_ids=ints(3, -1)[None])
    assert out.top_ids.tolist() == [[3, 4, 1, 0, 2]]


@pytest.mark.parametrize("k", [1, 2])
def test_top_k_in_chunks(backend, k, small_budgets):
    """The vocabulary is taken in pieces too, and the last has just one row."""
    args, options = make((140,), v=513), {"mask": rand(140) > 0.05, "bias": rand(513), "top_k": k}
    out = linear_logprobs(*args, backend=backend, **options)
    assert_values(out, oracle(*args, **options))
    assert torch.equal(out.entropy, linear_logprobs(*args, backend=backend, **options | {"top_k": None}).entropy)


@both_dtypes
@pytest.mark.parametrize("entropy", [False, True])
def test_support_ids(backend, dtype, entropy):
    hidden, weight, labels = make((2, 5), v=40, dtype=dtype)
    support = rand_ids((2, 5), 9, 40)
    support[0, :, :2], support[1, 0] = labels[0, :, None], -1
    options = {"bias": rand(40).to(dtype), "softcap": 9.0, "logit_scale": 0.8, **common()}
    out, _ = check(hidden, weight, labels, backend, support_ids=support, entropy=entropy, **options)
    assert out.log_probs[1, 0] == 0


def test_support_keeps_relative_accuracy(backend):
    hidden, weight = from_logits([20, 0, 30])
    out = linear_logprobs(hidden, weight, ints(0), support_ids=ints(1, 0)[None], entropy=False, backend=backend)
    out.log_probs.backward()
    assert out.log_probs.item() == pytest.approx(-2.0611537e-9, rel=1e-5, abs=0)
    assert weight.grad[:, 0].tolist() == pytest.approx([2.0611537e-9, -2.0611537e-9, 0], rel=1e-5, abs=0)


def test_support_without_entropy_reads_no_other_row(backend):
    hidden, weight, labels = make((5,), v=40)
    options = {"support_ids": rand_ids((5,), 4, 20), "entropy": False, "backend": backend}
    want = linear_logprobs(hidden, weight, labels % 20, **options)
    weight[20:] = torch.nan
    assert_same_bits(linear_logprobs(hidden, weight, labels % 20, **options), want)


@pytest.mark.parametrize("entropy", [False, True])
def test_a_banned_label_in_its_support_harms_no_other_token(backend, entropy):
    hidden, weight, _ = make((2,), v=3)
    options = {"bias": torch.tensor([0, 0, -math.inf], device=DEVICE), "entropy": entropy}
    args, support = (hidden, weight, ints(2, 0), lambda out: out.log_probs[1]), ints([0, 1], [0, 1])
    out, grads = run(linear_logprobs, *args, support_ids=support, backend=backend, **options)
    assert out.log_probs[0] == -math.inf
    assert_grads(grads, run(oracle, *args, support_ids=support, mask=ints(0, 1), **options)[1], 2e-5)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_an_overflow_shows_when_the_label_is_alone_in_its_support(backend, value):
    hidden, weight, _ = make((2,), v=3)
    hidden[0, 0] = value
    options = {"support_ids": ints([2, -1], [0, 1]), "entropy": False, "backend": backend}
    out, (d_hidden, d_weight) = run(linear_logprobs, hidden, weight, ints(2, 0), **options)
    assert out.log_probs.isfinite().tolist() == d_hidden.isfinite().all(1).tolist() == [False, True]
    assert not d_weight.isfinite().all()


@pytest.mark.parametrize("support", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_an_overflow_to_minus_infinity_is_not_taken_for_a_ban(backend, bias, support):
    """Its token has no upstream gradient, as under PPO, where the ratio is then 0."""
    hidden, weight, _ = make((2,), v=3)
    hidden[0, 0], weight[:, 0] = -math.inf, 1
    options = {"bias": rand(3) if bias else None, "support_ids": ints([2, 0], [0, 1]) if support else None}
    args = hidden, weight, ints(2, 0), lambda out: out.log_probs[1]
    _, grads = run(linear_logprobs, *args, entropy=False, backend=backend, **options)
    assert not grads[0][0].isfinite().any() and not grads[1].isfinite().all()


@pytest.mark.parametrize("logit_dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_logit_dtype(backend, logit_dtype):
    """Small integers over powers of two, so that the unrounded logits are exact and round the same everywhere."""
    hidden, weight, labels = make(dtype=torch.bfloat16)
    hidden, weight = (hidden * 16).round() / 16, (weight * 64).round() / 64
    options = {"bias": (rand(300) * 8).round() / 8, "logit_scale": 0.9, "score_ids": rand_ids((37,), 2, 300)}
    out, _ = check(hidden, weight, labels, backend, logit_dtype=logit_dtype, **options)
    unrounded = linear_logprobs(hidden, weight, labels, backend=backend, **options)
    assert torch.equal(out.log_probs, unrounded.log_probs) == (logit_dtype == torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_everything_at_once(backend, dtype, small_budgets):
    hidden, weight, labels = make((2, 5), v=600, dtype=dtype)
    options = {"bias": rand(600).to(dtype), "softcap": 9.0, "logit_scale": 0.8, "vocab_size": 590, **common()}
    options |= {"score_ids": rand_ids((2, 5), 5, 590), "support_ids": rand_ids((2, 5), 6, 590)}
    check(hidden, weight, labels % 590, backend, sum_p_squared=True, top_k=3, **options)


def test_unscored_rows_may_hold_anything(backend):
    hidden, weight, labels = make((10,))
    options = {"score_ids": rand_ids((10,), 3, 300), "support_ids": rand_ids((10,), 4, 300), **common((10,))}
    options |= {"sum_p_squared": True, "top_k": 2}
    want, want_grads = run(oracle, hidden, weight, labels, **options)
    unscored = ~options["mask"]
    hidden[unscored] = options["temperature"][unscored] = torch.nan
    options["score_ids"][unscored] = options["support_ids"][unscored] = 10**6
    out, grads = run(linear_logprobs, hidden, weight, labels, backend=backend, **options)
    assert unscored.any()
    assert_values(out, want)
    assert_grads(grads, want_grads, 2e-5)


def test_no_tokens(backend):
    ids = rand_ids((0,), 3, 300)
    out, _ = check(*make((0,)), backend, score_ids=ids, support_ids=ids, top_k=2, sum_p_squared=True)
    assert (out.scores.shape, out.top_ids.shape) == ((0, 3), (0, 2))
