"""Faults that libraries of this kind have shipped. Most are silent, and pass on random logits."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import (
    DEVICE,
    assert_grads,
    assert_same_bits,
    assert_values,
    check,
    from_logits,
    ints,
    make,
    rand,
    relative_error,
    run,
)
from oracle import oracle
from torch.autograd import forward_ad

from logitless import linear_logprobs

both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def close(value):
    return pytest.approx(value, abs=2e-6)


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
    hidden, weight = from_logits([0, 0], torch.bfloat16, tokens=1024)
    out = linear_logprobs(hidden, weight, ints(0).expand(1024), backend=backend)
    (2 * out.log_probs).sum().backward()
    assert weight.grad[:, 0].tolist() == [1024, -1024]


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


def test_upstream_gradient_is_per_token(backend):
    weights = torch.tensor([0, 1, -2, 0.5], device=DEVICE)
    check(*make((4,)), backend, lambda out: (out.log_probs * weights + out.entropy * weights.flip(0)).sum())


def strided(x, kind):
    if kind == "transposed":
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    if kind == "every other":
        return x.repeat_interleave(2, -1)[..., ::2]
    if kind == "misaligned":
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    return torch.cat([x, x], -1)[..., : x.shape[-1]]


@both_dtypes
@pytest.mark.parametrize("kind", ["transposed", "every other", "misaligned", "sliced"])
def test_strides(backend, dtype, kind):
    tensors = [*make((3, 6), dtype=dtype), rand(300), rand(3, 6) + 0.5, rand(3, 6, seed=2) > 0.2]
    upstream = strided(rand(3, 6, seed=3), kind)

    def call(hidden, weight, labels, bias, temperature, mask):
        leaves = [x.detach().requires_grad_() for x in (hidden, weight, bias)]
        out = linear_logprobs(*leaves[:2], labels, bias=leaves[2], temperature=temperature, mask=mask, backend=backend)
        return out, torch.autograd.grad([out.log_probs, out.entropy.sum()], leaves, [upstream, None])

    (got, got_grads), (want, want_grads) = call(*(strided(x, kind) for x in tensors)), call(*tensors)
    assert_values(got, want, 0 if backend == "fused" else 1e-5)
    assert_grads(got_grads, want_grads, 0 if backend == "fused" else 1e-3)


def test_expanded_inputs(backend):
    hidden, weight, labels = make((1,))
    temperature = torch.full((1,), 0.7, device=DEVICE).expand(9)
    check(hidden.expand(9, -1), weight, labels.expand(9), backend, temperature=temperature)


@pytest.mark.parametrize("hidden_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_autocast(backend, hidden_dtype):
    hidden, weight, labels = make()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out, grads = run(linear_logprobs, hidden.to(hidden_dtype), weight, labels, backend=backend)
    want, want_grads = run(oracle, hidden.bfloat16(), weight.bfloat16(), labels)
    assert_values(out, want)
    assert_grads(grads, want_grads, 3e-3)
    assert [grad.dtype for grad in grads] == [hidden_dtype, torch.float32]


def test_mixed_dtypes_lose_nothing(backend):
    hidden, weight, labels = make()
    _, grads = check(hidden.bfloat16(), weight, labels, backend)
    assert [grad.dtype for grad in grads] == [torch.bfloat16, torch.float32]


@both_dtypes
@pytest.mark.parametrize("shape", [(0,), (2, 0), (1,), (5,)])
def test_nothing_to_score(backend, dtype, shape):
    hidden, weight, labels = make(shape, dtype=dtype)
    out, grads = run(linear_logprobs, hidden, weight, labels.fill_(-100), bias=rand(300), backend=backend)
    assert out.log_probs.shape == shape
    assert not any(x.any() for x in (out.log_probs, out.entropy, *grads))


def test_temperature_divides_the_logits(backend):
    temperature = torch.tensor([0.5, 1, 2], device=DEVICE)
    out = linear_logprobs(*from_logits([2, 1, 0], tokens=3), ints(0, 0, 0), temperature=temperature, backend=backend)
    assert out.log_probs.tolist() == close([-0.1429316, -0.407606, -0.6802697])
    assert out.entropy.tolist() == close([0.4410574, 0.8323956, 1.0201913])


@pytest.mark.parametrize("kind", ["int", "0-dim", "one element", "per sample", "bf16", "integers"])
def test_odd_temperatures(backend, kind):
    temperature = {
        "int": 1,
        "0-dim": torch.tensor(0.7),
        "one element": rand(1) + 0.5,
        "per sample": rand(3, 1) + 0.5,
        "bf16": (rand(3, 3) + 0.5).bfloat16(),
        "integers": ints(1, 2, 3)[None],
    }[kind]
    check(*make((3, 3)), backend, temperature=temperature)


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


@pytest.mark.parametrize("name", ["hidden", "weight", "bias", "temperature"])
def test_a_forward_mode_tangent_is_refused(backend, name):
    hidden, weight, labels = make()
    arguments = {"hidden": hidden, "weight": weight, "labels": labels, "bias": rand(300), "temperature": rand(37) + 1}
    with forward_ad.dual_level():
        arguments[name] = forward_ad.make_dual(arguments[name], torch.ones_like(arguments[name]))
        with pytest.raises(ValueError, match=f"{name} has a forward-mode tangent"):
            linear_logprobs(**arguments, backend=backend)


def test_worker_thread(backend):
    args = make(dtype=torch.bfloat16)
    want = run(linear_logprobs, *args, backend=backend)
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(run, linear_logprobs, *args, backend=backend).result(), want)


@pytest.mark.gpu
def test_side_stream(backend):
    args = make((3000,), h=512, v=8192, dtype=torch.bfloat16)
    want = run(linear_logprobs, *args, backend=backend)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a kernel on another stream would read the copies before they exist
        got = run(linear_logprobs, *(x.clone() for x in args), backend=backend)
    stream.synchronize()
    assert_same_bits(got, want)


@pytest.mark.gpu
def test_fp32_follows_the_matmul_precision(backend):
    args = make((200,), h=512)
    want = oracle(*args).log_probs
    assert relative_error(linear_logprobs(*args, backend=backend).log_probs, want) < 1e-6
    torch.set_float32_matmul_precision("high")
    try:
        out, grads = run(linear_logprobs, *args, backend=backend)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 1e-5 < relative_error(out.log_probs, want) < 2e-3
    assert_grads(grads, run(oracle, *args)[1], 5e-3)
