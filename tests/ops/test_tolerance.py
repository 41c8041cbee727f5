"""The int8 screen: its bound for each token, its gradients, and that nothing but the token decides its result."""

import math
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from logitless import linear_logprobs, linear_token_loss
from logitless.ops.shares import share_redone
from tests.support.cases import (
    DEVICE,
    GRAD_TOLERANCE,
    assert_grads,
    assert_same_bits,
    assert_values,
    make,
    make_low_rank,
    make_teacher,
    rand,
    rand_ids,
    run,
)
from tests.support.limits import SMALLEST, limits
from tests.support.oracle import oracle
from tests.support.screening import assert_within_tolerance
from tests.support.sharded import on_ranks

N, H, V = 40, 64, 1500
screened = partial(linear_logprobs, tolerance=0.01, backend="fused")


@pytest.fixture(autouse=True)
def any_head_is_screened():
    with limits(least_screened=(0, 0)):
        yield


def trained_head(n=N, h=H, v=V, dtype=torch.bfloat16, seed=0):
    """As in a trained model, the later rows are improbable, all rows share a mean, and one channel is large."""
    hidden, weight, labels = make((n,), h, v, seed=seed)
    hidden[:, 0], weight[:, 0] = 10, -torch.arange(v, device=DEVICE) / 400
    return hidden.to(dtype), (weight * 0.7 + 0.3 * hidden[0].sign()).to(dtype), labels % 700


def policy_gradient(out):
    return (out.log_probs * (rand(len(out.log_probs), seed=4) - 0.3).relu() + 0.1 * out.entropy).sum()


@settings(
    max_examples=int(os.environ.get("LOGITLESS_EXAMPLES", 12)),
    deadline=None,
    derandomize=True,
    suppress_health_check=list(HealthCheck),
)
@given(
    seed=st.integers(0, 1000),
    h=st.sampled_from([64, 50, 200]),
    tolerance=st.sampled_from([0.01, 0.001, 0.1]),
    spread=st.sampled_from([1.0, 0.1, 10.0]),
    head=st.sampled_from([trained_head, lambda n, h, v, seed: make((n,), h, v, torch.bfloat16, seed)]),
    a_large_row=st.booleans(),
)
def test_the_bound_holds_for_every_token(seed, h, tolerance, spread, head, a_large_row):
    hidden, weight, labels = head(128, h, V, seed=seed)
    weight[seed] *= 20 if a_large_row else 1
    labels[::2] = (hidden[::2].float() @ weight.float().T).argmax(1)
    temperature = torch.cat([torch.logspace(-8, -2, 28), torch.logspace(-2, math.log10(2), 100)]).to(DEVICE)
    assert_within_tolerance(hidden * spread, weight, labels, tolerance, temperature=temperature)


def test_the_bound_holds_where_rows_are_alike():
    """Their errors from h add up. With no one row standing out, nothing else would have their tiles redone."""
    hidden, weight, labels = make((128,), H, 8192)
    shared = make((2,), H, seed=3)[1][torch.arange(8192, device=DEVICE) // 4096]
    assert_within_tolerance(hidden.bfloat16(), (shared + 0.1 * weight).bfloat16(), labels, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("way", ["kept", "recomputed", "sparse", "one pass"])
def test_with_every_option_that_it_serves(dtype, way):
    options = {"temperature": rand(140) + 0.5, "mask": rand(140, seed=3) > 0.2, "bias": rand(V), "softcap": 50.0}
    options |= {"logit_scale": 0.9, "vocab_size": V - 30, "logsumexp": True, "top_k": 1, "sum_p_squared": True}
    options |= {"score_ids": rand_ids((140,), 2, V - 30), "low_rank": make_low_rank((140,), v=V, dtype=dtype)}
    head, function = trained_head(140, dtype=dtype), screened
    if way == "one pass":
        weights = (rand(140, seed=4) - 0.3).relu()

        def function(*args, **options):
            loss_fn = lambda out, g: out.log_probs * g + 0.1 * out.entropy  # noqa: E731
            return linear_token_loss(*args, loss_fn, weights, tolerance=0.01, backend="fused", **options)

    slab = {"kept": 2**30, "sparse": 600_000}.get(way, 0)
    with limits(**SMALLEST | {"slab": slab, "encoded_weight": 768 * H}):
        out, grads = run(function, *head, policy_gradient, skip_mass=1e-4 * (way == "sparse"), **options)
    want, want_grads = run(oracle, *head, policy_gradient, **options)
    assert_values(out, want, 0.01)
    assert_grads(grads, want_grads, 4e-3)
    assert_same_bits(out, screened(*head, **options))
    assert 0 < share_redone(*head, tolerance=0.01, backend="fused", **options) < 0.6


@pytest.mark.parametrize("way", ["frozen", "cross entropy"])
@pytest.mark.parametrize("temperature", [1.0, 0.05], ids=["in range", "recomputed"])
def test_with_kept_exponentials(way, temperature):
    hidden, weight, labels = trained_head(140)
    _, (want, _) = run(oracle, hidden, weight, labels, lambda out: out.log_probs.sum(), temperature=temperature)
    options = {"temperature": temperature, "entropy": False, "tolerance": 0.01, "backend": "fused"}
    with limits(least_chunk=128):
        if way == "frozen":
            out = linear_logprobs(hidden.requires_grad_(), weight, labels, memory_budget=256 * V, **options)
            loss = out.log_probs.sum()
        else:
            loss, _ = linear_token_loss(hidden.requires_grad_(), weight, labels, lambda out: out.log_probs, **options)
    assert_grads(torch.autograd.grad(loss, hidden), [want], GRAD_TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("memory_budget", [0, None])
def test_backward_uses_the_logits_of_forward(memory_budget):
    """Then each token's probabilities sum to 1, however coarse the screen. With other logits they would not."""
    hidden, weight, labels = trained_head(dtype=torch.float16)
    weight[:, 1] = 1
    out = screened(hidden.requires_grad_(), weight, labels, tolerance=0.9, logsumexp=True, memory_budget=memory_budget)
    (grad,) = torch.autograd.grad(out.logsumexp.sum(), hidden)
    assert (grad[:, 1] - 1).abs().max() <= 2**-10
    assert (out.logsumexp - oracle(hidden, weight, labels, logsumexp=True).logsumexp).abs().max() > 2**-9


def test_a_token_has_the_same_bits_in_any_batch_and_with_any_fields(small_budgets):
    hidden, weight, labels = trained_head(140)
    whole, rows = screened(hidden, weight, labels), torch.tensor([139, 3, 77], device=DEVICE)
    some = screened(hidden[rows].requires_grad_(), weight, labels[rows], top_k=1, sum_p_squared=True)
    assert_same_bits([some.log_probs, some.entropy], [whole.log_probs[rows], whole.entropy[rows]])
    assert_same_bits(screened(hidden, weight, labels, entropy=False).log_probs, whole.log_probs)
    assert not torch.equal(whole.log_probs, linear_logprobs(hidden, weight, labels, backend="fused").log_probs)


@pytest.mark.parametrize("fault", ["nan token", "inf token", "zero token", "nan row", "inf row", "zero rows", "bans"])
def test_odd_values_behave_as_on_the_exact_path(fault):
    (hidden, weight, labels), options = trained_head(), {"backend": "fused", "memory_budget": 0}
    if "token" in fault:
        hidden[4, 0 if "zero" in fault else 7 :] = {"nan": math.nan, "inf": math.inf, "zero": 0}[fault.split()[0]]
    elif "row" in fault:
        weight[1300 : None if "zero" in fault else 1301, 0 if "zero" in fault else 9 :] = {
            "nan": math.nan,
            "inf": math.inf,
            "zero": 0,
        }[fault.split()[0]]
    else:
        banned = torch.cat([labels[:2], torch.arange(700, 1100, device=DEVICE)])
        options["bias"] = torch.zeros(V, device=DEVICE).index_fill(0, banned, -torch.inf)
    (out, grads), (want, want_grads) = (
        run(linear_logprobs, hidden, weight, labels, tolerance=x, **options) for x in (0.01, 0)
    )
    torch.testing.assert_close(out.log_probs, want.log_probs, atol=0.01, rtol=0, equal_nan=True)
    for a, b in zip(grads, want_grads, strict=True):
        assert torch.equal(a.isfinite(), b.isfinite()) and (fault != "bans" or torch.equal(a == 0, b == 0))
        assert_grads([a.nan_to_num(0, 0, 0)], [b.nan_to_num(0, 0, 0).double()], GRAD_TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"teacher": make_teacher((N,), v=V, dtype=torch.bfloat16)},
        lambda: {"top_k": 2},
        lambda: {"mean_logit": True},
        lambda: {"logit_dtype": torch.bfloat16},
        lambda: {"backend": "unfused"},
    ],
)
def test_where_it_cannot_serve_the_call_is_exact(options):
    assert_same_bits(*(screened(*trained_head(), tolerance=x, **options()) for x in (0.01, 0.0)))


def test_compiled():
    compiled = torch.compile(screened, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(*(run(function, *trained_head(), memory_budget=0) for function in (compiled, screened)))


@pytest.mark.parametrize("sequence_parallel", [False, True])
@on_ranks(2)
def test_on_several_ranks(sequence_parallel):
    hidden, weight, labels = trained_head()
    rank, temperature = dist.get_rank(), torch.logspace(-8, math.log10(2), N, device=DEVICE)
    options = {"group": dist.group.WORLD, "sequence_parallel": sequence_parallel, "memory_budget": 0}
    _, want = run(oracle, hidden, weight, labels, policy_gradient)
    shards, want = (
        [x.chunk(2)[rank] if sequence_parallel else x, w.chunk(2)[rank]] for x, w in ((hidden, weight), want)
    )
    with limits(least_screened=(0, 0)):
        assert_within_tolerance(*shards, labels, 0.01, temperature=temperature, **options)
        assert_grads(run(screened, *shards, labels, policy_gradient, **options)[1], want, 4e-3)
