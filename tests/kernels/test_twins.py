"""The small kernels that have a twin in PyTorch give its results, and the matmul's schedule leaves no trace."""

import pytest
import torch

pytest.importorskip("triton")

from logitless import linear_logprobs
from logitless.kernels.backward.choose_bands import choose_bands
from logitless.kernels.matmul import launch, tiles
from logitless.ops.backends import fused
from logitless.ops.backends.fused import backward
from logitless.ops.core import bands, logit_grad
from tests.support.cases import DEVICE, check, make, make_teacher, rand, run
from tests.support.skipping import from_logit_rows, peaked_logits


@pytest.fixture
def logit_grads(monkeypatch):
    """For each backward pass: the kernel's LogitGrad, PyTorch's, and the options."""
    recorded, kernel = [], fused.logit_grad

    def record(*arguments):
        recorded.append((kernel(*arguments), logit_grad.logit_grad(*arguments), arguments[-1]))
        return recorded[-1][0]

    monkeypatch.setattr(fused, "logit_grad", record)
    return recorded


@pytest.mark.parametrize("divergence", [None, "reverse_kl", "forward_kl", 0.3])
def test_the_terms_of_each_token(logit_grads, divergence):
    options = {"temperature": rand(37) + 0.3, "mask": rand(37, seed=2) > 0.2, "softcap": 9.0, "logit_scale": 0.7}
    options |= {"logsumexp": True, "mean_logit": True}
    if divergence:
        options |= {"teacher": make_teacher(), "divergence": divergence}
    run(linear_logprobs, *make(), backend="fused", **options)
    ((got, want, _),) = logit_grads
    assert torch.equal(got.live, want.live)
    for name in "a", "b", "c", "pin_values":
        torch.testing.assert_close(getattr(got, name)[want.live], getattr(want, name)[want.live], atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("skip_mass", [1e-4, 0.01, 0.5])
def test_the_bands_that_each_token_keeps(logit_grads, monkeypatch, skip_mass):
    monkeypatch.setattr(bands, "_LEAST_GAIN", -100)  # no band is made whole, which the next kernel does
    logits, labels = peaked_logits(70, 2900)
    run(linear_logprobs, *from_logit_rows(logits), labels, skip_mass=skip_mass, mask=rand(70) > 0.1, backend="fused")
    ((grad, _, options),) = logit_grads
    keep = choose_bands(grad.band_share, grad.pin_ids, grad.live, bands.rule_of(options), 0, options.real_rows)
    assert torch.equal(keep, bands.choose_bands(grad, options)) and not keep[:, grad.live].all()


@pytest.mark.parametrize("processors", [1, 2, 5] if DEVICE.type == "cpu" else [1, 7, 132])
@pytest.mark.parametrize("v", [2048, 4200])
def test_any_number_of_processors(monkeypatch, processors, v):
    """dH has one tile here, so its K is split among them. Each launch must leave its counters at 0 for the next."""
    target = tiles.target_of(DEVICE)._replace(processors=processors)
    monkeypatch.setattr(launch, "target_of", lambda device: target)
    extents, slots_for = [], backward.slots_for
    monkeypatch.setattr(backward, "slots_for", lambda *x: (extents.append(slots_for(*x)), extents[-1])[1])
    check(*make((9,), v=v, dtype=torch.bfloat16), "fused")
    assert extents[0].live_count.tolist() == [9, 1, 0, 0, 0, 0, 0]
