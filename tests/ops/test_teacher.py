"""Distillation over the whole vocabulary: `Teacher`, `divergence` and `teacher_log_probs`."""

import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from logitless import Teacher, linear_logprobs, linear_token_loss
from tests.support.cases import (
    DEVICE,
    GRAD_TOLERANCE,
    assert_grads,
    assert_same_bits,
    assert_values,
    check,
    from_logits,
    ints,
    make,
    make_teacher,
    rand,
    rand_ids,
    run,
)
from tests.support.oracle import oracle

each_divergence = pytest.mark.parametrize("divergence", ["reverse_kl", "forward_kl", 0.3])


def total(out):
    return out.divergence.sum()


def mixed(out):
    """The tokens with a low log-prob have no gradient."""
    return torch.where(out.log_probs > -11, out.divergence - 0.3 * out.log_probs - 0.1 * out.entropy, 0)


def in_one_pass(*args, loss_fn=mixed, **options):
    return linear_token_loss(*args, loss_fn, **options)


@each_divergence
@pytest.mark.parametrize("dtype", GRAD_TOLERANCE)
def test_against_the_oracle(backend, divergence, dtype):
    check(*make(dtype=dtype), backend, total, teacher=make_teacher(dtype=dtype), divergence=divergence)


@each_divergence
def test_with_every_option_in_several_chunks_and_slabs(backend, divergence, small_budgets):
    hidden, weight, labels = make((2, 70), v=600)
    teacher = make_teacher((2, 70), v=560, dtype=torch.bfloat16, bias=rand(560, seed=4), logit_scale=1.3, softcap=7.0)
    options = {"temperature": rand(2, 70) + 0.5, "mask": rand(2, 70, seed=3) > 0.3, "bias": rand(600), "softcap": 6.0}
    options |= {"logit_scale": 0.8, "vocab_size": 530, "top_k": 2, "mean_logit": True, "logsumexp": True}
    options |= {"score_ids": rand_ids((2, 70), 3, 530), "support_ids": rand_ids((2, 70), 4, 530, seed=7)}
    check(hidden, weight, labels % 530, backend, teacher=teacher, divergence=divergence, **options)


@each_divergence
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_one_pass_loss_that_mixes_it_with_others(backend, divergence, dtype, small_budgets):
    head = make((140,), dtype=dtype)
    options = {"teacher": make_teacher((140,)), "divergence": divergence, "mask": rand(140) > 0.2, "bias": rand(300)}
    out, grads = run(in_one_pass, *head, backend=backend, **options)
    want, want_grads = run(oracle, *head, lambda out: mixed(out).sum(), **options)
    assert_values(out, want)
    assert_grads(grads, want_grads, GRAD_TOLERANCE[dtype])


def test_a_divergence_that_is_only_a_metric(backend):
    def loss(out):
        return out.log_probs + out.mean_logit

    options = {"teacher": make_teacher(), "mean_logit": True, "softcap": 5.0}
    _, want = check(*make(), backend, lambda out: loss(out).sum(), **options)
    assert_grads(run(in_one_pass, *make(), loss_fn=loss, backend=backend, **options)[1], want, 2e-5)


@pytest.mark.parametrize(("number", "name"), [(0, "forward_kl"), (1.0, "reverse_kl")])
def test_the_ends_of_beta_are_the_two_kls(number, name):
    results = [
        run(linear_logprobs, *make(), teacher=make_teacher(), divergence=x, backend="unfused") for x in (number, name)
    ]
    assert_same_bits(*results)


@pytest.mark.parametrize("beta", [1e-9, 1 - 1e-9])
def test_beta_next_to_an_end(backend, beta):
    options = {"teacher": make_teacher(), "divergence": beta, "temperature": 0.3}
    got = linear_logprobs(*make(), backend=backend, **options).divergence
    torch.testing.assert_close(got.double(), oracle(*make(), **options).divergence, rtol=1e-4, atol=0)


@each_divergence
@pytest.mark.parametrize("function", [linear_logprobs, in_one_pass])
def test_equal_heads_give_exactly_zero(backend, divergence, function):
    hidden, weight, labels = make(dtype=torch.bfloat16)
    padded = torch.cat([weight, weight[:20]])
    transform = {"logit_scale": 0.7, "softcap": 9.0}
    options = {"teacher": Teacher(hidden, padded, rand(320), **transform), "bias": rand(320)[:300], "vocab_size": 300}
    options |= {"divergence": divergence, "temperature": rand(37) + 0.3, "top_k": 2, "backend": backend, **transform}
    if function is in_one_pass:
        options["loss_fn"] = lambda out: out.divergence
    out, grads = run(function, hidden, weight, labels, total, **options)
    assert not out.divergence.any() and not any(grad.any() for grad in grads)
    assert_same_bits(out.teacher_log_probs, out.log_probs)


@each_divergence
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("gap", [1e-2, 1e-3])
def test_a_student_close_to_its_teacher(backend, divergence, dtype, gap):
    """The KL is about 1e-5 and 1e-7. In fp32, a difference of two log-sums has an error of 1e-6."""
    hidden, weight, labels = make(dtype=dtype)
    options = {"teacher": Teacher(hidden, weight, gap * (rand(300) - 0.5) * 2), "divergence": divergence}

    def loss(out):
        return 1000 * total(out)  # into fp16's range

    out, grads = run(linear_logprobs, hidden, weight, labels, loss, backend=backend, **options)
    want, want_grads = run(oracle, hidden, weight, labels, loss, **options)
    torch.testing.assert_close(out.divergence.double(), want.divergence, rtol=1e-2, atol=0)
    assert_grads(grads, want_grads, 4e-3)


@each_divergence
def test_confident_heads_keep_their_relative_accuracy(backend, divergence):
    hidden, weight = from_logits([20, 0, -1])
    options = {"teacher": Teacher(*(x.detach() for x in from_logits([21, 0, 0.5]))), "divergence": divergence}
    out, _ = check(hidden, weight, ints(0), backend, total, **options)
    assert out.divergence.item() == pytest.approx(
        oracle(hidden, weight, ints(0), **options).divergence.item(), rel=1e-4
    )


def banning(*ids):
    bias = torch.zeros(300, device=DEVICE)
    bias[list(ids)] = -torch.inf
    return bias


@each_divergence
@pytest.mark.parametrize(("student_bans", "teacher_bans"), [((5,), ()), ((), (5,)), ((5, 290), (5, 290))])
def test_bans(backend, divergence, student_bans, teacher_bans):
    hidden, weight, labels = make()
    options = {"teacher": make_teacher(bias=banning(*teacher_bans)), "bias": banning(*student_bans), "entropy": False}
    options |= {"divergence": divergence, "mask": rand(37) > 0.3, "temperature": 0.25}
    want = oracle(hidden, weight, labels, **options)
    infinite = student_bans != teacher_bans and divergence == ("forward_kl" if student_bans else "reverse_kl")
    assert want.divergence.isinf().any() == infinite
    # An infinite forward KL still has the gradient p − q. An infinite reverse KL has none, unless the loss drops it.
    dropped = infinite and divergence == "reverse_kl"

    def loss(out):
        return (
            out.log_probs.clamp(min=-200).sum()
            + (out.divergence.nan_to_num(posinf=0) if dropped else out.divergence).sum()
        )

    out, grads = run(linear_logprobs, hidden, weight, labels, loss, backend=backend, **options)
    _, want_grads = run(
        oracle, hidden, weight, labels, (lambda out: out.log_probs.sum()) if dropped else loss, **options
    )
    assert_values(out, want)
    assert_grads(grads, want_grads, 2e-5)


@each_divergence
def test_a_nan_of_the_teacher_stays_in_its_token(backend, divergence):
    teacher, mask = make_teacher(), torch.arange(37, device=DEVICE) != 2
    options = {"teacher": teacher, "divergence": divergence, "mask": mask, "backend": backend}
    clean, clean_grads = run(linear_logprobs, *make(), total, **options)
    teacher.hidden[2] = torch.nan
    assert_same_bits(run(linear_logprobs, *make(), total, **options), (clean, clean_grads))
    teacher.hidden[4] = torch.nan
    out, (d_hidden, _) = run(linear_logprobs, *make(), total, **options)
    others = torch.arange(37, device=DEVICE) != 4
    assert out.divergence[4].isnan() and d_hidden[4].isnan().all()
    assert_same_bits([out.divergence[others], d_hidden[others]], [clean.divergence[others], clean_grads[0][others]])


@each_divergence
def test_a_tiny_temperature(backend, divergence):
    options = {"teacher": make_teacher(), "divergence": divergence, "temperature": 1e-8}
    got = linear_logprobs(*make(), backend=backend, **options).divergence
    torch.testing.assert_close(got.double(), oracle(*make(), **options).divergence, rtol=1e-4, atol=1e-6)


def test_the_other_fields_keep_their_bits_and_no_token_depends_on_its_batch(small_budgets):
    (hidden, weight, labels), teacher = make((140,), dtype=torch.bfloat16), make_teacher((140,))
    out = linear_logprobs(hidden, weight, labels, teacher=teacher, backend="fused")
    plain = linear_logprobs(hidden, weight, labels, backend="fused")
    assert_same_bits([out.log_probs, out.entropy], [plain.log_probs, plain.entropy])
    last = dataclasses.replace(teacher, hidden=teacher.hidden[-3:])
    alone = linear_logprobs(hidden[-3:], weight, labels[-3:], teacher=last, backend="fused")
    assert_same_bits(alone.divergence, out.divergence[-3:])


@pytest.mark.parametrize("tokens", [0, 3])
def test_nothing_to_score(backend, tokens):
    hidden, weight, labels = make((tokens,))
    out, grads = run(
        linear_logprobs, hidden, weight, labels * 0 - 100, teacher=make_teacher((tokens,)), backend=backend
    )
    assert out.divergence.shape == (tokens,) and not out.divergence.any() and not any(grad.any() for grad in grads)


@pytest.mark.parametrize("function", [linear_logprobs, in_one_pass])
def test_no_head_has_all_its_logits(backend, function, small_budgets):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            floats = [x for x in tree_leaves(out) if isinstance(x, torch.Tensor) and x.is_floating_point()]
            self.size = max([self.size, *(x.numel() for x in floats)])
            return out

    with Largest() as largest:
        run(function, *make((256,), 16, 512), teacher=make_teacher((256,), 16, 512), backend=backend)
    assert largest.size <= 256 * 512 // 2


def changed(**changes):
    return lambda: {"teacher": dataclasses.replace(make_teacher(), **{name: x() for name, x in changes.items()})}


MISTAKES = [
    (lambda: {"teacher": make()[:2]}, TypeError, r"teacher must be a logitless.Teacher\(hidden, weight\), got tuple"),
    (changed(hidden=lambda: rand(36, 32)), ValueError, r"teacher.hidden has shape \(36, 32\).*same layout"),
    (changed(hidden=lambda: rand(37, 31)), ValueError, r"teacher.weight has shape \(300, 32\).*H = 31"),
    (changed(hidden=lambda: rand(37, 32).to("meta")), ValueError, "teacher.hidden is on meta.*one device"),
    (changed(hidden=lambda: rand(37, 32).requires_grad_()), ValueError, r"teacher.hidden requires grad.*detach\(\)"),
    (changed(weight=lambda: torch.nn.Parameter(rand(300, 32))), ValueError, "teacher.weight requires grad"),
    (changed(weight=lambda: None), TypeError, "teacher.weight must be a torch.Tensor"),
    (changed(weight=lambda: rand(320, 32)), ValueError, "320 rows.*has 300.*pass vocab_size, at most 300"),
    (lambda: {"teacher": make_teacher(v=280), "vocab_size": 290}, ValueError, "vocab_size must be from 1 to 280"),
    (changed(bias=lambda: rand(299)), ValueError, r"teacher.bias has shape \(299,\)"),
    (changed(logit_scale=lambda: 0), ValueError, "teacher.logit_scale must be finite and greater than 0"),
    (changed(softcap=lambda: "30"), TypeError, "teacher.softcap must be a number"),
    (lambda: {"teacher": make_teacher(), "divergence": "jsd"}, ValueError, "divergence must be 'reverse_kl'.*'jsd'"),
    (lambda: {"teacher": make_teacher(), "divergence": 1.5}, ValueError, "a number from 0 to 1, got 1.5"),
    (lambda: {"teacher": make_teacher(), "divergence": True}, TypeError, "divergence must be a number"),
    (lambda: {"divergence": "forward_kl"}, ValueError, "there is no teacher"),
]


@pytest.mark.parametrize(("options", "error", "message"), MISTAKES)
def test_mistake(options, error, message):
    with pytest.raises(error, match=message):
        linear_logprobs(*make(), **options())


def test_a_teacher_and_labels_from_inference_mode(backend):
    hidden, weight, labels = make((3,))
    want = run(linear_logprobs, hidden, weight, labels, teacher=make_teacher((3,)), backend=backend)
    with torch.inference_mode():
        labels, teacher = labels.clone(), make_teacher((3,))
    assert_same_bits(run(linear_logprobs, hidden, weight, labels, teacher=teacher, backend=backend), want)


def test_the_default_dtype_changes_nothing(backend):
    head, options = make((3,)), {"teacher": make_teacher((3,)), "divergence": 0.3, "backend": backend}
    want = run(linear_logprobs, *head, total, **options)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert_same_bits(run(linear_logprobs, *head, total, **options), want)
    finally:
        torch.set_default_dtype(torch.float32)
