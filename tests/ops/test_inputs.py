"""Inputs in every form that torch allows: strides, dtypes, empty batches, threads and streams."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from logitless import linear_logprobs
from tests.support.cases import (
    DEVICE,
    assert_grads,
    assert_same_bits,
    assert_values,
    check,
    ints,
    make,
    rand,
    run,
)
from tests.support.oracle import oracle

both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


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


@pytest.mark.parametrize("name", ["hidden", "weight", "labels", "bias"])
def test_a_lazy_view_reads_as_its_values(backend, name):
    call = dict(zip(["hidden", "weight", "labels"], make((3,)), strict=True)) | {"bias": rand(300), "backend": backend}
    assert_same_bits(run(linear_logprobs, **call | {name: torch._neg_view(-call[name])}), run(linear_logprobs, **call))
    zeros = torch._efficientzerotensor(call[name].shape, dtype=call[name].dtype, device=DEVICE)
    assert_same_bits(linear_logprobs(**call | {name: zeros}), linear_logprobs(**call | {name: 0 * call[name]}))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "value"), [("temperature", 0.5), ("mask", True)])
def test_a_host_value_is_read_during_the_call(name, value):
    args, pinned = make(), torch.tensor(value).pin_memory()
    want = linear_logprobs(*args, **{name: pinned.to(DEVICE)})
    torch.cuda._sleep(10**9)
    got = linear_logprobs(*args, **{name: pinned})
    pinned.zero_()
    assert_same_bits(got, want)
