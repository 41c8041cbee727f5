"""A banned id has no probability, and an overflow shows in its own token and in the gradients."""

import math

import pytest
import torch

from logitless import linear_logprobs
from tests.support.cases import (
    DEVICE,
    assert_same_bits,
    assert_values,
    check,
    from_logits,
    ints,
    make,
    relative_error,
    run,
)
from tests.support.oracle import oracle

both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def close(value):
    return pytest.approx(value, abs=2e-6)


@both_dtypes
@pytest.mark.parametrize("banned", [2, 600])
@pytest.mark.parametrize("temperature", [1.0, 0.01])
def test_minus_infinity_in_the_bias(backend, dtype, banned, temperature):
    bias = torch.tensor([0, 0] + [-math.inf] * banned, device=DEVICE)
    args = *from_logits([0] * len(bias), dtype), ints(0)
    out, grads = check(*args, backend, bias=bias, temperature=temperature, logit_scale=2.0)
    assert (out.log_probs.item(), out.entropy.item()) == close((-0.6931472, 0.6931472))
    assert not grads[1][2:].any() and not grads[2][2:].any()


def test_banned_label(backend):
    bias = torch.tensor([0, 0, -math.inf], device=DEVICE)
    out, _ = check(*from_logits([1, 0, 0]), ints(2), backend, bias=bias)
    assert out.log_probs.item() == -math.inf


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("options", [{}, {"softcap": 30.0}, {"top_k": 2}], ids=str)
def test_overflow_shows_in_its_own_token_and_in_the_gradients(backend, dtype, poison, options):
    hidden, weight, labels = make((9,), dtype=dtype)
    clean = linear_logprobs(hidden, weight, labels, backend=backend, **options)
    hidden[4, 7] = poison
    out, (d_hidden, d_weight) = run(linear_logprobs, hidden, weight, labels, backend=backend, **options)
    assert not any(x.isfinite().all() for x in (out.log_probs[4], out.entropy[4], d_hidden[4], d_weight))
    others = torch.arange(9, device=DEVICE) != 4
    assert_same_bits([out.log_probs[others], out.entropy[others]], [clean.log_probs[others], clean.entropy[others]])
    assert d_hidden[others].isfinite().all()


@pytest.mark.parametrize("logit", [-7e4, -math.inf])
def test_a_logit_below_fp16_has_no_probability_unless_it_overflowed_fp32(backend, logit):
    args = *from_logits([1, 0, logit]), ints(0)
    out, (_, d_weight) = run(linear_logprobs, *args, logit_dtype=torch.float16, backend=backend)
    if logit == -math.inf:
        assert out.entropy.isnan().all() and d_weight.isnan().any()
    else:
        want, (_, want_d_weight) = run(oracle, *from_logits([1, 0]), ints(0))
        assert_values(out, want)
        assert relative_error(d_weight[:2], want_d_weight) < 2e-5 and not d_weight[2].any()


def test_nan_shows_in_the_gradients_even_if_the_loss_clips_it(backend):
    hidden, weight, labels = make((5,))
    hidden[1, 0] = torch.nan
    _, grads = run(
        linear_logprobs,
        hidden,
        weight,
        labels,
        lambda out: out.log_probs.clamp(min=-50).sum(),
        backend=backend,
    )
    assert grads[0].isnan().any(1).tolist() == [False, True, False, False, False]
    assert grads[1].isnan().any()
