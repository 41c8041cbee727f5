"""Subclasses of the output layer: Megatron-Bridge's capped heads, and the head of Megatron's dev branch."""

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core import tensor_parallel

from logitless.megatron import patch
from tests.megatron import checks, models, test_mtp


class Capped(torch.nn.Module):
    """Like Gemma 4's head."""

    def forward(self, *args, **kwargs):
        logits, bias = super().forward(*args, **kwargs)
        return 2.0 * torch.tanh(logits / 2.0), bias


class ScaledTwice(tensor_parallel.ColumnParallelLinear):
    """Scales its input too, and calls its base class by name and by position."""

    def forward(self, input_, weight=None, runtime_gather_output=None, **_):
        logits, bias = tensor_parallel.ColumnParallelLinear.forward(self, input_ / 3, weight, runtime_gather_output)
        return logits.float() * 1.5, bias


class MasksPadding(torch.nn.Module):
    def forward(self, *args, **kwargs):
        logits, bias = super().forward(*args, **kwargs)
        return logits.masked_fill(torch.arange(logits.shape[-1], device=logits.device) > 40, -30.0), bias


class OwnMatmul(torch.nn.Module):
    def forward(self, input_, weight=None, **_):
        return input_ @ self.weight.T, None


class Extend:
    """Adds a mix-in to a model's head as Megatron-Bridge does: the new class has the name of the old."""

    def __init__(self, mixin):
        self.mixin = mixin

    def __call__(self, model):
        base = type(model.output_layer)
        bases = (self.mixin,) if issubclass(self.mixin, base) else (self.mixin, base)
        model.output_layer.__class__ = type(base.__name__, bases, {})


def stays_fused(mixin, **config):
    batches = [checks.make_batch()]
    for mode in checks.MODES:
        stock, fused = (checks.build_chunks(prepare=Extend(mixin), **config) for _ in range(2))
        expected = checks.schedule_step(stock, mode, False, batches)
        assert patch(fused)[0].status == "fused"
        with checks.no_logits():
            checks.assert_same(checks.schedule_step(fused, mode, True, batches), expected)


@pytest.mark.parametrize("mixin", [Capped, ScaledTwice])
@pytest.mark.parametrize("settings", [{}, {"tp": 2, "sequence_parallel": True, "tied": True}], ids=["tp 1", "tp sp"])
def test_a_head_that_only_scales_or_caps_stays_fused(mixin, settings):
    checks.on_ranks(stays_fused, mixin, **settings)


@pytest.mark.parametrize(("mixin", "warning"), [(MasksPadding, "reads or changes them"), (OwnMatmul, "is a OwnMatmul")])
def test_any_other_subclass_gets_real_logits(mixin, warning):
    for mode in checks.MODES:
        (report,) = checks.on_ranks(checks.compare_fallback, mode, warning, Extend(mixin))
        assert report.status == "unfused" and mixin.__name__ in report.reason


@pytest.mark.skipif(
    not models.DEV_BRANCH,
    reason="needs Megatron-LM's dev branch, on which every other test runs with its LinearCrossEntropyModule too",
)
@pytest.mark.parametrize("mode", checks.MODES)
@pytest.mark.parametrize("settings", [{}, {"tp": 2, "sequence_parallel": True, "tied": True}], ids=["tp 1", "tp sp"])
def test_the_dev_branchs_linear_cross_entropy_is_taken_over(settings, mode):
    checks.on_ranks(test_mtp.compare_with_stock, mode, linear_loss=True, **settings)
