"""Heads and losses that are not plain: the right result through the real layer, and one warning."""

import copy
import functools
import inspect
import warnings
from unittest import mock

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core import tensor_parallel
from megatron.core.models.common.language_module import language_module
from megatron.core.models.gpt import GPTModel

from logitless.megatron import forward_logprobs, patch
from tests.megatron import checks, models
from tests.support.ranks import rank_device


class LoRA(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.to_wrap, self.gather_output = layer, False
        self.down = torch.nn.Parameter(layer.weight.detach()[:2].clone())
        self.up = torch.nn.Parameter(layer.weight.detach()[:, :2].clone())

    def forward(self, input_, **kwargs):
        logits, bias = self.to_wrap(input_, **kwargs)
        hidden = tensor_parallel.copy_to_tensor_model_parallel_region(input_)
        return logits + hidden @ self.down.T @ self.up.T, bias


class ParallelLoRA(torch.nn.Module):
    """Has the form of Megatron-Bridge's: two parallel layers, of which the second gets the whole sequence."""

    def __init__(self, layer):
        super().__init__()
        config = copy.copy(layer.config)
        config.sequence_parallel = config.gradient_accumulation_fusion = False
        build = functools.partial(
            tensor_parallel.ColumnParallelLinear, config=config, init_method=config.init_method, bias=False
        )
        torch.manual_seed(1)
        self.to_wrap, self.gather_output = layer.requires_grad_(False), False
        self.down = build(models.HIDDEN, 4, gather_output=True, disable_grad_reduce=layer.sequence_parallel)
        self.up = build(4, models.VOCAB)
        self.to(rank_device())

    def forward(self, input_, **kwargs):
        logits, bias = self.to_wrap(input_, **kwargs)
        if self.to_wrap.sequence_parallel:
            input_ = tensor_parallel.gather_from_sequence_parallel_region(input_)
        return logits + (self.up(self.down(input_)[0])[0] * 0.5).reshape(logits.shape), bias


def a_low_rank_adapter(mode, **config):
    def add_adapter(model):
        model.output_layer = ParallelLoRA(model.output_layer)

    batches = [checks.make_batch()]
    stock, fused = (checks.build_chunks(prepare=add_adapter, **config) for _ in range(2))
    expected = checks.schedule_step(stock, mode, False, batches)
    assert patch(fused)[0].status == "fused"
    with checks.no_logits():
        checks.assert_same(checks.schedule_step(fused, mode, True, batches), expected)


@pytest.mark.parametrize("mode", checks.MODES)
@pytest.mark.parametrize("settings", [{}, {"tp": 2}, {"tp": 2, "sequence_parallel": True}], ids=str)
def test_a_low_rank_adapter_is_fused(mode, settings):
    checks.on_ranks(a_low_rank_adapter, mode, **settings)


class SmoothedLoss(GPTModel):
    def compute_language_model_loss(self, labels, logits):
        return logits.mean(-1).T + super().compute_language_model_loss(labels, logits)


class Subclassed(torch.nn.Parameter):
    """As quantized and further-sharded weights are."""


def lora(model):
    model.output_layer = LoRA(model.output_layer)


def replaced_forward(model):
    real = model.output_layer.forward
    model.output_layer.forward = lambda *args, **kwargs: (real(*args, **kwargs)[0].sin(), None)


def forward_hook(model):
    model.output_layer.register_forward_hook(lambda layer, args, output: (output[0].sin(), None))


def backward_hook(model):
    model.output_layer.register_full_backward_hook(lambda layer, grads, _: (3 * grads[0],))


def weight_subclass(model):
    model.output_layer.weight = Subclassed(model.output_layer.weight.detach())


def fsdp_weight(model):
    model.output_layer.weight.__fsdp_param__ = True


@pytest.mark.parametrize(
    ("prepare", "reason", "tp", "modes"),
    [
        (lora, "is a LoRA", 1, checks.MODES),
        (replaced_forward, "has been replaced", 1, checks.MODES[:2]),
        (forward_hook, "hooks", 1, checks.MODES[:2]),
        (backward_hook, "hooks", 1, ["logprobs"]),  # Megatron's own loss cannot run under this hook
        (weight_subclass, "is a Subclassed", 1, checks.MODES[:2]),
        (fsdp_weight, "sharded beyond", 1, checks.MODES[:2]),
        (lora, "is a LoRA", 2, checks.MODES),
    ],
)
def test_a_head_that_is_not_plain_runs_for_real(prepare, reason, tp, modes):
    for mode in modes:
        for report in checks.on_ranks(checks.compare_fallback, mode, reason, prepare, tp=tp):
            assert report.status == "unfused" and reason in report.reason


@pytest.mark.parametrize("mode", checks.MODES[:2])
def test_fallback_with_sequence_parallelism_and_tied_weights(mode):
    checks.on_ranks(checks.compare_fallback, mode, "hooks", forward_hook, tp=2, sequence_parallel=True, tied=True)


def test_a_models_own_loss_is_kept():
    (report,) = checks.on_ranks(checks.compare_fallback, "patch", "own compute_language_model_loss", cls=SmoothedLoss)
    assert report.status == "unfused"


def smooth_labels(model):
    def smoothed(logits, labels, group):
        return tensor_parallel.vocab_parallel_cross_entropy(logits, labels, 0.1)

    model.vocab_parallel_cross_entropy = smoothed


def test_a_models_own_cross_entropy_is_kept():
    (report,) = checks.on_ranks(checks.compare_fallback, "patch", "own vocab_parallel_cross_entropy", smooth_labels)
    assert report.status == "unfused"


def patched_in_megatron(name):
    owners = {
        "forward": [tensor_parallel.ColumnParallelLinear],
        "compute_language_model_loss": [language_module.LanguageModule],
        "vocab_parallel_cross_entropy": [
            tensor_parallel,
            inspect.getmodule(tensor_parallel.vocab_parallel_cross_entropy),
        ],
    }[name]
    real = getattr(owners[0], name)

    @functools.wraps(real)
    def doubled(*args, **kwargs):
        output = real(*args, **kwargs)
        return (2 * output[0], output[1]) if isinstance(output, tuple) else 2 * output

    with mock.patch.object(owners[0], name, doubled), mock.patch.object(owners[-1], name, doubled):
        return checks.compare_fallback("patch", name)


@pytest.mark.parametrize("name", ["forward", "compute_language_model_loss", "vocab_parallel_cross_entropy"])
def test_a_patch_on_megatron_itself_is_kept(name):
    (report,) = checks.on_ranks(patched_in_megatron, name)
    assert report.status == "unfused"


def deferred_wgrad(mode):
    stock, fused = models.build_gpt(), models.build_gpt()
    batch, buffers = checks.make_batch(), []
    # Megatron builds such a model only with Apex, and drains these buffers with Apex's matmul.
    for model, is_fused in ((stock, False), (fused, True)):
        layer = model.output_layer
        model.config = layer.config = copy.copy(model.config)
        model.config.defer_embedding_wgrad_compute = True
        layer.embedding_activation_buffer, layer.grad_output_buffer = [], []
        layer.gradient_accumulation_fusion = True
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = checks.results(model, mode, is_fused, batch)
        (hidden,), (logit_grad,) = layer.embedding_activation_buffer, layer.grad_output_buffer
        buffers.append(found | {"hidden": hidden.detach(), "logit_grad": logit_grad})
    assert any("defer_embedding_wgrad_compute" in str(warning.message) for warning in caught)
    checks.assert_same(buffers[1], buffers[0])


@pytest.mark.parametrize("mode", checks.MODES[:2])
def test_deferred_weight_gradient_gets_its_buffers(mode):
    checks.on_ranks(deferred_wgrad, mode)


def under_a_global_hook(mode):
    def mark(model):
        model.output_layer.is_head = True

    def clamp_logits(module, args, output):
        return (
            (output[0].clamp(-1, 1), None) if hasattr(module, "is_head") and type(output[0]) is torch.Tensor else None
        )

    with torch.nn.modules.module.register_module_forward_hook(clamp_logits):
        report = checks.compare_fallback(mode, "global module hooks", mark)
    model = models.build_gpt()
    with checks.no_logits():
        checks.results(model, mode, True)
    return report


@pytest.mark.parametrize("mode", checks.MODES[:2])
def test_a_global_hook_sees_real_logits_while_it_lasts(mode):
    (report,) = checks.on_ranks(under_a_global_hook, mode)
    assert report.status == "unfused"


def batch_invariant_loss(where):
    from megatron.core.transformer.custom_layers import batch_invariant_kernels

    model, batch = models.build_gpt(dtype=torch.bfloat16), checks.make_batch()
    model.config = copy.copy(model.config)  # the other layers would need Megatron's GPU kernels
    model.config.batch_invariant_mode = where == "config"
    expected = model(*batch.args, labels=batch.labels)
    with mock.patch.object(batch_invariant_kernels, "is_batch_invariant_mode_enabled", lambda: where == "process"):
        (report,) = patch(model)
        with pytest.warns(UserWarning, match="batch_invariant_mode"):
            assert torch.equal(model(*batch.args, labels=batch.labels), expected)
    return report


@pytest.mark.parametrize("where", ["config", "process"])
def test_batch_invariant_mode_keeps_megatrons_bits(where):
    checks.skip_without("batch_invariant_mode")
    (report,) = checks.on_ranks(batch_invariant_loss, where)
    assert report.status == "unfused" and "batch_invariant_mode" in report.reason


def dtensor_weight():
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    model = models.build_gpt()
    mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, rank_device().type)
    shard = DTensor.from_local(model.output_layer.weight.detach(), mesh, [Shard(0)])
    model.output_layer.weight = torch.nn.Parameter(shard)
    return patch(model)[0]


def test_a_dtensor_weight_never_reaches_the_kernels():
    (report,) = checks.on_ranks(dtensor_weight)
    assert report.status == "unfused" and "DTensor" in report.reason


def observed_logits():
    from megatron.core.tensor_observation import capture_tensor_observations

    model, seen = models.build_gpt(), []
    with capture_tensor_observations(lambda *args: seen.append(args[3]), frozenset({"output_logits"})):
        expected = checks.results(model, "patch", False)
        with pytest.warns(UserWarning, match="recording the logits"):
            checks.assert_same(checks.results(model, "patch", True), expected)
    assert torch.equal(*seen)


def test_an_observer_sees_real_logits():
    pytest.importorskip("megatron.core.tensor_observation")
    checks.on_ranks(observed_logits)


class ValueHead(torch.nn.Linear):
    gather_output = False

    def forward(self, hidden, **kwargs):
        return super().forward(hidden), None


def value_head():
    model, batch = models.build_gpt(), checks.make_batch()
    model.output_layer = ValueHead(models.HIDDEN, 1, device=rank_device())
    before, attributes = model(*batch.args), dict(vars(model))
    (report,) = patch(model)
    assert report.status == "skipped" and "value head" in report.reason
    assert vars(model) == attributes and torch.equal(model(*batch.args), before)
    with pytest.raises(ValueError, match="value head"):
        forward_logprobs(model, *batch.args, labels=batch.labels)


def test_a_value_head_is_left_alone():
    checks.on_ranks(value_head)
