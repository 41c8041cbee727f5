"""Vocab and sequence parallelism: every layout gives the one-device result, with the same bits on every rank."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from logitless import linear_logprobs
from logitless.ops.grad_sink import WeightAndGradSink
from logitless.ops.logprobs import logprobs_with_sink
from tests.support.cases import (
    DEVICE,
    GRAD_TOLERANCE,
    assert_grads,
    assert_same_bits,
    assert_values,
    from_logits,
    ints,
    make,
    make_low_rank,
    rand,
    rand_ids,
    run,
    weighted_loss,
)
from tests.support.limits import SMALLEST, limits
from tests.support.oracle import oracle
from tests.support.ranks import run_ranks
from tests.support.sharded import check_sharded, on_ranks
from tests.support.skipping import assert_bounded, peaked_logits


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@on_ranks(2)
def test_equals_one_device(backend, dtype, sequence_parallel, passes):
    options = {
        "temperature": rand(1, 3) + 0.5,
        "mask": rand(6, 3) > 0.3,
        "sequence_parallel": sequence_parallel,
    }
    check_sharded(*make((6, 3), v=600, dtype=dtype), backend, passes, **options)


@pytest.mark.parametrize("passes", [1, 2])
@on_ranks(2)
def test_every_option(backend, passes):
    hidden, weight, labels = make((6,), v=60)
    options = {
        "bias": rand(60),
        "softcap": 8.0,
        "logit_scale": 0.9,
        "vocab_size": 55,
        "sum_p_squared": True,
        "top_k": 33,
        "logsumexp": True,
        "mean_logit": True,
    }
    options |= {
        "score_ids": rand_ids((6,), 5, 55),
        "support_ids": rand_ids((6,), 6, 55),
        "mask": ints(1, 1, 0, 1, 1, 1),
    }
    check_sharded(hidden, weight, labels % 55, backend, passes, sequence_parallel=True, **options)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("sequence_parallel", [False, True])
@on_ranks(2)
def test_low_rank(backend, passes, sequence_parallel):
    options = {"low_rank": make_low_rank((6,), v=60, dtype=torch.bfloat16), "sequence_parallel": sequence_parallel}
    check_sharded(*make((6,), v=60, dtype=torch.bfloat16), backend, passes, **options)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@on_ranks(2)
def test_a_frozen_head_needs_no_more_collectives(sequence_parallel):
    hidden, weight, labels = make((260,), v=600, dtype=torch.bfloat16)
    _, (want, _) = run(oracle, hidden, weight, labels, lambda out: (out.log_probs * rand(260)).sum())
    hidden, want = (x.chunk(2)[dist.get_rank()] if sequence_parallel else x for x in (hidden, want))
    options = {"group": dist.group.WORLD, "sequence_parallel": sequence_parallel, "backend": "fused"}
    with (
        limits(least_chunk=128),
        mock.patch.object(dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor) as gather,
    ):
        shard = weight.chunk(2)[dist.get_rank()]
        out = linear_logprobs(hidden.requires_grad_(), shard, labels, memory_budget=2 * 128 * 300, **options)
    assert gather.call_count == 1 + sequence_parallel
    assert_grads(torch.autograd.grad(out.log_probs, hidden, rand(260)), [want], GRAD_TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("v", [60, 61, 2], ids=["even", "uneven", "a rank without rows"])
@pytest.mark.parametrize("hidden_as", ["plain", "replicated", "split"])
@on_ranks(3)
def test_a_dtensor_weight_is_scored_on_its_mesh(backend, v, hidden_as):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    (hidden, weight, labels), bias, (u, b) = make((6,), v=v), rand(v), make_low_rank((6,), v=v)
    want, want_grads = run(oracle, hidden, weight, labels, bias=bias, low_rank=(u, b), top_k=2)
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE.type)
    weight, bias, b = (distribute_tensor(x, mesh, [Shard(0)]) for x in (weight, bias, b))
    if hidden_as != "plain":
        hidden, u = (
            distribute_tensor(x, mesh, [Shard(0) if hidden_as == "split" else Replicate()]) for x in (hidden, u)
        )
    out, grads = run(linear_logprobs, hidden, weight, labels, bias=bias, low_rank=(u, b), top_k=2, backend=backend)
    assert_values(out, want)
    assert_grads([x.full_tensor() if hasattr(x, "placements") else x for x in grads], want_grads, 2e-5)


@on_ranks(2)
def test_support_without_entropy_and_top_1(backend):
    check_sharded(*make((6,), v=60), backend, support_ids=rand_ids((6,), 6, 60), entropy=False)
    out, _ = check_sharded(*from_logits([0, 1, 1, 0]), ints(0), backend, top_k=1)
    assert out.top_ids.item() == 1


@on_ranks(4)
def test_subgroups(backend):
    groups = [dist.new_group(ranks) for ranks in ([1, 2, 3], [0])]
    check_sharded(*make((6,), v=300), backend, group=groups[dist.get_rank() == 0], sequence_parallel=True)
    with pytest.raises(TypeError, match="that this rank belongs to"):
        linear_logprobs(*make(), group=groups[dist.get_rank() != 0])


@on_ranks(2)
def test_lanes_past_the_vocabulary(backend):
    for logit, softcap in [(-20, None), (-100, 30.0)]:
        hidden, weight = from_logits([logit] * 65)
        out = linear_logprobs(hidden, weight, ints(129), softcap=softcap, group=dist.group.WORLD, backend=backend)
        assert (out.log_probs.item(), out.entropy.item()) == pytest.approx((-4.8675345, 4.8675345), abs=2e-6)


@pytest.mark.parametrize("passes", [1, 2])
@on_ranks(2)
def test_rank_without_probability(backend, passes):
    bias = torch.tensor([0, 0, -math.inf, -math.inf], device=DEVICE)
    out, _ = check_sharded(*from_logits([0] * 4), ints(0), backend, passes, bias=bias)
    assert (out.log_probs.item(), out.entropy.item()) == pytest.approx((-0.6931472, 0.6931472))
    hidden, weight = from_logits([-5] * 100 + [0] * 156)
    weight = torch.cat([weight[:, :1], rand(256, 15)], 1)
    options = {"vocab_size": 100, "top_k": 2, "score_ids": ints(5, 99)[None]}
    out, grads = check_sharded(hidden, weight, ints(7), backend, passes, **options)
    assert out.log_probs.item() == pytest.approx(-4.6051702)
    assert not grads[1][100 if dist.get_rank() == 0 else 0 :].any()


@pytest.mark.parametrize("passes", [1, 2])
@on_ranks(2)
def test_nothing_to_score(backend, passes):
    for tokens in (0, 4):
        hidden, weight, labels = make((tokens,))
        _, grads = check_sharded(hidden, weight, labels.fill_(-100), backend, passes, sequence_parallel=True)
        assert not any(grad.any() for grad in grads)


@on_ranks(2)
def test_labels_at_the_edges_of_shards(backend):
    hidden, weight, _ = make((5,), v=128)
    check_sharded(hidden, weight, ints(0, 63, 64, 127, -100), backend)
    for label in (128, -1) if DEVICE.type == "cpu" else ():  # a device assertion would end the process
        with pytest.raises(RuntimeError, match="outside the vocabulary"):
            linear_logprobs(hidden[:1], weight[:64], ints(label), group=dist.group.WORLD, backend=backend)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a device assertion ends the process")
@on_ranks(2)
def test_unequal_shards_are_refused(backend):
    hidden, weight, labels = make((3,), v=21)
    with pytest.raises(RuntimeError, match="different numbers of rows"):
        linear_logprobs(hidden, weight.chunk(2)[dist.get_rank()], labels % 20, group=dist.group.WORLD, backend=backend)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@on_ranks(2)
def test_collectives_are_few_and_overlap_with_the_weight_gradient(backend, sequence_parallel):
    from logitless.kernels.backward import products

    log = mock.Mock()

    def spy(owner, name):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: (getattr(log, name)(), original(*a, **k))[1])

    hidden, weight, labels = make((4,))
    options = {"top_k": 2, "score_ids": rand_ids((4,), 3, 600), "sum_p_squared": True, "backend": backend}
    options |= {"group": dist.group.WORLD, "sequence_parallel": sequence_parallel}
    gather, reduce = "all_gather_into_tensor", "reduce_scatter_tensor" if sequence_parallel else "all_reduce"
    with (
        spy(dist, gather),
        spy(dist, "all_reduce"),
        spy(dist, "reduce_scatter_tensor"),
        spy(products, "weight_grad"),
        mock.patch("logitless.ops.fused.passes.compile_together"),  # whose rehearsal would be logged too
    ):
        run(linear_logprobs, hidden[:2] if sequence_parallel else hidden, weight, labels, **options)
    want = [gather] * (3 if sequence_parallel else 1) + [reduce] + ["weight_grad"] * (backend == "fused")
    assert [call[0] for call in log.mock_calls] == want


@on_ranks(2)
def test_given_logits():
    hidden, weight, labels = make((6,))
    options = {"temperature": 0.7, "top_k": 3, "score_ids": rand_ids((6,), 3, 300)}
    logits, identity = hidden @ weight.T, torch.eye(300, device=DEVICE)
    want, (want_grad, _) = run(oracle, logits, identity, labels, **options)
    shard = logits.chunk(2, 1)[dist.get_rank()].requires_grad_()
    out = logprobs_with_sink(shard, WeightAndGradSink(None), labels, group=dist.group.WORLD, **options)
    assert_values(out, want)
    assert_grads(torch.autograd.grad(weighted_loss(out), shard), [want_grad.chunk(2, 1)[dist.get_rank()]], 2e-5)


@on_ranks(2)
def test_compiled(backend):
    hidden, weight, labels = make((4,))
    args = hidden.chunk(2)[dist.get_rank()], weight.chunk(2)[dist.get_rank()], labels
    options = {"group": dist.group.WORLD, "sequence_parallel": True, "backend": backend}
    compiled = torch.compile(linear_logprobs, fullgraph=True, backend="aot_eager")
    assert_same_bits(run(compiled, *args, **options), run(linear_logprobs, *args, **options))


@on_ranks(2)
def test_mistakes_are_refused_before_any_collective():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    hidden, weight, labels = make((4,))
    sharded = DTensor.from_local(weight, DeviceMesh.from_group(dist.group.WORLD, DEVICE.type), [Shard(1)])
    if dist.get_rank() == 0:  # alone, so a collective would hang
        with pytest.raises(TypeError, match="weight is a DTensor"):
            linear_logprobs(hidden, sharded, labels)
        with pytest.raises(ValueError, match="whole over 2 sequence-parallel ranks"):
            linear_logprobs(hidden, weight, labels, group=dist.group.WORLD, sequence_parallel=True)
        with pytest.raises(ValueError, match="vocab_size must be from 1 to 600"):
            linear_logprobs(hidden, weight, labels, group=dist.group.WORLD, vocab_size=601)


@on_ranks(2)
def test_inputs_may_be_results_of_asynchronous_collectives(backend):
    """DTensor's parallel layers return these wrappers, which have no memory for a kernel to read."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    *head, labels = make(dtype=torch.bfloat16)
    leaves = [*head, rand(300)]
    want, want_grads = run(linear_logprobs, *head, labels, bias=leaves[2], backend=backend)
    hidden, weight, bias = leaves = [AsyncCollectiveTensor(x.detach()).requires_grad_() for x in leaves]
    out = linear_logprobs(hidden, weight, AsyncCollectiveTensor(labels), bias=bias, backend=backend)
    assert_same_bits([out, torch.autograd.grad(weighted_loss(out), leaves)], [want, want_grads])


@on_ranks(2)
def test_the_advice_for_an_fsdp_weight_gives_the_data_parallel_gradient():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Partial, Shard, distribute_tensor

    hidden, weight, labels = make((2, 8))
    mesh, rank = DeviceMesh.from_group(dist.group.WORLD, DEVICE.type), dist.get_rank()
    sharded = distribute_tensor(weight, mesh, [Shard(0)]).requires_grad_()
    if DEVICE.type == "cpu":  # a device assertion would end the process
        with pytest.raises(RuntimeError, match=r"full_tensor\(grad_placements=\[Partial\('avg'\)\]\)"):
            linear_logprobs(hidden[rank], sharded, labels[rank])
    whole = sharded.full_tensor(grad_placements=[Partial("avg")])
    linear_logprobs(hidden[rank], whole, labels[rank]).log_probs.sum().backward()
    _, want = run(oracle, hidden, weight, labels, lambda out: out.log_probs.sum() / 2)
    assert_grads([sharded.grad.full_tensor()], want[1:], 2e-5)


class Head(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(weight.clone())

    def forward(self, hidden, labels):
        return linear_logprobs(hidden, self.weight, labels, backend="unfused")


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@on_ranks(2)
def test_a_module_may_return_the_result_to_a_data_parallel_wrapper(wrapper):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    hidden, weight, labels = make((2, 8))
    head, rank = Head(weight), dist.get_rank()
    if wrapper == "ddp":
        wrapped = torch.nn.parallel.DistributedDataParallel(head, static_graph=True)
    else:
        wrapped = fully_shard(head, mesh=init_device_mesh(DEVICE.type, (2,)))
    stepped = head.weight  # what an optimizer would hold
    _, want = run(oracle, hidden, weight, labels, lambda out: out.log_probs.sum() / 2)
    for _ in range(2):
        stepped.grad = None
        wrapped(hidden[rank], labels[rank]).log_probs.sum().backward()
        assert_grads([stepped.grad if wrapper == "ddp" else stepped.grad.full_tensor()], want[1:], 2e-5)


def hidden_grad_over_ranks(reduce_hidden_grad=True, **options):
    """This rank's dH, and the oracle's on the whole weight."""
    hidden, weight, labels = make((6,), v=600)
    shard = WeightAndGradSink(weight.chunk(2)[dist.get_rank()], reduce_hidden_grad=reduce_hidden_grad)
    out = logprobs_with_sink(hidden.requires_grad_(), shard, labels, group=dist.group.WORLD, **options)
    return torch.autograd.grad(weighted_loss(out), hidden), run(oracle, hidden, weight, labels)[1][:1]


def check_many_slabs(backend):
    with limits(**SMALLEST):
        assert_grads(*hidden_grad_over_ranks(backend=backend), GRAD_TOLERANCE[torch.float32])


def test_hidden_gradient_is_reduced_after_the_last_slab(backend):
    run_ranks(2, check_many_slabs, backend)


def check_partial_sums():
    (partial,), want = hidden_grad_over_ranks(reduce_hidden_grad=False, backend="unfused")
    dist.all_reduce(partial)
    assert_grads([partial], want, GRAD_TOLERANCE[torch.float32])


def test_hidden_gradient_may_be_left_to_the_caller_to_reduce():
    run_ranks(2, check_partial_sums)


@pytest.mark.slow
@pytest.mark.parametrize("skip_mass", [0.003, 0.1])
@on_ranks(2)
def test_skip_mass_is_bounded_over_all_ranks(skip_mass):
    with mock.patch.object(dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor) as gather:
        skipped = assert_bounded(*peaked_logits(24, 2400), weighted_loss, skip_mass, "fused", dist.group.WORLD)
    assert all(x.any() for x in skipped.chunk(2, dim=1)) and gather.call_count == 1


@on_ranks(2)
def test_skip_mass_under_sequence_parallelism(backend):
    hidden, weight, labels = make((6,), v=1200)
    cold = -40.0 * (torch.arange(1200, device=DEVICE) >= 256)
    options = {"bias": cold.chunk(2)[dist.get_rank()], "group": dist.group.WORLD, "sequence_parallel": True}
    shards = (x.chunk(2)[dist.get_rank()] for x in (hidden, weight))
    _, grads = run(linear_logprobs, *shards, labels % 256, skip_mass=0.01, backend=backend, **options)
    _, want = run(oracle, hidden, weight, labels % 256, bias=cold)
    assert backend == "unfused" or not grads[1][256:].any()
    assert_grads(grads[:1], [want[0].chunk(2)[dist.get_rank()]], GRAD_TOLERANCE[torch.float32])
