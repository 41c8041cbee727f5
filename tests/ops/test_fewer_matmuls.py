"""Kept logits, the frozen head, `memory_budget`, `low_rank` and fp32 are exact. test_work.py counts their matmuls."""

import gc
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from logitless import linear_logprobs, linear_token_loss
from tests.support.cases import (
    DEVICE,
    GRAD_TOLERANCE,
    assert_grads,
    assert_same_bits,
    assert_values,
    check,
    make,
    make_low_rank,
    make_teacher,
    rand,
    rand_ids,
    run,
    weighted_loss,
)
from tests.support.limits import limits
from tests.support.oracle import oracle

N, V = 140, 600
BUDGETS = {"least": 0, "a part": 140_000, "all": 2 * N * V}
sixteen_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def every_option():
    options = {"temperature": rand(N) + 0.5, "mask": rand(N, seed=3) > 0.2, "bias": rand(V), "softcap": 9.0}
    return options | {"logit_scale": 0.9, "vocab_size": V - 20, "logsumexp": True, "top_k": 1}


def clipped(out):
    """A third of the tokens have no gradient."""
    return ((out.log_probs + (0 if out.logsumexp is None else out.logsumexp)) * (rand(N, seed=9) - 0.3).relu()).sum()


@sixteen_bits
@pytest.mark.parametrize("options", [dict, every_option])
def test_any_budget_gives_the_same_outputs_and_the_oracles_gradients(dtype, options):
    hidden, weight, labels = make((N,), v=V, dtype=dtype)
    loss = weighted_loss if options is dict else clipped
    outs = [check(hidden, weight, labels % 580, "fused", loss, x, **options())[0] for x in BUDGETS.values()]
    assert_same_bits(outs, outs[:1] * 3)


@sixteen_bits
@pytest.mark.parametrize(
    "options", [dict, every_option, lambda: {"temperature": 0.02}], ids=["plain", "options", "cold"]
)
@pytest.mark.parametrize("loss", [clipped, weighted_loss], ids=["log-probs", "entropy too"])
def test_a_frozen_head(dtype, options, loss):
    (hidden, weight, labels), options = make((N,), v=V, dtype=dtype), options()
    want, (want_grad, *_) = run(oracle, hidden, weight, labels % 580, loss, **options)
    with limits(least_chunk=128):
        options |= {"memory_budget": 2 * 128 * V, "backend": "fused"}
        out = linear_logprobs(hidden.requires_grad_(), weight, labels % 580, **options)
        assert_same_bits(out, linear_logprobs(hidden.detach(), weight, labels % 580, **options))
    first, second = (torch.autograd.grad(loss(out), hidden, retain_graph=True) for _ in range(2))
    assert_grads(first, [want_grad], GRAD_TOLERANCE[dtype])
    assert_same_bits(first, second)


@pytest.mark.parametrize("tolerance", [0.0, 0.01])
def test_a_frozen_heads_bits_do_not_depend_on_the_last_steps_loss(tolerance):
    hidden, weight, labels = make((N,), v=V, dtype=torch.bfloat16)
    options, found = {"memory_budget": 2 * 128 * V, "backend": "fused", "tolerance": tolerance}, []
    with limits(least_chunk=128, least_screened=(0, 0)):
        for loss in clipped, weighted_loss, weighted_loss, clipped, clipped:
            out = linear_logprobs(hidden.requires_grad_(), weight, labels, **options)
            found.append((out.log_probs, out.entropy, *torch.autograd.grad(loss(out), hidden)))
    assert_same_bits(found[1], found[2])
    assert_same_bits(found[3], found[4])


def test_a_frozen_head_with_bans_an_overflow_and_a_confident_token():
    hidden, weight, labels = make((N,), v=V, dtype=torch.bfloat16)
    hidden[3] = 12 * weight[labels[3]]
    bias = torch.zeros(V, device=DEVICE).index_fill(0, labels[:1], -torch.inf)
    _, (want, *_) = run(oracle, hidden, weight, labels, lambda out: out.log_probs[1:].sum(), bias=bias)
    hidden[2, 0] = torch.inf
    with limits(least_chunk=128):
        out = linear_logprobs(
            hidden.requires_grad_(), weight, labels, bias=bias, memory_budget=256 * V, backend="fused"
        )
    (got,) = torch.autograd.grad(out.log_probs[1:].sum(), hidden)
    assert got.isnan().any(1).nonzero().tolist() == [[2]] and not got[0].any()
    assert_grads([got[4:], got[1]], [want[4:], want[1]], GRAD_TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("budget", ["a part", "all"])
def test_a_second_backward_a_checkpoint_and_a_crowded_allowance_give_the_same_bits(backend, budget):
    hidden, weight, labels = make((N,), v=V, dtype=torch.bfloat16)
    leaves = hidden.requires_grad_(), weight.requires_grad_()

    def loss(*head):
        return clipped(linear_logprobs(*head, labels, memory_budget=BUDGETS[budget], backend=backend))

    losses = [loss(*leaves), loss(*leaves), checkpoint(loss, *leaves, use_reentrant=False)]
    grads = [torch.autograd.grad(x, leaves, retain_graph=True) for x in [*losses, losses[0]]]
    assert_same_bits(grads, grads[:1] * 4)


def live_bytes():
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.device.type == DEVICE.type]
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())


@pytest.mark.slow
def test_calls_that_await_backward_share_one_allowance(backend):
    hidden, weight, labels = make((4,), 16, 2000, torch.bfloat16)
    budget = 4 * 128 * 2048
    score = partial(linear_logprobs, hidden, weight.requires_grad_(), labels, memory_budget=budget, backend=backend)
    before, outs = live_bytes(), [score() for _ in range(12)]
    assert 4 * 4 * 2000 <= live_bytes() - before < 1.1 * budget
    sum(out.log_probs.sum() for out in outs).backward()
    weight.grad = None
    assert live_bytes() - before < 20_000


def test_a_backward_that_needs_memory_frees_what_other_calls_hold():
    hidden, weight, labels = make((4,), 16, 2000, torch.bfloat16)
    score = partial(linear_logprobs, hidden.requires_grad_(), weight, labels, memory_budget=2 * 128 * 2048)
    before, (older, newer) = live_bytes(), [score(backend="fused") for _ in range(2)]
    assert live_bytes() - before > 2 * 128 * 2000
    (first,) = torch.autograd.grad(older.log_probs.sum(), hidden)
    assert live_bytes() - before < 20_000
    assert_same_bits(torch.autograd.grad(newer.log_probs.sum(), hidden), [first])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("spread", "temperature"), [(0.02, 1.0), (1e-3, 1.0), (3.0, 1000.0)])
def test_kept_logits_resolve_the_entropys_gradient_of_a_flat_distribution(dtype, spread, temperature):
    """It is proportional to the logits' distances from their mean."""
    hidden, weight, labels = make((64,), 64, 1024)
    head = hidden.to(dtype), (weight * spread / 3).to(dtype), labels
    check(*head, "fused", lambda out: 1e4 * out.entropy.sum(), temperature=temperature)


def in_one_pass(*args, **options):
    return linear_token_loss(*args, lambda out: out.log_probs + out.entropy, **options)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", GRAD_TOLERANCE, ids=str)
@pytest.mark.parametrize("function", [linear_logprobs, in_one_pass])
def test_low_rank(backend, dtype, function, small_budgets):
    hidden, weight, labels = make((2, 70), v=V, dtype=dtype)
    options = {"low_rank": make_low_rank((2, 70), v=V, dtype=dtype), "mask": rand(2, 70) > 0.2, "bias": rand(V)}
    options |= {"vocab_size": 580, "score_ids": rand_ids((2, 70), 2, 580), "logit_scale": 0.8}
    args = hidden, weight, labels % 580, lambda out: (out.log_probs + out.entropy).sum()
    (out, grads), (want, want_grads) = run(function, *args, backend=backend, **options), run(oracle, *args, **options)
    assert_values(out, want)
    assert_grads(grads, want_grads, GRAD_TOLERANCE[dtype])


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"teacher": make_teacher(dtype=torch.bfloat16)},
        lambda: {"support_ids": rand_ids((37,), 3, 300), "entropy": False},
        lambda: {"low_rank": make_low_rank(r=70, dtype=torch.bfloat16)},
    ],
    ids=["kept", "teacher", "pins", "two steps"],
)
def test_low_rank_on_the_other_paths(backend, options):
    check(*make(dtype=torch.bfloat16), backend, **{"low_rank": make_low_rank(dtype=torch.bfloat16)} | options())


@pytest.mark.parametrize("passes", [1, 2])
def test_lora_on_a_frozen_head_with_fp32_adapters(backend, passes, small_budgets):
    """As PEFT has them. They are cast to the head's dtype."""
    (hidden, weight, labels), (u, b) = make((N,), v=V, dtype=torch.bfloat16), make_low_rank((N,), v=V)
    _, want = run(
        oracle, hidden, weight, labels, lambda out: out.log_probs.sum() / 4, low_rank=(u.bfloat16(), b.bfloat16())
    )
    leaves, options = [x.requires_grad_() for x in (hidden, u, b)], {"entropy": False, "backend": backend}
    if passes == 1:
        loss, _ = linear_token_loss(hidden, weight, labels, lambda out: out.log_probs, low_rank=(u, b), **options)
    else:
        loss = linear_logprobs(hidden, weight, labels, low_rank=(u, b), **options).log_probs.sum()
    grads = torch.autograd.grad(loss / 4, leaves)
    assert_grads(grads, [want[0], *want[2:]], GRAD_TOLERANCE[torch.bfloat16])
    assert [x.dtype for x in grads] == [x.dtype for x in leaves]


def test_low_rank_with_skip_mass():
    hidden, weight, labels = make(v=1100, dtype=torch.bfloat16)
    options = {
        "low_rank": make_low_rank(v=1100, dtype=torch.bfloat16),
        "bias": -40.0 * (torch.arange(1100) >= 256).to(DEVICE),
    }
    _, grads = run(linear_logprobs, hidden, weight, labels % 256, skip_mass=0.01, backend="fused", **options)
    assert_grads(grads, run(oracle, hidden, weight, labels % 256, **options)[1], GRAD_TOLERANCE[torch.bfloat16])
    assert not grads[-1][256:].any()


@pytest.mark.parametrize("dtypes", [(torch.float16, torch.bfloat16), (torch.float32, torch.float16)], ids=str)
def test_mixed_dtypes_are_split_without_loss(dtypes):
    hidden, weight, labels = make()
    head = hidden.to(dtypes[0]), weight.to(dtypes[1]), labels
    options = {"score_ids": rand_ids((37,), 2, 300)}
    assert_values(linear_logprobs(*head, backend="fused", **options), oracle(*head, **options), 2e-5)


def test_without_labels(backend):
    (hidden, weight, labels), options = (
        make((2, 5)),
        {"teacher": make_teacher((2, 5)), "top_k": 2, "mask": rand(2, 5) > 0.3},
    )
    want, want_grads = run(oracle, hidden, weight, labels, lambda out: (out.entropy + out.divergence).sum(), **options)
    want.log_probs = want.teacher_log_probs = None
    for function in linear_logprobs, lambda *a, **k: linear_token_loss(*a, lambda x: x.entropy + x.divergence, **k):
        out, grads = run(
            function,
            hidden,
            weight,
            None,
            lambda x: (x.entropy + x.divergence).sum(),
            backend=backend,
            ignore_index=0,
            **options,
        )
        assert_values(out, want)
        assert_grads(grads, want_grads, GRAD_TOLERANCE[torch.float32])
        assert out.device == hidden.device
    with pytest.raises(ValueError, match="support_ids .* labels is None"):
        linear_logprobs(hidden, weight, None, support_ids=rand_ids((2, 5), 2, 300))
