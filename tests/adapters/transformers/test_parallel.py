"""Under DDP, FSDP and ZeRO-3, two ranks with different batches get the mean of the gradients from real logits."""

import contextlib
import warnings
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

from logitless import FallbackWarning, defer_logits
from tests.hosts.changes import Reversed, no_fallback, set_an_entry
from tests.support.no_gpu import accelerate as no_gpu
from tests.support.ranks import rank_device, run_ranks

pytest.importorskip("transformers")

from logitless.adapters.transformers import causal_lm_logprobs, causal_lm_teacher, patch  # noqa: E402
from tests.adapters.transformers.models import (  # noqa: E402
    BACKEND,
    ZERO_3,
    LogitsSpy,
    assert_same_gradients,
    from_logits,
    gradients,
    objective,
    padded_batch,
    restoring_linear,
    tiny_model,
)


def shard(model, head_unit=None, **options):
    mesh = init_device_mesh(rank_device().type, (dist.get_world_size(),))
    for unit in [*model.model.layers, *([head_unit(model)] if head_unit else []), model]:
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, **options)
    return model


def shard_flat(model):
    """FSDP1, with the head in a unit of its own."""
    units = CustomPolicy(lambda module: module in (*model.model.layers, model.lm_head))
    return FullyShardedDataParallel(model, auto_wrap_policy=units, device_id=rank_device(), use_orig_params=True)


def zero_3(model, **settings):
    import deepspeed
    from deepspeed.runtime.zero.linear import zero3_linear_wrap

    config = ZERO_3 | {"train_micro_batch_size_per_gpu": 3, "gradient_clipping": 0} | settings
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0), config=config)[0]
    assert torch.nn.functional.linear is zero3_linear_wrap
    return engine


def whole_gradients(wrapped, model, loss):
    if type(wrapped).__name__ == "DeepSpeedEngine":
        from deepspeed.utils import safe_get_full_grad

        wrapped.backward(loss)
        grads = {name: safe_get_full_grad(p).clone() for name, p in model.named_parameters()}
        wrapped.step()
        return grads
    wrapped.zero_grad()
    loss.backward()
    is_flat = isinstance(wrapped, FullyShardedDataParallel)
    with wrapped.summon_full_params(wrapped, with_grads=True) if is_flat else contextlib.nullcontext():
        grads = {name.replace("_fsdp_wrapped_module.", ""): p.grad for name, p in model.named_parameters()}
        return {name: g.full_tensor() if isinstance(g, DTensor) else g.clone() for name, g in grads.items()}


WRAPPERS = {
    "fsdp1": shard_flat,
    "ddp": DistributedDataParallel,
    "ddp_find_unused": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    "ddp_static_graph": lambda model: DistributedDataParallel(model, static_graph=True),
    "fsdp_tied": shard,
    "fsdp_head_alone": lambda model: shard(model, lambda m: m.lm_head),
    "fsdp_head_with_norm": lambda model: shard(model, lambda m: [m.model.norm, m.lm_head]),
    "zero3": zero_3,
    "zero3_tied": zero_3,
}


def on_two_ranks(check, wrapper, *args):
    if "zero3" not in wrapper:
        return run_ranks(2, check, wrapper, *args)
    if not (find_spec("deepspeed") and find_spec("accelerate")):
        pytest.skip("needs deepspeed and accelerate")
    return run_ranks(2, with_deepspeed, check, wrapper, *args)


def with_deepspeed(check, *args):
    with no_gpu.installed(), restoring_linear():
        return check(*args)


CHANGES = {"new tensor": lambda x: x.clamp(max=1), "in place": set_an_entry}


def wrapped_and_reference(wrapper, change=None):
    model, reference = (tiny_model("gemma2", rank_device(), tie_word_embeddings="tied" in wrapper) for _ in range(2))
    if change:
        for lm in (model, reference):
            lm.register_forward_hook(lambda _, __, output: type(output)(logits=CHANGES[change](output.logits)))
    return WRAPPERS[wrapper](model), model, reference


def compare(wrapper, change=None):
    """Whether logits were made, and how many warnings said so."""
    wrapped, model, reference = wrapped_and_reference(wrapper, change)
    spy = LogitsSpy()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(3):
            batches = [padded_batch(rank_device(), seed=2 * step + rank) for rank in range(2)]
            with spy:
                out = causal_lm_logprobs(wrapped, batches[dist.get_rank()], backend=BACKEND)
                got = whole_gradients(wrapped, model, objective(out.log_probs, out.entropy))
            wanted = [from_logits(reference, batch)[:2] for batch in batches]
            torch.testing.assert_close(out.log_probs.double(), wanted[dist.get_rank()][0], atol=3e-5, rtol=0)
            assert_same_gradients(got, gradients(reference, sum(objective(*each) for each in wanted) / 2))
    return spy.seen, sum("full logits" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_fused(wrapper):
    assert on_two_ranks(compare, wrapper) == [(False, 0)] * 2


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("wrapper", ["ddp_static_graph", "fsdp1", "fsdp_head_alone", "zero3"])
def test_fallback(wrapper, change):
    assert on_two_ranks(compare, wrapper, change) == [(True, 1)] * 2


def read_after_the_forward(wrapper, with_loss, fused):
    """By then FSDP has freed the head's weight, and every wrapper has hung its hooks on the stand-in."""
    wrapped, model, reference = wrapped_and_reference(wrapper)
    patch(wrapped, backend=BACKEND)

    def loss(lm, seed):
        ids = padded_batch(rank_device(), seed)["input_ids"]
        output = lm(input_ids=ids, labels=ids)
        z_loss = (output.logits if fused else output.logits + 1).logsumexp(-1).square().mean()
        return z_loss + output.loss if with_loss else z_loss

    with no_fallback() if fused else pytest.warns(UserWarning, match="`add`"):
        for step in range(3):
            got = whole_gradients(wrapped, model, loss(wrapped, 2 * step + dist.get_rank()))
            wanted = sum(loss(reference, 2 * step + rank) for rank in range(2)) / 2
            assert_same_gradients(got, gradients(reference, wanted))


@pytest.mark.parametrize("with_loss, fused", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_logits_read_after_a_patched_forward_train_the_model(wrapper, with_loss, fused):
    on_two_ranks(read_after_the_forward, wrapper, with_loss, fused)


def row_by_row(logits, ids):
    logits.div_(0.7)
    rows = [row.log_softmax(-1).gather(1, labels[:, None]) for row, labels in zip(logits, ids, strict=True)]
    return torch.stack(rows).square().mean()


def through_a_function(logits, ids):
    """As with flash-attn's cross entropy."""
    return torch.nn.functional.cross_entropy(Reversed.apply(logits.flatten(0, 1)), ids.flatten())


def shifted_loss(logits, ids):
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    return loss * (1 + (logits.argmax(-1) == ids).float().mean())


def a_trainers_own_loss(wrapper, loss_fn):
    wrapped, model, reference = wrapped_and_reference(wrapper)
    for step in range(3):
        batches = [padded_batch(rank_device(), 2 * step + rank)["input_ids"] for rank in range(2)]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore" if loss_fn is through_a_function else "error", FallbackWarning)
            with defer_logits(wrapped, backend=BACKEND):
                logits = wrapped(input_ids=batches[dist.get_rank()]).logits
            got = whole_gradients(wrapped, model, loss_fn(logits, batches[dist.get_rank()]))
        wanted = sum(loss_fn(reference(input_ids=ids).logits, ids) for ids in batches) / 2
        assert_same_gradients(got, gradients(reference, wanted))


@pytest.mark.parametrize("loss_fn", [row_by_row, through_a_function, shifted_loss])
@pytest.mark.parametrize("wrapper", ["ddp_static_graph", "fsdp1", "fsdp_tied", "fsdp_head_alone", "zero3"])
def test_a_trainers_own_loss(wrapper, loss_fn):
    on_two_ranks(a_trainers_own_loss, wrapper, loss_fn)


def accumulate_without_the_engine(wrapper, reads_logits):
    """Given a plain `loss.backward()`, DeepSpeed averages the steps by a hook on the logits."""
    from deepspeed.utils import safe_get_full_grad

    model, reference = (tiny_model("gemma2", rank_device()) for _ in range(2))
    engine, batch = zero_3(model, gradient_accumulation_steps=2), padded_batch(rank_device())
    if reads_logits:
        patch(engine, backend=BACKEND)
    for step in range(2):
        if reads_logits:
            loss = engine(**batch, labels=batch["input_ids"]).logits.square().mean()
        else:
            out = causal_lm_logprobs(engine, batch, backend=BACKEND)
            loss = objective(out.log_probs, out.entropy)
        loss.backward()
        if step == 0:
            engine.step()
    got = {name: safe_get_full_grad(p) for name, p in model.named_parameters()}
    wanted = (
        reference(**batch).logits.square().mean() if reads_logits else objective(*from_logits(reference, batch)[:2])
    )
    assert_same_gradients(got, gradients(reference, wanted))


@pytest.mark.parametrize("reads_logits", [False, True])
def test_deepspeed_still_averages_accumulated_steps(reads_logits):
    on_two_ranks(accumulate_without_the_engine, "zero3", reads_logits)


def teach(wrapper):
    """The teacher's weight must outlive the call for which it was gathered."""
    wrapped, _, reference = wrapped_and_reference(wrapper)
    student, batch = tiny_model("llama", rank_device()), padded_batch(rank_device(), dist.get_rank())
    teachers = [causal_lm_teacher(lm, batch) for lm in (wrapped, reference)]
    got, wanted = (causal_lm_logprobs(student, batch, teacher=each, backend=BACKEND).divergence for each in teachers)
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp_head_alone", "zero3"])
def test_a_sharded_teacher(wrapper):
    on_two_ranks(teach, wrapper)


def weight_copies_alive_at_backward():
    wrapped, model, _ = wrapped_and_reference("fsdp_head_alone")
    copies, alive = [], []

    def note_the_copy(head, args, logits):
        copies.append(StorageWeakRef(logits._virtual.values.head.weight.untyped_storage()))

    model.lm_head.register_forward_hook(note_the_copy)
    for _ in range(2):
        out = causal_lm_logprobs(wrapped, padded_batch(rank_device()), backend=BACKEND)
        alive.append(not copies[-1].expired())
        out.log_probs.sum().backward()
    return alive


def test_under_fsdp_no_copy_of_the_weight_lasts_into_backward():
    assert run_ranks(2, weight_copies_alive_at_backward) == [[False, False]] * 2


def compare_mixed_precision():
    device = rank_device()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, output_dtype=torch.bfloat16)
    model = shard(tiny_model("granite", device), lambda m: m.lm_head, mp_policy=policy)
    reference, batch = tiny_model("granite", device), padded_batch(device)
    for parameter in reference.parameters():  # FSDP leaves buffers in fp32
        parameter.data = parameter.data.bfloat16()
    got, wanted = (causal_lm_logprobs(lm, batch, backend="unfused").log_probs for lm in (model, reference))
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=0)
    grads = {name: g.full_tensor() for name, g in gradients(model, got.sum()).items()}
    assert_same_gradients(grads, {name: g.float() for name, g in gradients(reference, wanted.sum()).items()})
    return got.dtype


def test_fsdp_output_dtype_does_not_round_the_result():
    assert run_ranks(2, compare_mixed_precision) == [torch.float32] * 2
