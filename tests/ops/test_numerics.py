"""Extreme logits and temperatures, and sums that must be fp32. Random logits would hide a fault in any of these."""

import math

import pytest
import torch

from logitless import linear_logprobs, linear_token_loss
from tests.support.cases import (
    DEVICE,
    GRAD_TOLERANCE,
    assert_grads,
    check,
    from_logits,
    ints,
    make,
    rand,
    relative_error,
    run,
)
from tests.support.oracle import oracle

both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def close(value):
    return pytest.approx(value, abs=2e-6)


def sum_of_log_probs(out):
    return out.log_probs.sum()


@both_dtypes
@pytest.mark.parametrize(("logit", "softcap"), [(-20, None), (-100, 30.0)])
def test_lanes_past_the_vocabulary(backend, dtype, logit, softcap):
    out = linear_logprobs(*from_logits([logit] * 130, dtype), ints(129), softcap=softcap, backend=backend)
    assert (out.log_probs.item(), out.entropy.item()) == close((-4.8675345, 4.8675345))


@both_dtypes
def test_all_logits_far_below_zero(backend, dtype):
    out = linear_logprobs(*from_logits([-12] * 256, dtype), ints(3), temperature=0.1, backend=backend)
    assert out.log_probs.item() == close(-5.5451774)


@both_dtypes
def test_padding_rows(backend, dtype):
    args = *from_logits([-5] * 100 + [0] * 100 + [math.nan] * 56, dtype), ints(99)
    out, (d_hidden, d_weight) = run(linear_logprobs, *args, vocab_size=100, backend=backend)
    assert out.log_probs.item() == close(-4.6051702)
    assert d_hidden.isfinite().all() and d_weight[:100].any() and not d_weight[100:].any()


@pytest.mark.parametrize("gap", [7, 20, 60])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_confident_token(backend, dtype, gap):
    hidden, weight = from_logits([gap, 0], dtype)
    out = linear_logprobs(hidden, weight, ints(0), backend=backend)
    out.log_probs.backward()
    other = 1 / (1 + math.exp(gap))
    assert out.log_probs.item() == pytest.approx(math.log1p(-other), rel=1e-5, abs=0)
    assert out.entropy.item() == pytest.approx(gap * other - math.log1p(-other), rel=1e-5, abs=0)
    rounding = 1e-5 if dtype == torch.float32 else 2**-8
    assert weight.grad[:, 0].tolist() == pytest.approx([other, -other], rel=rounding, abs=0)


def test_signs_hold_at_every_sharpness(backend):
    hidden, weight, _ = make((200,))
    temperature = torch.logspace(-9, 3, 200, device=DEVICE)
    out, grads = run(
        linear_logprobs,
        hidden,
        weight,
        (hidden @ weight.T).argmax(1),
        temperature=temperature,
        backend=backend,
    )
    assert (out.log_probs <= 0).all() and (out.entropy >= 0).all()
    assert all(x.isfinite().all() for x in (out.log_probs, out.entropy, *grads))


def test_weight_gradient_is_summed_in_fp32(backend, small_budgets):
    """The first token adds 1. Each later run of 128 tokens adds less than bf16 could add to that."""
    hidden, weight = from_logits([0, 0], torch.bfloat16, tokens=1152)
    labels, upstream = ints(0).expand(1152), torch.full((1152,), 2.0**-15, device=DEVICE)
    upstream[0], upstream[1:128] = 2, 0
    two_passes = (linear_logprobs(hidden, weight, labels, backend=backend).log_probs * upstream).sum()
    one_pass, _ = linear_token_loss(hidden, weight, labels, lambda out, g: out.log_probs * g, upstream, backend=backend)
    for loss in two_passes, one_pass:
        assert torch.autograd.grad(loss, weight)[0][:, 0].tolist() == [1 + 2**-6, -1 - 2**-6]


def test_hidden_gradient_is_summed_in_fp32(backend, small_budgets):
    """The label's slab comes first and adds 1; each later one adds less than bf16 could add to that."""
    hidden, weight = from_logits([0] * 4096, torch.bfloat16)
    with torch.no_grad():
        weight[:, 1], weight[-1, 1] = -(2**-6), 1
    linear_logprobs(hidden, weight, ints(4095), backend=backend).log_probs.backward()
    assert hidden.grad[0, 1].item() == 1 + 2**-6


def test_logits_are_not_rounded(backend):
    hidden = torch.ones(1, 2, dtype=torch.bfloat16, device=DEVICE)
    weight = torch.tensor([[32, 0.125], [32, 0]], dtype=torch.bfloat16, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert linear_logprobs(hidden, weight, ints(0), backend=backend).log_probs.item() == close(-0.632599)


def test_temperature_divides_the_logits(backend):
    temperature = torch.tensor([0.5, 1, 2], device=DEVICE)
    out = linear_logprobs(*from_logits([2, 1, 0], tokens=3), ints(0, 0, 0), temperature=temperature, backend=backend)
    assert out.log_probs.tolist() == close([-0.1429316, -0.407606, -0.6802697])
    assert out.entropy.tolist() == close([0.4410574, 0.8323956, 1.0201913])


@both_dtypes
def test_zero_temperature_on_padding(backend, dtype):
    hidden, weight, labels = make(dtype=dtype)
    real = rand(37) > 0.5

    def loss(out):
        return ((out.log_probs + out.entropy) * real).sum()

    out, grads = run(linear_logprobs, hidden, weight, labels, loss, temperature=real.float(), backend=backend)
    assert out.log_probs.isfinite().all() and out.entropy.isfinite().all()
    _, want = run(linear_logprobs, hidden, weight, labels, loss, mask=real, backend=backend)
    assert_grads(grads, want, 0 if backend == "fused" else 1e-3)


@pytest.mark.parametrize(
    ("z", "options", "expected"),
    [([100, 50, 0], {"softcap": 30}, -2.1185219), ([16, 0], {"logit_scale": 0.0625}, -1.3132617)],
)
def test_softcap_and_scale(backend, z, options, expected):
    out = linear_logprobs(*from_logits(z), ints(1), backend=backend, **options)
    assert out.log_probs.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("options", [{"logit_scale": 0.9}, {"softcap": 30.0}], ids=str)
def test_scaled_logits_at_a_tiny_temperature(backend, options):
    """A GPU's compiler may fuse the scaling with x − maximum, whose rounding residue 1 / T then magnifies."""
    hidden, weight, labels = make((9,), dtype=torch.bfloat16)
    options = options | {"temperature": 1e-8}
    _, grads = run(linear_logprobs, hidden, weight, labels, sum_of_log_probs, backend=backend, **options)
    _, want = run(oracle, hidden, weight, labels, sum_of_log_probs, **options)
    assert_grads(grads, want, GRAD_TOLERANCE[torch.bfloat16])


def test_large_bias_does_not_overflow_in_the_slots_past_the_last_token(backend, device):
    bias = torch.zeros(32, device=device)
    bias[3] = 130
    check(*make((5,), 16, 32), backend, sum_of_log_probs, bias=bias)


def test_gradient_of_an_unscored_token_does_not_set_the_fp16_scale(device):
    """Padding has a temperature of 0, so its coefficients dwarf those of the real tokens."""
    mask = torch.arange(6, device=device) > 0
    upstream = torch.where(mask, 1.0, 1e6)
    args = make((6,), dtype=torch.float16)
    check(*args, "fused", lambda out: (out.log_probs * upstream).sum(), mask=mask, temperature=mask.float())


@pytest.mark.gpu
def test_fp32_follows_the_matmul_precision(backend):
    args = make((200,), h=512)
    want = oracle(*args).log_probs
    highest = relative_error(linear_logprobs(*args, backend=backend).log_probs, want)
    assert highest < 1e-6
    torch.set_float32_matmul_precision("high")
    try:
        out, grads = run(linear_logprobs, *args, backend=backend)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 2 * highest < relative_error(out.log_probs, want) < 2e-3
    assert_grads(grads, run(oracle, *args)[1], 5e-3)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("memory_budget", [None, 0])
def test_a_greedy_token_does_not_spoil_the_other_tokens_fp16_gradients(backend, passes, memory_budget):
    """Its gradient is 1e8 times theirs, but only at its label and its best row. Autocast keeps that finite."""
    hidden, weight, labels = (x.half().float() if x.is_floating_point() else x for x in make((8,), v=2000))
    options = {"temperature": (torch.arange(8, device=DEVICE) > 0).float()}
    function = linear_logprobs if passes == 2 else lambda *a, **k: linear_token_loss(*a, lambda x: x.log_probs, **k)
    with torch.autocast(DEVICE.type, torch.float16):
        _, got = run(
            function, hidden, weight, labels, sum_of_log_probs, memory_budget=memory_budget, backend=backend, **options
        )
    _, want = run(oracle, hidden, weight, labels, sum_of_log_probs, **options)
    d_hidden, d_weight = ((a - b).norm(dim=1) / b.norm(dim=1) for a, b in zip(got, want, strict=True))
    assert d_hidden.max() < 1e-3 and d_weight.median() < 1e-3
