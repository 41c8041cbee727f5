"""linear_logprobs against the oracle, option by option."""

import dataclasses
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from logitless import LogProbs, linear_logprobs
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
    run,
)
from tests.support.oracle import oracle

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("shape", "h", "v"), [((2, 75), 80, 608), ((5,), 19, 301), ((), 1, 7)])
def test_shapes_and_dtypes(backend, dtype, shape, h, v):
    hidden, weight, labels = make(shape, h, v, dtype)
    out, grads = check(hidden, weight, labels, backend, temperature=rand(*shape) + 0.5)
    assert out.log_probs.shape == out.entropy.shape == shape
    assert [grad.dtype for grad in grads] == [dtype, dtype]


def test_vocabulary_of_one(backend):
    out, grads = run(linear_logprobs, *make(v=1), backend=backend)
    assert not any(x.any() for x in (out.log_probs, out.entropy, *grads))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("option", ["bias", "logit_scale", "softcap", "wide softcap", "vocab_size", "all"])
def test_logit_transforms(backend, dtype, option):
    hidden, weight, labels = make(dtype=dtype)
    options = {"bias": rand(300).to(dtype) * 4, "logit_scale": 0.37, "softcap": 6.0, "vocab_size": 257}
    options = (
        {"softcap": 1e4} if option == "wide softcap" else {k: v for k, v in options.items() if option in (k, "all")}
    )
    check(hidden, weight, labels % 257, backend, temperature=0.8, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_unscored_rows_reach_nothing(backend, dtype):
    hidden, weight, labels = make((150,), dtype=dtype)
    mask, temperature = rand(150) > 0.4, rand(150, seed=2) + 0.5
    labels[::7] = -100
    clean = check(hidden, weight, labels, backend, mask=mask, temperature=temperature)
    unscored = ~mask | (labels == -100)
    hidden[unscored], temperature[unscored], labels[~mask] = torch.nan, torch.nan, 2**40
    options = {"mask": mask, "temperature": temperature, "backend": backend}
    assert_same_bits(run(linear_logprobs, hidden, weight, labels, **options), clean)
    out, (d_hidden, _) = clean
    assert not any(x[unscored].any() for x in (out.log_probs, out.entropy, d_hidden))


def test_nan_gradient_of_an_unscored_token_reaches_nothing(backend):
    mask = rand(37) > 0.5
    upstream = torch.where(mask, 1.0, torch.nan)
    _, got = run(linear_logprobs, *make(), lambda out: (out.log_probs * upstream).sum(), mask=mask, backend=backend)
    _, want = run(linear_logprobs, *make(), lambda out: out.log_probs.sum(), mask=mask, backend=backend)
    assert_same_bits(got, want)


@pytest.mark.parametrize(
    "mask",
    [[[1], [0], [1]], [[True, False, True, True]], [[0.0, 0.5, 1.0, 0.0]], 1],
    ids=["sample", "position", "float", "one"],
)
def test_masks_broadcast(backend, mask):
    check(*make((3, 4)), backend, mask=torch.tensor(mask, device=DEVICE))


def test_ignore_index_inside_the_vocabulary_and_int32_labels(backend):
    hidden, weight, labels = make()
    labels[::3] = 0
    check(hidden, weight, labels.int(), backend, ignore_index=0)


@pytest.mark.parametrize("field", ["log_probs", "entropy"])
def test_one_output_alone(backend, field):
    check(*make(), backend, lambda out: (getattr(out, field) * rand(37)).sum())


def test_entropy_off(backend):
    out, _ = check(*make(), backend, entropy=False)
    assert out.entropy is None


def test_rows_without_gradient(backend):
    g, e = rand(150) * (rand(150, seed=2) > 0.6), rand(150, seed=3) * (rand(150, seed=4) > 0.8)
    check(*make((150,), dtype=torch.bfloat16), backend, lambda out: (out.log_probs * g + out.entropy * e).sum())


@pytest.mark.parametrize("trained", [0, 1, 2], ids=["hidden", "weight", "bias"])
def test_frozen_inputs(backend, trained):
    hidden, weight, labels = make()
    tensors = [hidden, weight, rand(300)]
    _, want = run(oracle, hidden, weight, labels, lambda out: out.log_probs.sum(), bias=tensors[2])
    tensors[trained].requires_grad_()
    linear_logprobs(hidden, weight, labels, bias=tensors[2], backend=backend).log_probs.sum().backward()
    assert_grads([tensors[trained].grad], [want[trained]], 2e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_many_chunks_and_slabs(backend, dtype, small_budgets):
    hidden, weight, labels = make((300,), v=800, dtype=dtype)
    options = {"bias": rand(800).to(dtype), "temperature": rand(300) + 0.5}
    check(hidden, weight, labels, backend, **options)
    check(hidden, weight, labels, backend, mask=rand(300, seed=5) > 0.4, **options)


@pytest.mark.parametrize("scale", [2.0**-12, 2.0**12])
def test_fp16_gradients_neither_underflow_nor_overflow(backend, scale):
    """dz is out of fp16's range at both scales, while the gradients that are checked are inside it."""
    hidden, weight, labels = make(v=1200, dtype=torch.float16)
    factor = 1024 if scale < 1 else 1 / 64
    temperature = 1.0 if scale < 1 else 1 / 64

    def loss(out):
        return out.log_probs.sum() * scale

    args = hidden * factor, weight / (1024 if scale < 1 else 1), labels, loss
    _, got = run(linear_logprobs, *args, temperature=temperature, backend=backend)
    _, want = run(oracle, *args, temperature=temperature)
    assert_grads(got[1:], want[1:], 1e-3)


def test_fp16_a_greedy_token_costs_the_others_no_accuracy(backend):
    """Its 1 / T is 1e8, but it has no gradient, so it must not set the scale of an fp16 slab."""
    hidden, weight, labels = make((8,), v=1200, dtype=torch.float16)
    labels[0] = (weight.float() @ hidden[0].float()).argmax()
    temperature = torch.ones(8, device=hidden.device).index_fill(0, ints(0), 0)
    check(hidden, weight / 8, labels, backend, temperature=temperature)


def test_fp16_nor_does_one_whose_label_lost(backend):
    hidden, weight, labels = make((8,), v=1200, dtype=torch.float16)
    temperature = torch.ones(8, device=hidden.device).index_fill(0, ints(0), 0)
    args = hidden, weight / 8, labels, lambda out: out.entropy.sum()
    _, got = run(linear_logprobs, *args, temperature=temperature, backend=backend)
    assert_grads(got, run(oracle, *args, temperature=temperature)[1], 1e-3)


@pytest.mark.parametrize("gap", [20, 30])
def test_fp16_confident_tokens_keep_their_gradient(backend, gap):
    args = *from_logits([gap, 0], torch.float16), ints(0)
    _, (_, d_weight) = run(linear_logprobs, *args, lambda out: out.log_probs.sum() * 2**40, backend=backend)
    want = 2**40 / (1 + math.exp(gap))
    assert d_weight[:, 0].tolist() == pytest.approx([want, -want], rel=2e-3)


def test_same_bits_on_every_call(backend):
    args = make((300,), h=128, v=1024, dtype=torch.bfloat16)
    assert_same_bits(*(run(linear_logprobs, *args, backend=backend) for _ in range(2)))


def test_outputs_may_be_changed_in_place(backend):
    def loss(out):
        return (out.log_probs.mul_(-2) + out.entropy.div_(4)).sum()

    check(*make((3, 4)), backend, loss)


def test_inputs_are_left_alone(backend):
    tensors = [*make(), rand(37), rand(37) > 0.5]
    before = [x.clone() for x in tensors]
    run(linear_logprobs, *tensors[:3], temperature=tensors[3], mask=tensors[4], backend=backend)
    assert_same_bits(tensors, before)


@pytest.mark.parametrize("changed", [0, 1, 2], ids=["hidden", "weight", "labels"])
def test_changing_an_input_before_backward_is_an_error(backend, changed):
    args = make()
    out = linear_logprobs(args[0], args[1].requires_grad_(), args[2], backend=backend)
    with torch.no_grad():
        args[changed].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.log_probs.sum().backward()


def test_backward_twice_but_no_second_derivative(backend):
    hidden, weight, labels = make()
    loss = linear_logprobs(hidden.requires_grad_(), weight, labels, backend=backend).entropy.sum()
    assert_same_bits(*(torch.autograd.grad(loss, hidden, retain_graph=True) for _ in range(2)))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, hidden, create_graph=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad(backend, mode):
    hidden, weight, labels = make()
    with mode():
        out = linear_logprobs(hidden.requires_grad_(), weight, labels.clone(), backend=backend)
    assert not out.log_probs.requires_grad
    assert_values(out, oracle(hidden, weight, labels))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, reentrant):
    hidden, weight, labels = make()

    def loss(hidden, weight):
        out = linear_logprobs(hidden, weight, labels, backend=backend)
        return (out.log_probs + out.entropy).sum()

    want = torch.autograd.grad(loss(hidden.requires_grad_(), weight.requires_grad_()), [hidden, weight])
    checkpoint(loss, hidden, weight, use_reentrant=reentrant).backward()
    assert_same_bits([hidden.grad, weight.grad], want)


def test_result_is_frozen():
    out = linear_logprobs(*make(), backend="unfused")
    assert isinstance(out, LogProbs)
    with pytest.raises(dataclasses.FrozenInstanceError):
        out.entropy = None


def test_upstream_gradient_is_per_token(backend):
    weights = torch.tensor([0, 1, -2, 0.5], device=DEVICE)
    check(*make((4,)), backend, lambda out: (out.log_probs * weights + out.entropy * weights.flip(0)).sum())
