"""A teacher at the edges of precision and range: equal, near and far heads, bans, NaNs and temperatures."""

import pytest
import torch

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
    run,
)
from tests.support.oracle import oracle

each_divergence = pytest.mark.parametrize("divergence", ["reverse_kl", "forward_kl", 0.3])
# With a KL and heads of one dtype, one matmul serves both, and the one-pass loss keeps their gap in that dtype's width.
each_kl = pytest.mark.parametrize("divergence", ["reverse_kl", "forward_kl"])


def total(out):
    return out.divergence.sum()


def in_one_pass(*args, loss_fn=lambda out: out.divergence, **options):
    return linear_token_loss(*args, loss_fn, **options)


def check_both_functions(head, loss_fn, tolerance, kl_tolerance, **options):
    """Holds the fused backend's two passes and its one pass to the oracle. Both tolerances are relative."""
    want, want_grads = run(oracle, *head, lambda out: loss_fn(out).sum(), **options)
    for out, grads in (
        run(linear_logprobs, *head, lambda out: loss_fn(out).sum(), backend="fused", **options),
        run(in_one_pass, *head, loss_fn=loss_fn, backend="fused", **options),
    ):
        torch.testing.assert_close(out.divergence.double(), want.divergence, rtol=kl_tolerance, atol=0)
        assert_grads(grads, want_grads, tolerance)
    return want


@pytest.mark.parametrize("beta", [1e-9, 1e-6, 1 - 1e-9])
@pytest.mark.parametrize("function", [linear_logprobs, in_one_pass])
def test_beta_next_to_an_end(backend, function, beta):
    options = {"teacher": make_teacher(), "divergence": beta, "temperature": 0.3}
    want, want_grads = run(oracle, *make(), total, **options)
    got, grads = run(function, *make(), total, backend=backend, **options)
    torch.testing.assert_close(got.divergence.double(), want.divergence, rtol=1e-4, atol=0)
    assert_grads(grads, want_grads, GRAD_TOLERANCE[torch.float32])


@each_divergence
@pytest.mark.parametrize("function", [linear_logprobs, in_one_pass])
@pytest.mark.parametrize(("softcap", "top_k"), [(9.0, 2), (None, 1)], ids=["stored logits", "compared in tiles"])
def test_equal_heads_give_exactly_zero(backend, divergence, function, softcap, top_k):
    hidden, weight, labels = make(dtype=torch.bfloat16)
    padded = torch.cat([weight, weight[:20]])
    transform = {"logit_scale": 0.7, "softcap": softcap}
    options = {"teacher": Teacher(hidden, padded, rand(320), **transform), "bias": rand(320)[:300], "vocab_size": 300}
    options |= {"divergence": divergence, "temperature": rand(37) + 0.3, "top_k": top_k, **transform}
    out, grads = run(function, hidden, weight, labels, total, backend=backend, **options)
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


@each_kl
@pytest.mark.parametrize(
    ("dtype", "gap", "shift", "sharpness"),
    [
        (torch.bfloat16, 1e-3, 0, 1),
        (torch.bfloat16, 2e-2, 30, 1),
        (torch.bfloat16, 2e-2, 0, 4),
        (torch.float16, 1e-3, 0, 1),
    ],
    ids=["near", "shifted", "confident", "fp16"],
)
def test_a_16_bit_student_close_to_its_teacher(divergence, dtype, gap, shift, sharpness):
    """The teacher's logits are the student's, plus up to ±gap, plus a shift that changes no probability."""
    hidden, weight, labels = make((20,), 50, 301, dtype)
    head = hidden * sharpness, weight, labels
    options = {"teacher": Teacher(*head[:2], gap * (rand(301) * 2 - 1) + shift), "divergence": divergence}
    want = check_both_functions(head, lambda out: 1000 * out.divergence, 4e-3, 1e-2, **options)
    assert want.divergence.mean() < 1e-4


@each_kl
@pytest.mark.parametrize(("dtype", "temperature"), [(torch.float16, 0.02), (torch.bfloat16, 100.0)], ids=str)
def test_a_16_bit_student_and_an_unrelated_teacher(divergence, dtype, temperature):
    """Their logits differ by hundreds at the low temperature, and both heads are nearly flat at the high one."""
    options = {"teacher": make_teacher(dtype=dtype), "divergence": divergence, "temperature": temperature}
    check_both_functions(make(dtype=dtype), lambda out: out.divergence, GRAD_TOLERANCE[dtype], 1e-4, **options)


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


@each_kl
@pytest.mark.parametrize("who", ["student", "teacher", "both"])
def test_a_banned_tile_and_banned_rows_in_16_bits(divergence, who):
    hidden, weight, labels = make((20,), dtype=torch.bfloat16)
    head, bans = (hidden, weight, labels % 100), banning(100, 200, *range(256, 300))
    teacher = make_teacher((20,), dtype=torch.bfloat16, bias=None if who == "student" else bans)
    options = {"teacher": teacher, "bias": None if who == "teacher" else bans, "divergence": divergence}
    has_gradient = (who, divergence) != ("teacher", "reverse_kl")

    def loss(out):
        return out.log_probs + out.entropy + (out.divergence if has_gradient else 0)

    check_both_functions(head, loss, GRAD_TOLERANCE[torch.bfloat16], 1e-4, **options)


@pytest.mark.slow
@each_divergence
@pytest.mark.parametrize(
    ("backend", "function", "dtype"),
    [
        ("fused", linear_logprobs, torch.float32),
        ("unfused", linear_logprobs, torch.float32),
        ("fused", in_one_pass, torch.bfloat16),
    ],
    ids=["fused", "unfused", "one pass"],
)
def test_a_nan_of_the_teacher_stays_in_its_token(backend, divergence, function, dtype):
    head = make(dtype=dtype)
    teacher, mask = make_teacher(dtype=dtype), torch.arange(37, device=DEVICE) != 2
    options = {"teacher": teacher, "divergence": divergence, "mask": mask, "backend": backend}
    clean, clean_grads = run(function, *head, total, **options)
    teacher.hidden[2] = torch.nan
    assert_same_bits(run(function, *head, total, **options), (clean, clean_grads))
    teacher.hidden[4] = torch.nan
    out, (d_hidden, _) = run(function, *head, total, **options)
    others = torch.arange(37, device=DEVICE) != 4
    assert out.divergence[4].isnan() and d_hidden[4].isnan().all()
    assert_same_bits([out.divergence[others], d_hidden[others]], [clean.divergence[others], clean_grads[0][others]])


@each_divergence
def test_a_tiny_temperature(backend, divergence):
    options = {"teacher": make_teacher(), "divergence": divergence, "temperature": 1e-8}
    got = linear_logprobs(*make(), backend=backend, **options).divergence
    torch.testing.assert_close(got.double(), oracle(*make(), **options).divergence, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("divergence", ["reverse_kl", 0.3])
@pytest.mark.parametrize("temperature", [1e-4, 1e-8])
@pytest.mark.parametrize("function", [linear_logprobs, in_one_pass])
def test_a_one_hot_student_has_no_gradient(backend, function, temperature, divergence):
    options = {
        "teacher": make_teacher((20,), 37, 601, torch.bfloat16),
        "temperature": temperature,
        "divergence": divergence,
    }
    _, grads = run(function, *make((20,), 50, 601, torch.bfloat16), total, backend=backend, **options)
    assert max(grad.abs().max().item() for grad in grads) < 1e-20


@pytest.mark.parametrize(("bias", "scale"), [(-40.0, 1.0), (-3.0, 1e-6)])
def test_a_gap_beyond_the_range_of_fp16(bias, scale):
    """The teacher bans rows with a large finite bias. Clamping the gap would pass only the first case."""
    banned = torch.arange(300, device=DEVICE) % 7 == 0
    options = {"teacher": make_teacher(dtype=torch.float16, bias=-1e9 * banned), "bias": bias * banned}
    check_both_functions(make(dtype=torch.float16), lambda out: scale * out.divergence, 1e-3, 1e-4, **options)


def test_a_nan_of_a_teacher_that_is_only_a_metric():
    head, teacher = make(dtype=torch.bfloat16), make_teacher(dtype=torch.bfloat16)
    teacher.hidden[3] = torch.nan
    options = {"teacher": teacher, "divergence": "forward_kl", "backend": "fused"}
    _, grads = run(in_one_pass, *head, loss_fn=lambda out: out.log_probs, **options)
    assert_grads(grads, run(oracle, *head, lambda out: out.log_probs.sum())[1], GRAD_TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_flat_heads_that_differ_in_their_top_row(dtype):
    hidden, weight, labels = make((20,), 50, 601, dtype)
    head, top = (hidden * 0.001, weight, labels), torch.arange(601, device=DEVICE) == 7
    options = {"teacher": Teacher(*head[:2], 0.33 * top), "bias": 0.2 * top, "divergence": "forward_kl"}
    check_both_functions(head, lambda out: 1000 * out.divergence, min(4e-3, GRAD_TOLERANCE[dtype]), 1e-2, **options)
