"""The sparse backward. Its bound is read off the gradients, and held against the fp64 oracle for every token."""

import math
import os

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from logitless import Teacher, linear_logprobs, linear_token_loss
from logitless.ops.grad_sink import WeightAndGradSink
from logitless.ops.logprobs import logprobs_with_sink
from logitless.ops.shares import share_of_work
from tests.support.cases import (
    DEVICE,
    GRAD_TOLERANCE,
    assert_grads,
    assert_same_bits,
    make,
    rand,
    rand_ids,
    relative_error,
    run,
    weighted_loss,
)
from tests.support.limits import limits
from tests.support.oracle import oracle
from tests.support.skipping import BAND, assert_bounded, from_logit_rows, peaked_logits

N, V = 24, 1900


def log_probs(out):
    return out.log_probs.sum()


LOSSES = {
    "log-probs": log_probs,
    "entropy": lambda out: (out.entropy - out.log_probs).sum(),
    "logsumexp": lambda out: out.logsumexp.sum(),
}


@pytest.fixture(params=["one slab", "several slabs"])
def slab_size(request):
    with limits(**{} if request.param == "one slab" else {"slab": 800_000}):
        yield


@pytest.fixture
def backend():
    """The fallback is exact."""
    return "fused"


def test_the_fallback_skips_nothing():
    logits, labels = peaked_logits(N, V)
    assert not assert_bounded(logits, labels, log_probs, 0.01, backend="unfused").any()
    assert share_of_work(*from_logit_rows(logits), labels, skip_mass=0.01, backend="unfused") == 1


@pytest.mark.slow
@settings(
    max_examples=int(os.environ.get("LOGITLESS_EXAMPLES", 12)),
    deadline=None,
    derandomize=True,
    suppress_health_check=list(HealthCheck),
)
@given(
    seed=st.integers(0, 1000),
    v=st.integers(600, 1500),
    skip_mass=st.sampled_from([0.01, 1e-3, 0.1, 0.9]),
    temperature=st.sampled_from([1.0, 0.5, 0.25, 3.0]),
    confidence=st.sampled_from([0, 8, 25]),
    loss=st.sampled_from(list(LOSSES)),
)
def test_the_bound_holds_for_every_token(backend, seed, v, skip_mass, temperature, confidence, loss):
    logits, labels = peaked_logits(16, v, seed)
    logits[torch.arange(16), labels] += confidence
    logits[0] = 0  # a flat token among them
    options = {"temperature": temperature, "logsumexp": True, "mask": rand(16, seed=seed) > 0.1}
    assert_bounded(logits * temperature**0.5, labels, LOSSES[loss], skip_mass, backend=backend, **options)


def test_most_of_a_peaked_distribution_is_skipped(backend, slab_size):
    logits, labels = peaked_logits(N, V)
    skipped = assert_bounded(logits, labels, log_probs, 0.01, backend=backend)
    kept = share_of_work(*from_logit_rows(logits), labels, skip_mass=0.01, backend=backend)
    assert kept < 0.5 and skipped.float().mean().item() == pytest.approx(1 - kept)


def test_the_budget_is_used_but_not_exceeded(backend):
    """Seven cold bands hold 0.003 of 1 − p each, so three of them fit in 0.01. The label's share does not count."""
    logits = torch.zeros(N, 8 * BAND, device=DEVICE)
    logits[:, BAND:], logits[:, 0] = math.log(0.003 / 0.979), 20
    labels = torch.zeros(N, dtype=torch.long, device=DEVICE)
    assert assert_bounded(logits, labels, log_probs, 0.01, backend=backend).sum(1).tolist() == [3 * BAND] * N


def test_labels_and_picked_ids_in_cold_bands_are_exact(backend, slab_size):
    logits, labels = peaked_logits(N, V)
    labels[::5] = V - 1
    ids = torch.where(rand(N, 2) < 0.3, rand_ids((N,), 2, V), -1)
    skipped = assert_bounded(logits, labels, weighted_loss, 0.01, backend=backend, score_ids=ids)
    assert skipped.any() and not (skipped.gather(1, ids.clamp(min=0)) & (ids >= 0)).any()


@pytest.mark.slow
@pytest.mark.parametrize("divergence", ["reverse_kl", "forward_kl", 0.5])
def test_both_heads_masses_count(backend, slab_size, divergence):
    (logits, labels), (teacher_logits, _) = peaked_logits(N, V), peaked_logits(N, V, seed=1)
    options = {"teacher": Teacher(*from_logit_rows(teacher_logits)), "divergence": divergence, "backend": backend}
    skipped = assert_bounded(logits, labels, lambda out: out.divergence.sum(), 0.01, **options)
    assert skipped.float().mean() > 0.2


@pytest.mark.slow
@pytest.mark.parametrize("divergence", ["reverse_kl", "forward_kl", 0.5])
def test_a_teacher_that_differs_only_in_the_tail(divergence):
    """The whole gradient then comes from the rows that a fixed budget would skip."""
    logits, labels = peaked_logits(N, V)
    teacher = Teacher(*from_logit_rows(logits + 0.5 * (logits < -3)))
    call = *from_logit_rows(logits), labels, lambda out: out.divergence.sum()
    _, (_, got) = run(linear_logprobs, *call, teacher=teacher, divergence=divergence, skip_mass=0.01, backend="fused")
    _, (_, want) = run(oracle, *call, teacher=teacher, divergence=divergence)
    assert share_of_work(*from_logit_rows(logits), labels, skip_mass=0.01, backend="fused") < 0.5
    assert ((got - want).abs().sum(0) <= 0.1 * want.abs().sum(0)).all()


def test_a_token_whose_mean_logit_has_gradient_skips_nothing(backend):
    def loss(out):
        return log_probs(out) + out.mean_logit[:2].sum()

    skipped = assert_bounded(*peaked_logits(N, V), loss, 0.01, backend=backend, mean_logit=True)
    assert not skipped[:2].any() and skipped[2:].any()


def trained_head(n=150, v=V, dtype=torch.float32, h=48):
    """Dense operands. The bias makes the later bands cold, and each token's state warms one of them."""
    hidden, weight, labels = make((n,), h - 16, v)
    bands = torch.arange(v, device=DEVICE) // BAND
    warm = (rand(n, seed=5) * (bands[-1] + 1)).long()
    hidden = torch.cat([hidden / 3, torch.eye(16, device=DEVICE)[warm]], 1)
    weight = torch.cat([weight, 12 * torch.eye(16, device=DEVICE)[bands] * (bands[:, None] > 0)], 1)
    return (hidden.to(dtype), weight.to(dtype), labels % BAND), -14.0 * (bands > 0)


@pytest.fixture
def kept_bands(monkeypatch):
    """Records which bands each backward pass keeps for which tokens."""
    from logitless.ops.fused import slabs

    recorded, band_lists = [], slabs.band_lists

    def recording(launch, plan, share, *rest):
        lists = band_lists(launch, plan, share, *rest)
        recorded.append(lists.row[:, : share.shape[1]] >= 0)
        return lists

    monkeypatch.setattr(slabs, "band_lists", recording)
    return recorded


@pytest.mark.slow
@pytest.mark.parametrize("dtype", GRAD_TOLERANCE)
def test_gradients_with_every_option(backend, dtype, slab_size, kept_bands):
    """They are the oracle's, less the bands that were dropped."""
    head, bias = trained_head(dtype=dtype)
    options = {"bias": bias, "temperature": rand(150) * 0.5 + 0.5, "mask": rand(150, seed=3) > 0.1, "softcap": 60.0}
    options |= {"logit_scale": 1.1, "vocab_size": V - 30, "top_k": 2, "support_ids": rand_ids((150,), 2, BAND)}

    def loss(out):
        return ((out.log_probs + out.entropy) * (rand(150, seed=8) > 0.1)).sum()

    out, grads = run(linear_logprobs, *head, loss, skip_mass=1e-3, backend=backend, **options)
    # With a bias for each token, the oracle's gradient of the bias is that of the logits.
    _, (_, _, dx) = run(oracle, *head, loss, **options | {"bias": bias[: V - 30].expand(150, -1)})
    kept = kept_bands.pop().T.repeat_interleave(BAND, 1)[:, : V - 30]
    assert kept[dx.any(1)].float().mean() < 0.9
    dx = torch.nn.functional.pad(dx * kept, (0, 30))
    hidden, weight, _ = (x.double() for x in head)
    assert_grads(grads, [dx @ weight, dx.T @ hidden, dx.sum(0)], GRAD_TOLERANCE[dtype])
    assert_same_bits(out, linear_logprobs(*head, backend=backend, **options))


@pytest.mark.parametrize(
    ("divergence", "dtype", "teacher_dtype"),
    [
        ("reverse_kl", torch.bfloat16, torch.bfloat16),
        ("forward_kl", torch.float16, torch.float16),
        (0.5, torch.bfloat16, torch.bfloat16),
        ("reverse_kl", torch.bfloat16, torch.float16),
    ],
    ids=str,
)
def test_gradients_with_a_teacher(divergence, dtype, teacher_dtype, kept_bands):
    """Both heads' states are gathered, each with a ragged H of its own. The teacher's takes two steps along K."""
    head, bias = trained_head(N, 1100, dtype, h=37)
    teacher = Teacher(*trained_head(N, 1100, teacher_dtype, h=75)[0][:2], bias)
    options = {"teacher": teacher, "divergence": divergence, "mask": rand(N, seed=3) > 0.1}

    def loss(out):
        return ((out.divergence - out.log_probs) * (rand(N, seed=8) > 0.1)).sum()

    _, grads = run(
        linear_logprobs, *head, loss, bias=bias, skip_mass=0.01, memory_budget=250_000, backend="fused", **options
    )
    _, (_, _, dx) = run(oracle, *head, loss, bias=bias.expand(N, -1), **options)
    kept = kept_bands.pop().T.repeat_interleave(BAND, 1)[:, :1100]
    assert kept[dx.any(1)].float().mean() < 0.9
    dx, hidden, weight = dx * kept, head[0].double(), head[1].double()
    assert_grads(grads, [dx @ weight, dx.T @ hidden, dx.sum(0)], GRAD_TOLERANCE[dtype])


def test_hidden_states_are_gathered_from_a_view():
    """What lies between their rows must not be read."""
    (hidden, weight, labels), bias = trained_head(N, 1100, torch.bfloat16)
    view = torch.cat([hidden, hidden * torch.nan], 1)[:, :48]
    options = {"bias": bias, "skip_mass": 0.01, "backend": "fused"}
    assert_same_bits(*(run(linear_logprobs, x, weight, labels, **options) for x in (view, hidden)))


@pytest.mark.parametrize("skip_mass", [0.01, 0.9])
@pytest.mark.parametrize("spread", [0.0, 0.3])
def test_a_flat_distribution_gives_the_exact_bits(backend, skip_mass, spread):
    hidden, weight, labels = make((N,), v=1030, dtype=torch.bfloat16)
    # In a graph the exact backward recomputes its logits too. Eagerly it would keep them, and round them.
    exact = torch.compile(linear_logprobs, fullgraph=True, backend="eager")
    got = run(linear_logprobs, hidden * spread, weight, labels, skip_mass=skip_mass, backend=backend)
    want = run(exact, hidden * spread, weight, labels, backend=backend)
    assert_same_bits(got, want)


@pytest.mark.slow
@pytest.mark.parametrize("h", [24, 80])
def test_a_slab_of_whole_bands_beside_one_that_skips(h):
    """The first half of the vocabulary is warm for every token. Hidden states of 24 are padded for the gather."""
    logits, labels = peaked_logits(N, 8 * BAND)
    logits[:, : 4 * BAND] = rand(N, 4 * BAND)
    with limits(slab=700_000):
        skipped = assert_bounded(
            logits, labels, log_probs, 0.01, "fused", h=h, mask=torch.arange(N, device=DEVICE) != 3
        )
    assert not skipped[:, : 4 * BAND].any() and skipped[:, 4 * BAND :].float().mean() > 0.5


def test_too_many_tokens_for_one_band_are_exact(small_budgets):
    head, bias = trained_head(20, 600)
    got, want = (run(linear_logprobs, *head, bias=bias, skip_mass=x, backend="fused") for x in (0.01, 0.0))
    assert_same_bits(got, want)


@pytest.mark.slow
def test_non_finite_tokens(backend):
    (hidden, weight, labels), bias = trained_head(N)
    options = {"bias": bias, "mask": torch.arange(N, device=DEVICE) > 1, "skip_mass": 0.01, "backend": backend}
    clean = run(linear_logprobs, hidden, weight, labels, **options)
    hidden[:2] = torch.nan
    assert_same_bits(run(linear_logprobs, hidden, weight, labels, **options), clean)
    hidden[5] = torch.inf
    _, (d_hidden, d_weight, _) = run(linear_logprobs, hidden, weight, labels, **options)
    assert d_hidden.isnan().any(1).nonzero().tolist() == [[5]] and d_weight.isnan().any(1).all()


def test_nothing_live(backend):
    head, bias = trained_head(4, 600)
    _, grads = run(linear_logprobs, *head, lambda out: 0 * log_probs(out), bias=bias, skip_mass=0.01, backend=backend)
    assert not any(grad.any() for grad in grads)


@pytest.mark.slow
def test_into_a_trainers_buffer_and_through_the_token_loss(backend):
    (hidden, weight, labels), bias = trained_head(N)
    options = {"bias": bias, "skip_mass": 0.05, "backend": backend}
    _, want = run(linear_logprobs, hidden, weight, labels, log_probs, **options)
    assert 0 < relative_error(want[1], run(oracle, hidden, weight, labels, log_probs, bias=bias)[1][1]) < 0.05

    _, grads = run(
        lambda *x, **k: linear_token_loss(*x, lambda out: out.log_probs, **k), hidden, weight, labels, **options
    )
    assert_same_bits(grads, want)
    buffer = torch.ones_like(weight)
    log_probs(
        logprobs_with_sink(hidden, WeightAndGradSink(weight.requires_grad_(), lambda: buffer), labels, **options)
    ).backward()
    torch.testing.assert_close(buffer - 1, want[1])
