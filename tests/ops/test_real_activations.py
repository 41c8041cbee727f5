"""A real model's head and hidden states, where logits are large and rounding faults show."""

import pytest
import torch
import torch.distributed as dist

from logitless import Teacher, linear_logprobs, linear_token_loss
from logitless.ops.shares import share_of_work, share_redone
from tests.support.cases import DEVICE, assert_grads, assert_values, rand, relative_error, run
from tests.support.oracle import oracle
from tests.support.real_activations import MODELS, real_activations
from tests.support.screening import assert_within_tolerance
from tests.support.sharded import on_ranks


@pytest.fixture(scope="module")
def case():
    """The interpreter gets a corner of it: the last tokens, and the rows that hold most of their probability."""
    hidden, weight, labels, mask = (real_activations()[k].to(DEVICE) for k in ("hidden", "weight", "labels", "mask"))
    if DEVICE.type == "cpu":
        hidden, labels, mask = hidden[-256:], labels[-256:], mask[-256:]
        best = (hidden.float() @ weight.float().T).topk(4).indices
        rows, inverse = torch.cat([labels[:, None], best], 1).unique(return_inverse=True)
        weight, labels = weight[rows], inverse[:, 0]
    options = {"mask": mask, "temperature": rand(len(labels)) * 0.7 + 0.6}
    upstream = rand(len(labels), 2, seed=2) * 2 - 1
    want = run(oracle, hidden, weight, labels, lambda out: token_loss(out, upstream).sum(), **options)
    return (hidden, weight, labels), options, upstream, want


def token_loss(out, upstream):
    return out.log_probs * upstream[:, 0] + out.entropy * upstream[:, 1]


@pytest.mark.parametrize(("passes", "tolerance"), [(2, 3e-3), (1, 4e-3)])
def test_accuracy(case, backend, passes, tolerance):
    args, options, upstream, (want, want_grads) = case
    function = linear_logprobs if passes == 2 else lambda *a, **k: linear_token_loss(*a, token_loss, upstream, **k)
    out, grads = run(function, *args, lambda out: token_loss(out, upstream).sum(), backend=backend, **options)
    errors = [
        (out.log_probs - want.log_probs).abs().max().item(),
        (out.entropy - want.entropy).abs().max().item(),
    ]
    errors += [relative_error(a, b) for a, b in zip(grads, want_grads, strict=True)]
    print("log-prob {:.2e}, entropy {:.2e}, dH {:.2e}, dW {:.2e}".format(*errors))
    assert_values(out, want, 2e-4)
    assert_grads(grads, want_grads, tolerance)


def test_accuracy_of_the_one_pass_loss_without_entropy(case, backend):
    args, options, upstream, _ = case

    def function(*args, **options):
        return linear_token_loss(*args, lambda out, g: out.log_probs * g, upstream[:, 0], entropy=False, **options)

    _, grads = run(function, *args, backend=backend, **options)
    _, want = run(oracle, *args, lambda out: (out.log_probs * upstream[:, 0]).sum(), **options)
    print("dH {:.2e}, dW {:.2e}".format(*map(relative_error, grads, want)))
    assert_grads(grads, want, 4e-3)


@pytest.fixture(scope="module")
def whole_vocabulary():
    """On a CPU, the last tokens."""
    saved = {name: real_activations()[name].to(DEVICE) for name in ("hidden", "weight", "labels", "mask")}
    tokens = slice(-128 if DEVICE.type == "cpu" else None, None)
    return (saved["hidden"][tokens], saved["weight"], saved["labels"][tokens]), saved["mask"][tokens]


@pytest.mark.slow
@pytest.mark.parametrize(("skip_mass", "tolerances"), [(0.01, (1e-2, 5e-3)), (0.001, (4e-3, 4e-3))])
def test_skip_mass(whole_vocabulary, skip_mass, tolerances):
    args, mask = whole_vocabulary
    options = {"mask": mask, "backend": "fused", "skip_mass": skip_mass}

    def loss(out):
        return (out.log_probs * (rand(len(mask)) * 2 - 1)).sum()

    _, grads = run(linear_logprobs, *args, loss, **options)
    _, want = run(oracle, *args, loss, mask=mask)
    errors, work = [relative_error(a, b) for a, b in zip(grads, want, strict=True)], share_of_work(*args, **options)
    print("dH {:.2e}, dW {:.2e}, work {:.2f}".format(*errors, work))
    assert all(error <= tolerance for error, tolerance in zip(errors, tolerances, strict=True)) and work < 0.8


@pytest.mark.parametrize("divergence", ["reverse_kl", "forward_kl", 0.5])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_teacher_at_a_mean_kl_near_1e_4(case, backend, divergence, passes):
    (hidden, weight, labels), options, _, _ = case
    teacher = Teacher(hidden, weight, bias=0.05 * rand(len(weight)))
    options = options | {"teacher": teacher, "divergence": divergence}
    function = linear_logprobs if passes == 2 else lambda *a, **k: linear_token_loss(*a, lambda x: x.divergence, **k)
    out, grads = run(function, hidden, weight, labels, lambda out: out.divergence.sum(), backend=backend, **options)
    want, want_grads = run(oracle, hidden, weight, labels, lambda out: out.divergence.sum(), **options)
    errors = [
        relative_error(a, b) for a, b in zip((out.divergence, *grads), (want.divergence, *want_grads), strict=True)
    ]
    print(
        "mean {:.1e}; relative errors: divergence {:.2e}, dH {:.2e}, dW {:.2e}".format(want.divergence.mean(), *errors)
    )
    assert want.divergence.mean() < 2e-4
    assert_values(out, want, 2e-4)
    assert_grads(grads, want_grads, 4e-3)


TEMPERATURES = [1e-8, 1e-4, 0.01, 0.1, 0.3, 0.7, 1.0, 1.4, 2.0]


@pytest.fixture(params=MODELS)
def model(request):
    """Loaded here, since a rank cannot skip a test."""
    real_activations(request.param)
    return request.param


def whole_head(model):
    return [real_activations(model)[name].to(DEVICE) for name in ("hidden", "weight", "labels")]


@pytest.mark.gpu
def test_tolerance(model):
    args, options = whole_head(model), {"tolerance": 0.01, "backend": "fused"}
    for temperature in TEMPERATURES:
        assert_within_tolerance(*args, 0.01, temperature=temperature)

    def loss(out):
        return (out.log_probs * (rand(len(args[2])) * 2 - 1)).sum()

    want, want_grads = run(oracle, *args, loss)
    for memory_budget in 2**26, None:  # recomputed, and kept
        out, grads = run(linear_logprobs, *args, loss, memory_budget=memory_budget, **options)
        assert_grads(grads, want_grads, 4e-3)
    stock = (args[0] @ args[1].T).float().log_softmax(1)
    errors = [out.log_probs - want.log_probs, stock.gather(1, args[2][:, None])[:, 0] - want.log_probs]
    errors += [out.entropy - want.entropy, -(stock.exp() * stock).sum(1) - want.entropy]
    print(
        f"{model}: redone {share_redone(*args, **options):.3f}; rms and largest error of the log-prob, of that of bf16",
        "logits, and the same of the entropy:",
        *(f"{x.square().mean().sqrt():.1e}, {x.abs().max():.1e};" for x in errors),
        "dH {:.1e}, dW {:.1e}".format(*map(relative_error, grads, want_grads)),
    )


@pytest.mark.gpu
@on_ranks(2)
def test_tolerance_on_several_ranks(model):
    hidden, weight, labels = whole_head(model)
    shard = torch.nn.functional.pad(weight, (0, 0, 0, len(weight) % 2)).chunk(2)[dist.get_rank()]
    for temperature in TEMPERATURES:
        options = {"temperature": temperature, "group": dist.group.WORLD, "vocab_size": len(weight)}
        assert_within_tolerance(hidden, shard, labels, 0.01, **options)
