"""The one-pass loss, against the oracle and the two-pass op."""

import gc
import weakref

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from logitless import linear_logprobs, linear_token_loss
from logitless.ops.grad_sink import WeightAndGradSink
from logitless.ops.logprobs import logprobs_with_sink
from logitless.ops.token_loss import token_loss_with_sink
from tests.support.cases import (
    DEVICE,
    GRAD_TOLERANCE,
    assert_grads,
    assert_same_bits,
    assert_values,
    from_logits,
    ints,
    make,
    rand,
    rand_ids,
    run,
)
from tests.support.limits import limits
from tests.support.oracle import oracle


def sft(out):
    return -out.log_probs


def ppo(out, old_log_probs, advantages):
    ratio = (out.log_probs - old_log_probs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) - 0.01 * out.entropy


def one_pass(loss_fn, *per_token, scale=1.0):
    """linear_token_loss, in the form that `run` takes."""

    def function(hidden, weight, labels, **options):
        loss, out = linear_token_loss(hidden, weight, labels, loss_fn, *per_token, **options)
        return loss * scale, out

    return function


def check(args, backend, loss_fn, *per_token, scale=1.0, **options):
    def loss(out):
        return (loss_fn(out, *per_token) * options.get("mask", 1)).sum() * scale

    out, grads = run(one_pass(loss_fn, *per_token, scale=scale), *args, backend=backend, **options)
    want, want_grads = run(oracle, *args, loss, **options)
    assert_values(out, want)
    assert_grads(grads, want_grads, GRAD_TOLERANCE[args[0].dtype])
    assert not out.log_probs.requires_grad
    return out, grads


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("chunks", [1, 3])
def test_sft_and_ppo(backend, dtype, chunks, request):
    if chunks > 1:
        request.getfixturevalue("small_budgets")
    args = make((2, 140), v=520, dtype=dtype)
    options = {"mask": rand(2, 140) > 0.2, "temperature": rand(2, 1) + 0.5}
    check(args, backend, sft, scale=0.125, entropy=False, **options)
    two_pass = linear_logprobs(*args, backend=backend, **options)
    old, advantages = two_pass.log_probs + rand(2, 140, seed=2) - 0.5, rand(2, 140, seed=3) - 0.5
    out, _ = check(args, backend, ppo, old, advantages, scale=-3.0, **options)
    assert_values(out, two_pass, 0 if backend == "fused" else 1e-5)
    loss, _ = linear_token_loss(args[0].requires_grad_(), *args[1:], ppo, old, advantages, backend=backend, **options)
    torch.testing.assert_close(loss, (ppo(two_pass, old, advantages) * options["mask"]).sum())


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_rows_without_gradient_drop_out(backend, dtype, entropy):
    advantages = rand(400) * (rand(400, seed=2) > 0.3)
    check(
        make((400,), dtype=dtype),
        backend,
        lambda out, a: out.log_probs * a,
        advantages,
        mask=rand(400, seed=3) > 0.1,
        entropy=entropy,
    )


@pytest.mark.parametrize("offset", [-200, -58, -40, 0, 48, 64, 72, 200])
@pytest.mark.parametrize("upstream", [1e-25, 1.0, 1e25])
def test_without_entropy_any_size_of_logit_and_gradient(backend, offset, upstream):
    """The kept exponentials of one token may leave bf16's range, and so may their factor."""
    hidden, weight, labels = make((20,), dtype=torch.bfloat16)
    hidden[:, 0], weight[:, 0] = 0, 1
    hidden[7, 0] = offset
    _, got = run(one_pass(lambda out: upstream * out.log_probs), hidden, weight, labels, backend=backend, entropy=False)
    _, want = run(oracle, hidden, weight, labels, lambda out: upstream * out.log_probs.sum())
    assert_grads([got[0][7, 1:], got[1][:, 1:]], [want[0][7, 1:], want[1][:, 1:]], GRAD_TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("logits", [[0, -20, -21], [0, -70, -71], [-30, -80, -81], [60, 0, -1]], ids=str)
def test_without_entropy_a_confident_token_keeps_its_relative_accuracy(backend, logits):
    args = *from_logits(logits, torch.bfloat16), ints(0)
    _, (_, d_weight) = run(one_pass(sft), *args, backend=backend, entropy=False)
    others = (torch.tensor(logits[1:], dtype=torch.float64, device=DEVICE) - logits[0]).exp()
    torch.testing.assert_close(d_weight[:, 0].double(), torch.cat([-others.sum()[None], others]), rtol=2**-6, atol=0)


@pytest.mark.parametrize("last_temperature", [1.0, 0.02], ids=["in range", "one chunk recomputed"])
def test_without_entropy_offloaded_into_a_buffer_and_twice(last_temperature, small_budgets):
    hidden, weight, labels = args = make((200,), 18, 301, torch.bfloat16)
    temperature, upstream = torch.ones(200, device=DEVICE), rand(200) * (rand(200, seed=2) > 0.2)
    temperature[-1], upstream[-1] = last_temperature, 0.01
    _, want = run(oracle, *args, lambda out: (out.log_probs * upstream).sum() / 4, temperature=temperature)
    buffer = torch.zeros_like(weight, dtype=torch.float32)
    head = hidden.requires_grad_(), WeightAndGradSink(weight.requires_grad_(), lambda: buffer), labels
    options = {"temperature": temperature, "entropy": False, "backend": "fused"}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), torch.clone):
        loss, _ = token_loss_with_sink(*head, lambda out, g: out.log_probs * g, upstream, **options)
    (loss / 4).backward(retain_graph=True)
    assert_grads([hidden.grad, buffer], want, GRAD_TOLERANCE[torch.bfloat16])
    doubled = [2 * hidden.grad, 2 * buffer]
    (loss / 4).backward()
    assert_same_bits([hidden.grad, buffer], doubled)


def test_without_entropy_a_loss_whose_only_gradient_is_at_the_label(backend):
    args = make(dtype=torch.bfloat16)
    check(args, backend, lambda out: out.log_probs + out.logsumexp, entropy=False, logsumexp=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_option(backend, dtype):
    hidden, weight, labels = make((9,), dtype=dtype)
    options = {"bias": rand(300).to(dtype), "softcap": 7.0, "logit_scale": 0.8, "vocab_size": 290, "top_k": 2}
    options |= {
        "score_ids": rand_ids((9,), 4, 290),
        "support_ids": rand_ids((9,), 5, 290),
        "sum_p_squared": True,
    }

    def loss_fn(out, teacher):
        return (out.scores * teacher).sum(-1) + out.log_probs * out.sum_p_squared + out.entropy

    check((hidden, weight, labels % 290), backend, loss_fn, rand(9, 4), temperature=0.7, **options)


@pytest.mark.parametrize("entropy", [False, True])
def test_support_alone(backend, entropy):
    check(make((9,), v=30), backend, sft, support_ids=rand_ids((9,), 5, 30), entropy=entropy)


def test_large_logits_keep_their_precision(backend):
    """Logits near 50, as real models have: in 16 bits they would be off by up to 0.125."""
    hidden, weight, labels = make((64,), dtype=torch.bfloat16)
    hidden[:, 0], weight[:, 0] = 8, 6
    _, got = run(one_pass(sft), hidden, weight, labels, backend=backend)
    _, want = run(oracle, hidden, weight, labels, lambda out: sft(out).sum())
    assert_grads(got[1:], want[1:], 4e-3)


def test_banned_tokens_and_tiny_temperature(backend):
    bias = torch.tensor([0, 0] + [-torch.inf] * 400, device=DEVICE)
    args = *from_logits([1, 0] + [0] * 400, torch.bfloat16, tokens=2), ints(1, 0)
    temperature = torch.tensor([1, 0.0], device=DEVICE)
    check(args, backend, lambda out: out.log_probs + out.entropy, bias=bias, temperature=temperature)


def test_fp16_loss_scaling(backend):
    """Unscaled, these gradients are far below fp16's range."""
    check(make(dtype=torch.float16), backend, lambda out: out.log_probs * 2.0**-24, scale=2.0**24)


def test_sums_over_chunks_are_fp32(backend, small_budgets):
    hidden, weight = from_logits([0, 0], torch.bfloat16, tokens=1024)
    upstream = torch.full((1024,), 2.0**-7, device=DEVICE)
    upstream[:128] = 4
    linear_token_loss(
        hidden, weight, ints(0).expand(1024), lambda out, g: out.log_probs * g, upstream, backend=backend
    )[0].backward()
    assert weight.grad[:, 0].tolist() == [260, -260]  # 256 + 7 × 0.5, rounded once


def test_unscored_losses_are_dropped(backend):
    args, mask = make(), rand(37) > 0.5
    advantages = rand(37, seed=2)
    results = [
        run(one_pass(lambda out, a: out.log_probs * a + 1, a), *args, mask=mask, backend=backend)
        for a in (advantages, advantages.masked_fill(~mask, torch.nan))
    ]
    assert_same_bits(*results)
    loss, _ = linear_token_loss(
        args[0].requires_grad_(), *args[1:], lambda out: out.log_probs * 0 + 1, mask=mask, backend=backend
    )
    assert loss == mask.sum()


@pytest.mark.parametrize("shape", [(0,), (5,)])
def test_nothing_to_score(backend, shape):
    hidden, weight, labels = make(shape)
    _, grads = run(one_pass(sft), hidden, weight, labels.fill_(-100), backend=backend)
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("trained", [0, 1], ids=["hidden", "weight"])
def test_frozen_inputs(backend, trained, small_budgets):
    args = make((140,))
    _, want = run(oracle, *args, lambda out: sft(out).sum())
    args[trained].requires_grad_()
    linear_token_loss(*args, sft, backend=backend)[0].backward()
    assert_grads([args[trained].grad], [want[trained]], 2e-5)


@pytest.mark.parametrize("tokens", [37, 300])
@pytest.mark.parametrize("passes", [1, 2])
def test_gradient_buffer_is_added_to_in_backward_only(backend, tokens, passes, small_budgets):
    hidden, weight, labels = make((tokens,), dtype=torch.bfloat16)
    labels, options = labels % 280, {"vocab_size": 280}
    _, (_, want) = run(oracle, hidden, weight, labels, lambda out: sft(out).sum() / 4, **options)
    before = rand(300, 48)
    buffer = before.clone()
    args = hidden, WeightAndGradSink(weight.requires_grad_(), lambda: buffer), labels
    if passes == 1:
        loss, _ = token_loss_with_sink(*args, sft, backend=backend, **options)
    else:
        loss = sft(logprobs_with_sink(*args, backend=backend, **options)).sum()
    assert torch.equal(buffer, before)
    (loss / 4).backward()
    assert weight.grad is None
    assert_grads([buffer - before], [want], 3e-3)


def test_backward_twice_and_checkpointing(backend, small_budgets):
    hidden, weight, labels = make((140,))
    leaves = [hidden.requires_grad_(), weight.requires_grad_()]

    def compute(*leaves):
        return linear_token_loss(*leaves, labels, lambda out: out.log_probs.exp(), backend=backend)[0] * 0.5

    loss = compute(*leaves)
    want = torch.autograd.grad(loss, leaves, retain_graph=True)
    assert_same_bits(torch.autograd.grad(loss, leaves), want)
    assert_same_bits(torch.autograd.grad(checkpoint(compute, *leaves, use_reentrant=False), leaves), want)
    checkpoint(compute, *leaves, use_reentrant=True).backward()  # differentiates each chunk's loss inside a backward
    assert_same_bits([leaf.grad for leaf in leaves], want)


def test_a_kept_loss_holds_no_buffer_after_backward(backend):
    hidden, weight, labels = make()
    saved = []

    def watch(x):
        x = x.detach()
        saved.append(weakref.ref(x))
        return x

    with torch.autograd.graph.saved_tensors_hooks(watch, lambda x: x):
        loss, _ = linear_token_loss(hidden.requires_grad_(), weight.requires_grad_(), labels, sft, backend=backend)
    loss.backward()
    gc.collect()
    assert saved and not any(ref() is not None for ref in saved)
    assert not any(
        isinstance(x, torch.Tensor) and x.numel() for x in tree_leaves(getattr(loss.grad_fn, "__dict__", {}))
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad(backend, mode):
    hidden, weight, labels = make()
    with mode():
        loss, _ = linear_token_loss(hidden.requires_grad_(), weight, labels, sft, backend=backend)
    assert loss.item() == pytest.approx(sft(oracle(hidden, weight, labels)).sum().item(), rel=1e-6)


def test_autocast_reaches_neither_sums_nor_gradients(backend):
    hidden, weight, labels = make()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        _, grads = run(one_pass(sft), hidden, weight, labels, backend=backend)
    assert_grads(grads, run(oracle, hidden.bfloat16(), weight.bfloat16(), labels, lambda out: sft(out).sum())[1], 3e-3)
    assert [grad.dtype for grad in grads] == [torch.float32] * 2


def test_mistakes_are_refused():
    hidden, weight, labels = make()
    args = hidden.requires_grad_(), weight, labels
    learned = torch.ones((), device=DEVICE, requires_grad=True)
    for error, message, rest, options in [
        (ValueError, "one loss per token", [lambda out: out.log_probs.mean()], {}),
        (ValueError, "another tensor that requires grad", [lambda out: out.entropy * learned], {}),
        (ValueError, "another tensor that requires grad", [lambda out: out.entropy + hidden.sum(1)], {}),
        (ValueError, r"per_token\[0\] requires grad", [ppo, rand(37) * learned, rand(37)], {}),
        (ValueError, r"per_token\[1\] has shape \(36,\)", [ppo, rand(37), rand(36)], {}),
        (TypeError, r"per_token\[1\] must be a torch.Tensor", [ppo, rand(37), 0.2], {}),
        (TypeError, "loss_fn must be a function", [rand(37)], {}),
        (TypeError, "unknown option 'temp'", [sft], {"temp": 1}),
    ]:
        with pytest.raises(error, match=message):
            linear_token_loss(*args, *rest, backend="fused", **options)


def test_a_loss_that_overwrites_what_its_gradient_needs_is_refused():
    def in_place(out):
        return out.log_probs.exp().mul_(2)

    with pytest.raises(RuntimeError, match="loss_fn changed a tensor in place"):
        run(one_pass(in_place), *make(), backend="fused")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(one_pass(in_place), *make(), backend="unfused")


@pytest.mark.parametrize("grad", [False, True])
def test_a_loss_that_changes_its_chunk_leaves_the_result_alone(grad):
    hidden, weight, labels = make()
    _, out = linear_token_loss(hidden.requires_grad_(grad), weight, labels, lambda out: out.log_probs.sub_(1))
    assert_values(out, oracle(hidden, weight, labels))


def test_a_mean_over_no_scored_token_has_zero_gradients(backend):
    hidden, weight, labels = make()
    mean = one_pass(sft, scale=torch.inf)  # 1 / 0 tokens
    _, grads = run(mean, hidden, weight, torch.full_like(labels, -100), bias=rand(300), backend=backend)
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("mask", [None, rand(37) > 0.3], ids=["all", "masked"])
def test_saved_tensors_may_come_back_contiguous(backend, mask):
    """As they do from activation offloading. Neither V nor H gives rows that TMA can read."""
    args, options = make(h=50, v=301, dtype=torch.bfloat16), {"mask": mask, "backend": backend}
    _, want = run(one_pass(sft), *args, **options)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        _, got = run(one_pass(sft), *args, **options)
    assert_same_bits(got, want)


def test_a_frozen_head_keeps_nothing_but_the_hidden_gradient():
    hidden, weight, labels = make((200,), 32, 1000)
    _, (want, _) = run(oracle, hidden, weight, labels, lambda out: out.log_probs.sum())
    copy, sizes = hidden.requires_grad_() * 1, []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        loss, _ = linear_token_loss(copy, weight, labels, lambda out: out.log_probs, backend="fused")
    assert sum(sizes) <= hidden.numel() + weight.numel() + 1
    copy.detach().mul_(2)
    assert_grads(torch.autograd.grad(loss, hidden), [want], 2e-5)


def test_one_pass_loss_whose_top_k_takes_several_chunks():
    args = make((130,), 16, 20)

    def one_pass(*args):
        return linear_token_loss(*args, lambda out: out.log_probs, top_k=2, backend="fused")

    want, want_grads = run(oracle, *args, lambda out: out.log_probs.sum(), top_k=2)
    with limits(top_k=0):
        got, grads = run(one_pass, *args)
    assert_values(got, want)
    assert_grads(grads, want_grads, GRAD_TOLERANCE[torch.float32])


def test_scaling_the_one_pass_loss_scales_the_bias_gradient(backend):
    args, bias = make((5,), 16, 20), rand(20)

    def one_pass(*args, **options):
        loss, out = linear_token_loss(*args, lambda out: out.log_probs, **options)
        return loss * 0.3, out

    _, want = run(oracle, *args, lambda out: out.log_probs.sum() * 0.3, bias=bias)
    assert_grads(run(one_pass, *args, bias=bias, backend=backend)[1], want, GRAD_TOLERANCE[torch.float32])


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a device assertion ends the process")
@pytest.mark.parametrize(
    "loss_fn",
    [lambda out: -out.log_probs / len(out.log_probs), lambda out: out.log_probs - out.log_probs.mean()],
    ids=["a mean", "a baseline"],
)
def test_a_loss_that_couples_tokens_is_right_or_refused(loss_fn, small_budgets):
    def total(tokens, backend):
        hidden, weight, labels = make((tokens,), 16, 20)
        loss, _ = linear_token_loss(hidden.requires_grad_(), weight, labels, loss_fn, backend=backend)
        assert loss.item() == pytest.approx(loss_fn(oracle(hidden, weight, labels)).sum().item(), abs=1e-3)

    total(100, "fused")
    total(200, "unfused")
    with pytest.raises(RuntimeError, match="a token's loss changed with the chunk that it was in"):
        total(200, "fused")


def test_a_loss_may_change_its_per_token_chunks_in_place(small_budgets):
    hidden, weight, labels = make((200,), 16, 20)
    loss, out = linear_token_loss(
        hidden.requires_grad_(), weight, labels, lambda out, g: out.log_probs * g.mul_(2), rand(200), backend="fused"
    )
    torch.testing.assert_close(loss, (out.log_probs * 2 * rand(200)).sum())


@pytest.mark.parametrize("temperature", [1e3, 1e8])
def test_a_softcap_at_a_huge_temperature(backend, temperature):
    hidden, weight, labels = make(dtype=torch.bfloat16)
    check((hidden, weight, labels), backend, lambda out: out.log_probs, softcap=3.0, temperature=temperature)
