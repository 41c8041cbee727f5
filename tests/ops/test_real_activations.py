"""A real model's head and hidden states, where logits are large and rounding faults show."""

import pytest
import torch

from logitless import Teacher, linear_logprobs, linear_token_loss
from logitless.ops.logprobs import share_of_work
from tests.support.cases import DEVICE, assert_grads, assert_values, rand, relative_error, run
from tests.support.oracle import oracle
from tests.support.real_activations import real_activations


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
