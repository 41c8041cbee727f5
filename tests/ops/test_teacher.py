"""Distillation over the whole vocabulary: `Teacher`, `divergence` and `teacher_log_probs`."""

import dataclasses
import weakref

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


@pytest.mark.slow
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


@pytest.mark.parametrize("divergence", ["reverse_kl", "forward_kl"])
@pytest.mark.parametrize(
    ("function", "dtype"),
    [(linear_logprobs, torch.bfloat16), (in_one_pass, torch.bfloat16), (in_one_pass, torch.float16)],
)
def test_16_bit_heads_in_one_matmul(function, divergence, dtype, small_budgets):
    """With every option that allows it, in two chunks, and with saved tensors that come back contiguous."""

    def loss(out):
        return mixed(out).sum()

    head = make((140,), 50, 301, dtype)
    teacher = make_teacher((140,), 70, 301, dtype, bias=rand(301, seed=4), logit_scale=1.3, softcap=7.0)
    options = {"teacher": teacher, "divergence": divergence, "bias": rand(301), "logit_scale": 0.8, "top_k": 1}
    options |= {"temperature": rand(140) + 0.5, "mask": rand(140, seed=3) > 0.2, "sum_p_squared": True}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), torch.clone):
        out, grads = run(function, *head, loss, backend="fused", **options)
    want, want_grads = run(oracle, *head, loss, **options)
    assert_values(out, want)
    assert_grads(grads, want_grads, GRAD_TOLERANCE[dtype])


@pytest.mark.slow
@each_divergence
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("live", ["all", "some", "only in the last chunk", "pins alone"])
def test_chunks_that_join_into_one_slab(divergence, dtype, live, small_budgets):
    """Their slab is smaller than an fp32 dW, so backward gets no such sum."""
    head, teacher = make((300,), 390, 301, dtype), make_teacher((300,), 70, 301, dtype)
    options = {"teacher": teacher, "divergence": divergence, "bias": rand(301), "temperature": rand(300) + 0.5}
    loss_fn = mixed if live == "some" else lambda out: out.divergence
    if live == "pins alone":
        options, loss_fn = options | {"support_ids": rand_ids((300,), 3, 301)}, lambda out: out.log_probs
        if dtype == torch.float32 and not head[0].is_cuda:  # the interpreter takes 0.3 s for each token's picks
            options["mask"] = torch.arange(300, device=DEVICE) % 20 == 0
    elif live != "all":
        options["mask"] = rand(300, seed=3) > 0.2 if live == "some" else torch.arange(300, device=DEVICE) > 280
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x.detach().contiguous(), torch.clone):
        out, grads = run(in_one_pass, *head, loss_fn=loss_fn, backend="fused", **options)
    want, want_grads = run(oracle, *head, lambda out: loss_fn(out).sum(), **options)
    assert_values(out, want)
    assert_grads(grads, want_grads, GRAD_TOLERANCE[dtype])
    assert not any(
        x.shape == head[1].shape and x.data_ptr() != head[1].data_ptr() and x.dtype == torch.float32 for x in saved
    )


def test_joined_chunks_hold_one_copy_of_an_unaligned_weight(small_budgets, monkeypatch):
    from logitless.ops.fused import head

    hidden, weight, labels = make((130,), 130, 301, torch.bfloat16)
    copies, align = [], head.with_aligned_rows

    def watched(x, dtype):
        operand = align(x, dtype)
        if x.shape == weight.shape and operand is not x and not x.is_meta:
            assert all(copy() is None for copy in copies)
            copies.append(weakref.ref(operand))
        return operand

    monkeypatch.setattr(head, "with_aligned_rows", watched)
    teacher = make_teacher((130,), v=301, dtype=torch.bfloat16)
    in_one_pass(hidden, weight.requires_grad_(), labels, teacher=teacher, backend="fused")
    assert len(copies) == 1


@pytest.mark.parametrize("divergence", ["reverse_kl", "forward_kl"])
def test_one_pass_loss_with_rounded_logits_and_picked_ids(divergence):
    """The operands are multiples of 1/8, so every order of summing gives the same logit to round."""

    def loss(out):
        return out.divergence + out.scores.sum(-1)

    def coarse(seed):
        hidden, weight, labels = make((9,), dtype=torch.bfloat16, seed=seed)
        return (hidden * 8).round() / 8, (weight * 8).round() / 8, labels

    options = {"teacher": Teacher(*coarse(5)[:2]), "divergence": divergence}
    options |= {"logit_dtype": torch.bfloat16, "score_ids": rand_ids((9,), 3, 300)}
    out, grads = run(in_one_pass, *coarse(0), loss_fn=loss, backend="fused", **options)
    want, want_grads = run(oracle, *coarse(0), lambda out: loss(out).sum(), **options)
    assert_values(out, want)
    assert_grads(grads, want_grads, GRAD_TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize(("divergence", "softcap"), [("reverse_kl", 5.0), ("reverse_kl", None), ("forward_kl", None)])
def test_a_divergence_that_is_only_a_metric(backend, divergence, softcap):
    def loss(out):
        return out.log_probs + out.mean_logit

    options = {"teacher": make_teacher(), "divergence": divergence, "mean_logit": True, "softcap": softcap}
    _, want = check(*make(), backend, lambda out: loss(out).sum(), **options)
    assert_grads(run(in_one_pass, *make(), loss_fn=loss, backend=backend, **options)[1], want, 2e-5)


@pytest.mark.parametrize(("number", "name"), [(0, "forward_kl"), (1.0, "reverse_kl")])
def test_the_ends_of_beta_are_the_two_kls(number, name):
    results = [
        run(linear_logprobs, *make(), teacher=make_teacher(), divergence=x, backend="unfused") for x in (number, name)
    ]
    assert_same_bits(*results)


@pytest.mark.parametrize("teacher_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_other_fields_keep_their_bits_and_no_token_depends_on_its_batch(teacher_dtype, small_budgets):
    (hidden, weight, labels), teacher = make((140,), dtype=torch.bfloat16), make_teacher((140,), dtype=teacher_dtype)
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


@pytest.mark.slow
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
        run(function, *make((512,), 16, 1024), teacher=make_teacher((512,), 16, 1024), backend=backend)
    assert largest.size <= 512 * 1024 // 2


def test_with_a_support_the_labels_score_matches_the_teachers_log_prob(backend):
    hidden, weight, labels = make()
    options = {"support_ids": rand_ids((37,), 5, 300), "score_ids": labels[..., None], "backend": backend}
    out = linear_logprobs(hidden, weight, labels, teacher=Teacher(hidden, weight), **options)
    torch.testing.assert_close(out.scores[..., 0], out.teacher_log_probs, atol=1e-5, rtol=0)
    assert (out.log_probs > out.teacher_log_probs).all()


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
    (lambda: {"teacher": make_teacher(v=100)}, ValueError, r"a reduced vocabulary.*weight\[its_ids\]"),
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
