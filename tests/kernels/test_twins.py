"""The small kernels give the results of their plain definitions."""

import pytest
import torch

pytest.importorskip("triton")

from logitless import linear_logprobs
from logitless.kernels.constants import AFFORDABLE_UNITS, BUDGET_UNITS, MAX_BANDS
from logitless.ops.fused import slabs
from logitless.ops.logit_grad import logit_grad
from tests.support.cases import make, make_teacher, rand, run
from tests.support.skipping import from_logit_rows, peaked_logits


@pytest.fixture
def last_call(monkeypatch):
    """Watches a function of `slabs`. The list that it returns ends with the last call's arguments and result."""

    def watch(name):
        calls, function = [], getattr(slabs, name)
        monkeypatch.setattr(slabs, name, lambda *args: (calls.append((args, function(*args))), calls[-1][1])[1])
        return calls

    return watch


@pytest.mark.parametrize("divergence", [None, "reverse_kl", "forward_kl", 0.3])
def test_the_terms_of_each_token(last_call, divergence):
    options = {"temperature": rand(37) + 0.3, "mask": rand(37, seed=2) > 0.2, "softcap": 9.0, "logit_scale": 0.7}
    options |= {"logsumexp": True, "mean_logit": True}
    if divergence:
        options |= {"teacher": make_teacher(), "divergence": divergence}
    calls = last_call("logit_grad")
    run(linear_logprobs, *make(), backend="fused", **options)
    (_, plan, upstream, saved, inputs), got = calls[-1]
    want = logit_grad(upstream, saved, inputs, plan.options)
    assert torch.equal(got.live, want.live)
    for a, b in zip((*got.coefficients, got.pin_values), (*want.coefficients, want.pin_values[:, 0]), strict=True):
        torch.testing.assert_close(a[want.live], b[want.live], atol=1e-6, rtol=1e-5)


def bands_to_keep(share, labels, live, rule, vocab_rows):
    """Each token drops its lightest bands while their mass stays within its budget."""
    share, band = share.T, torch.arange(len(share), dtype=torch.int32, device=share.device)
    rows = (vocab_rows - band * rule.band_rows).clamp(max=rule.band_rows)
    may_skip = (share < rows * rule.density) & (share <= rule.budget) & (band != labels[:, None] // rule.band_rows)
    cost = torch.where(may_skip, (share / rule.budget * BUDGET_UNITS).nan_to_num(0).ceil(), BUDGET_UNITS).int()
    key = cost * MAX_BANDS + band  # orders the bands by cost, without ties
    ordered = key.sort(dim=1).values
    affordable = (ordered // MAX_BANDS).cumsum(1) <= AFFORDABLE_UNITS
    return ((key > torch.where(affordable, ordered, -1).amax(1, keepdim=True)) & live[:, None]).T


@pytest.mark.slow
@pytest.mark.parametrize("skip_mass", [1e-4, 0.01, 0.5])
def test_the_bands_that_each_token_keeps(last_call, skip_mass):
    calls, (logits, labels) = last_call("choose_bands"), peaked_logits(70, 2900)
    run(linear_logprobs, *from_logit_rows(logits), labels, skip_mass=skip_mass, mask=rand(70) > 0.1, backend="fused")
    (_, share, _, live, rule, _, vocab_rows), keep = calls[-1]
    assert torch.equal(keep, bands_to_keep(share, labels, live, rule, vocab_rows)) and not keep[:, live].all()
