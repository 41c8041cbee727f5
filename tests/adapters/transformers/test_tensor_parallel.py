"""A head that torch's tensor parallelism has split by rows, here unevenly, gives the results of the whole one."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module

pytest.importorskip("transformers")

from logitless import FallbackWarning, defer_logits  # noqa: E402
from logitless.adapters.transformers import causal_lm_logprobs, causal_lm_teacher, patch  # noqa: E402
from tests.adapters.transformers.models import (  # noqa: E402
    BACKEND,
    VOCAB,
    assert_same_gradients,
    close,
    from_logits,
    gradients,
    objective,
    padded_batch,
    tiny_model,
)
from tests.hosts.changes import Reversed, no_fallback  # noqa: E402
from tests.support.ranks import rank_device, run_ranks  # noqa: E402

OUTPUTS = {
    "a shard": {},
    "gathered": {"output_layouts": Replicate()},
    "a DTensor": {"output_layouts": Shard(-1), "use_local_output": False},
}


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def split_and_whole(output, reads=False):
    model, reference = (tiny_model("phi", rank_device()) for _ in range(2))
    parallelize_module(
        model, init_device_mesh(rank_device().type, (2,)), {"lm_head": ColwiseParallel(**OUTPUTS[output])}
    )
    if reads:
        model.lm_head.register_forward_hook(lambda _, __, x: x[...])
    return model, reference, pytest.warns(FallbackWarning) if reads else no_fallback()


def assert_same(model, loss, reference, wanted):
    close(whole(loss), wanted)
    assert_same_gradients({name: whole(x) for name, x in gradients(model, loss).items()}, gradients(reference, wanted))


def log_probs(output, reads):
    model, reference, expectation = split_and_whole(output, reads)
    batch = padded_batch(rank_device())
    with expectation:
        if (output, reads) == ("a shard", True):
            with pytest.raises(ValueError, match="one rank's shard"):
                causal_lm_logprobs(model, batch, backend=BACKEND)
            return
        out = causal_lm_logprobs(model, batch, backend=BACKEND)
    assert_same(model, objective(out.log_probs, out.entropy), reference, objective(*from_logits(reference, batch)[:2]))


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("output", OUTPUTS)
def test_log_probs(output, reads):
    run_ranks(2, log_probs, output, reads)


def the_models_loss(output, reads):
    model, reference, expectation = split_and_whole(output, reads)
    ids = padded_batch(rank_device())["input_ids"]
    assert patch(model, backend=BACKEND).status == "fused"
    with expectation, loss_parallel() if output == "a DTensor" else contextlib.nullcontext():
        loss = model(ids, labels=ids).loss
        assert isinstance(loss, DTensor) == (output == "a DTensor")
        assert_same(model, loss, reference, reference(ids, labels=ids).loss)


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("output", ["gathered", "a DTensor"])
def test_patch(output, reads):
    run_ranks(2, the_models_loss, output, reads)


def a_trainer_that_handles_dtensors():
    model, reference, expectation = split_and_whole("a DTensor")
    ids = padded_batch(rank_device())["input_ids"]

    def loss(logits):
        logits = whole(logits[:, :-1] / 0.7)
        return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()) + (logits.argmax(-1) / VOCAB).mean()

    with expectation, defer_logits(model, backend=BACKEND):
        logits = model(ids).logits
        assert isinstance(logits, DTensor) and logits.placements == (Shard(2),)
        assert_same(model, loss(logits), reference, loss(reference(ids).logits))
    with pytest.warns(FallbackWarning):  # on a shard, an operation means that shard
        shard = reference(ids).logits.chunk(2, -1)[torch.distributed.get_rank()]
        close(logits.to_local().logsumexp(-1), shard.logsumexp(-1))


def test_a_trainer_that_handles_dtensors():
    run_ranks(2, a_trainer_that_handles_dtensors)


def slices_on_both_sides_of_to_local():
    model, reference, expectation = split_and_whole("a DTensor")
    ids = padded_batch(rank_device())["input_ids"]
    with expectation, defer_logits(model, backend=BACKEND):
        logits = model(ids).logits
        for key in (slice(1, None), (slice(None), -1)):
            wanted = reference(ids).logits.log_softmax(-1).gather(2, ids[..., None])[..., 0]
            close(logits[key].to_local()[1:].logprobs(ids[key][1:]).log_probs, wanted[key][1:])


def test_slices_on_both_sides_of_to_local():
    run_ranks(2, slices_on_both_sides_of_to_local)


def transformers_own_style():
    from transformers.distributed.tensor_parallel import ColwiseParallel

    model, reference = (tiny_model("llama", rank_device()) for _ in range(2))
    style, mesh = ColwiseParallel(output_layouts=Replicate()), init_device_mesh(rank_device().type, (2,))
    style.shard_param(model.lm_head, "weight", mesh)
    style.install_forward(model.lm_head, mesh)
    batch = padded_batch(rank_device())
    with no_fallback():
        out = causal_lm_logprobs(model, batch, backend=BACKEND)
        with torch.no_grad():
            assert torch.equal(causal_lm_logprobs(model, batch, backend=BACKEND).log_probs, out.log_probs)
    assert_same(model, objective(out.log_probs, out.entropy), reference, objective(*from_logits(reference, batch)[:2]))


def test_transformers_own_style_is_fused_with_and_without_gradients():
    pytest.importorskip("transformers.distributed.tensor_parallel", reason="earlier releases split plain tensors")
    run_ranks(2, transformers_own_style)


def a_teacher():
    model, reference, expectation = split_and_whole("gathered")
    batch = padded_batch(rank_device())
    with expectation:
        teacher = causal_lm_teacher(model, batch)
        out = causal_lm_logprobs(model, batch, teacher=teacher, backend=BACKEND)
    close(out.teacher_log_probs, from_logits(reference, batch)[0])
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="the teacher's weight has changed"):
        causal_lm_logprobs(model, batch, teacher=teacher, backend=BACKEND)


def test_a_teacher():
    run_ranks(2, a_teacher)


def a_function_on_the_shard():
    """As in torchtitan's own loss."""
    model, reference, _ = split_and_whole("a DTensor")
    ids = padded_batch(rank_device())["input_ids"]
    with pytest.warns(FallbackWarning), defer_logits(model, backend=BACKEND):
        loss = Reversed.apply(model(ids).logits.to_local().float()).sin().sum()
    got = {name: whole(x) for name, x in gradients(model, loss).items()}
    assert_same_gradients(got, gradients(reference, -reference(ids).logits.sin().sum()))


def test_a_function_on_the_shard():
    run_ranks(2, a_function_on_the_shard)
