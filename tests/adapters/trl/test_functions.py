"""The two replacements against TRL's own Functions, on what the trainers' runs do not reach."""

import logging
import warnings
from unittest import mock

import pytest
import torch

pytest.importorskip("trl")

from trl.trainer import distillation_trainer, utils  # noqa: E402

from logitless import FallbackWarning, linear_logprobs  # noqa: E402
from logitless.adapters.trl import _functions, enable  # noqa: E402
from tests.adapters.trl.trainers import BACKEND, DEVICE, STOCK_DIVERGENCE, STOCK_LOG_PROBS, TRL  # noqa: E402
from tests.support.limits import limits  # noqa: E402

TOKENS, WIDTH, VOCAB = 20, 32, 150
EVERY_OUTPUT = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@pytest.fixture
def shown():
    """Our lines that reach Transformers' handler, with logging as a user finds it."""
    lines, handler = [], logging.getLogger("transformers").handlers[0]
    with mock.patch.object(handler, "emit", lambda record: lines.append(record.getMessage())):
        yield lines


def head(tokens=TOKENS, vocab=VOCAB, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    tensors = torch.randn(tokens, WIDTH), 0.4 * torch.randn(vocab, WIDTH), torch.randn(vocab)
    return [x.to(DEVICE, dtype).requires_grad_() for x in tensors]


def top_ids(hidden, weight, bias, k):
    return (hidden @ weight.T + bias).topk(k).indices


def log_probs(function, tensors, targets, scale=0.8, outputs=EVERY_OUTPUT, support_ids=None, score_ids=None, later=()):
    """`later` are the arguments of later releases."""
    if function is STOCK_LOG_PROBS:
        targets = targets.contiguous()  # as its trainers pass them: TRL's GPU kernel ignores their stride
    return function.apply(*tensors, targets, 0.7, 64, 9.0, scale, outputs, support_ids, score_ids, *later)


def divergence(function, student, teacher, teacher_scale=1.2, later=()):
    return function.apply(*student, *teacher, 1.0, 0.7, 0.8, 9.0, teacher_scale, None, *later)


def with_gradients(outputs, tensors):
    torch.manual_seed(1)
    loss = sum((x * torch.randn_like(x)).sum() for x in outputs if x is not None and x.requires_grad)
    differentiable = [x is not None and x.requires_grad for x in outputs]
    return [*outputs, *torch.autograd.grad(loss, tensors), differentiable]


def assert_same(got, wanted, tensors):
    torch.testing.assert_close(with_gradients(got, tensors), with_gradients(wanted, tensors), rtol=1e-4, atol=2e-5)


def assert_log_probs_as_stock(tensors, targets, **settings):
    got, wanted = (log_probs(f, tensors, targets, **settings) for f in (utils._ChunkedLogProbFunction, STOCK_LOG_PROBS))
    assert_same(got, wanted, tensors)
    return _functions.TokenOutputs(*got)


@pytest.mark.parametrize("support, scores", [(True, False), (False, True), (True, True)])
def test_sampling_masks_and_scores(support, scores, backend):
    """What GRPO and AsyncGRPO pass when vLLM samples for them."""
    tensors = head()
    ids = top_ids(*tensors, 6)
    targets = ids[torch.arange(TOKENS), torch.arange(TOKENS) % 2]
    ids[::3, 2:] = -1
    enable(backend=backend)
    settings = {"support_ids": ids if support else None, "score_ids": ids[:, :4] if scores else None}
    assert assert_log_probs_as_stock(tensors, targets, **settings).is_top1.sum() == TOKENS // 2


def test_a_token_that_was_not_sampled_has_an_empty_mask():
    tensors = head()
    ids = top_ids(*tensors, 3)
    targets = ids[:, 1].clone()
    ids[::2] = -1  # a tool's output, say
    enable(backend=BACKEND)
    assert not assert_log_probs_as_stock(tensors, targets, support_ids=ids).log_probs[::2].any()


def test_a_tie_for_the_top_goes_to_the_lower_id(backend):
    hidden, weight, bias = head(tokens=2)
    weight.data[[5, 9]], bias.data[[5, 9]] = 0, 20
    enable(backend=backend)
    out = assert_log_probs_as_stock([hidden, weight, bias], torch.tensor([5, 9], device=DEVICE))
    assert out.is_top1.tolist() == [True, False]


def test_outputs_that_were_not_asked_for_are_none():
    tensors = head()
    enable(backend=BACKEND)
    out = assert_log_probs_as_stock(tensors, top_ids(*tensors, 2)[:, 1], outputs=("log_probs",))
    assert [x is not None for x in out] == [True] + 5 * [False]


def test_no_tokens(backend):
    """On a GPU, TRL drops the ignored tokens first, which may be all. Every parameter still needs a gradient."""
    tensors, teacher, nothing = head(tokens=0), head(tokens=0, seed=1), torch.zeros(0, 3, device=DEVICE).long()
    enable(backend=backend)
    assert_log_probs_as_stock(tensors, nothing[:, 0], support_ids=nothing, score_ids=nothing)
    functions = distillation_trainer.ChunkedDivergenceFunction, STOCK_DIVERGENCE
    assert_same(*(divergence(f, tensors, teacher) for f in functions), tensors)


def test_divergence(backend):
    student, teacher = head(), head(seed=1)
    enable(backend=backend)
    functions = distillation_trainer.ChunkedDivergenceFunction, STOCK_DIVERGENCE
    assert_same(*(divergence(f, student, teacher) for f in functions), student)


def test_an_fp32_weight_is_multiplied_in_the_dtype_of_the_hidden_states():
    hidden, weight, bias = head()
    targets = top_ids(hidden, weight, bias, 2)[:, 1]
    enable(backend=BACKEND)
    got, wanted = (
        log_probs(utils._ChunkedLogProbFunction, [hidden.bfloat16(), w, bias], targets)[0]
        for w in (weight, weight.bfloat16())
    )
    assert torch.equal(got, wanted)
    (grad,) = torch.autograd.grad(got.sum(), weight)
    assert not torch.equal(grad, grad.bfloat16().float())  # and its gradient keeps all its bits


@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16])
def test_an_fp32_head_gets_its_hidden_states_back_in_bf16(weight_dtype, monkeypatch):
    """`cast_lm_head_to_fp32` on a bf16 model. FSDP's mixed precision gathers the weight in bf16 all the same."""
    spy = mock.Mock(wraps=linear_logprobs)
    monkeypatch.setattr(_functions, "linear_logprobs", spy)
    hidden, weight, bias = head()
    narrow, weight = hidden.detach().bfloat16().requires_grad_(), weight.detach().to(weight_dtype).requires_grad_()
    targets = top_ids(hidden, weight.float(), bias, 2)[:, 1]
    enable(backend=BACKEND)
    got, wanted = (
        log_probs(f, [narrow.float(), weight, bias], targets)[0]
        for f in (utils._ChunkedLogProbFunction, STOCK_LOG_PROBS)
    )
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=2e-5)
    for ours, theirs in zip(*(torch.autograd.grad(x.sum(), (narrow, weight)) for x in (got, wanted)), strict=True):
        assert (ours - theirs).norm() < max(1e-4, torch.finfo(ours.dtype).eps) * theirs.norm()
    log_probs(utils._ChunkedLogProbFunction, [hidden, weight, bias], targets)  # these have all of fp32's bits
    assert [call.args[0].dtype for call in spy.call_args_list] == [torch.bfloat16, torch.float32]


@pytest.mark.skipif(TRL < (1, 21), reason="came with TRL 1.21")
def test_a_padded_vocabulary():
    student, teacher = head(), head(seed=1)
    enable(backend=BACKEND)
    assert_log_probs_as_stock(student, torch.arange(TOKENS, device=DEVICE), later=[VOCAB - 30])
    functions = distillation_trainer.ChunkedDivergenceFunction, STOCK_DIVERGENCE
    assert_same(*(divergence(f, student, teacher, later=[VOCAB - 30]) for f in functions), student)


def test_backward_needs_no_weight_that_zero3_has_released():
    """In test_parallel.py DeepSpeed happens to gather it again, but TRL does not rely on that."""
    hidden, weight, bias = tensors = head()
    targets = top_ids(*tensors, 2)[:, 1]
    wanted = torch.autograd.grad(log_probs(STOCK_LOG_PROBS, tensors, targets)[0].sum(), hidden)
    enable(backend=BACKEND)
    weight.ds_status = bias.ds_status = "gathered"
    total = log_probs(utils._ChunkedLogProbFunction, tensors, targets)[0].sum()
    weight.data, bias.data = weight.new_empty(0), bias.new_empty(0)
    torch.testing.assert_close(torch.autograd.grad(total, hidden), wanted, rtol=1e-4, atol=2e-5)


def test_under_torch_compile():
    tensors = head()
    arguments = tensors, top_ids(*tensors, 2)[:, 1]
    enable(backend=BACKEND)
    got = torch.compile(log_probs, backend="aot_eager")(utils._ChunkedLogProbFunction, *arguments)
    assert_same(got, log_probs(STOCK_LOG_PROBS, *arguments), tensors)


def test_skip_mass_reaches_the_op(monkeypatch):
    seen = []
    spy = lambda *args, **options: seen.append(options.get("skip_mass")) or linear_logprobs(*args, **options)  # noqa: E731
    monkeypatch.setattr(_functions, "linear_logprobs", spy)
    tensors = head()
    enable(backend=BACKEND, skip_mass=0.01)
    log_probs(utils._ChunkedLogProbFunction, tensors, top_ids(*tensors, 1)[:, 0])
    with pytest.warns(UserWarning, match="skip_mass has no effect on distillation"):
        divergence(distillation_trainer.ChunkedDivergenceFunction, tensors, head(seed=1))
    assert seen == [0.01, None]


def test_score_centering_stays_exact_under_the_speed_options():
    tensors = head(vocab=1500, dtype=torch.bfloat16)
    ids = top_ids(*tensors, 4)

    def results(**options):
        enable(backend="fused", memory_budget=0, **options)
        return with_gradients(log_probs(utils._ChunkedLogProbFunction, tensors, ids[:, 1], score_ids=ids), tensors)

    with limits(least_screened=(1, 1)):
        torch.testing.assert_close(results(tolerance=0.5, skip_mass=0.5), results(), rtol=0, atol=0)


@pytest.mark.parametrize("softcap", [None, 9.0])
def test_with_tolerance_every_pass_has_the_same_bits(softcap):
    """DPO's policy asks for more outputs than its reference, and GRPO's training pass for gradients."""
    tensors = head(vocab=1500, dtype=torch.bfloat16)
    targets = top_ids(*tensors, 2)[:, 1].clone()

    def score(outputs):
        return utils._ChunkedLogProbFunction.apply(*tensors, targets, 0.7, 64, softcap, 0.8, outputs, None, None)

    with limits(least_screened=(1, 1)):
        enable(backend="fused")
        exact = _functions.TokenOutputs(*score(EVERY_OUTPUT))
        enable(backend="fused", tolerance=0.1, memory_budget=0)
        with torch.no_grad():
            reference = score(("log_probs",))[0]
        policy = _functions.TokenOutputs(*score(EVERY_OUTPUT))
    assert torch.equal(policy.log_probs, reference)
    assert 0 < (reference - exact.log_probs).abs().max() < 0.1
    torch.testing.assert_close(policy.mean_logits, exact.mean_logits, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    "reason, dtype, scale, support",
    [
        ("torch.float64", torch.float64, 1.0, 0),
        ("scales its logits by -1.0", torch.float32, -1.0, 0),
        ("sampling mask has more than 4096", torch.float32, 1.0, 4097),
    ],
)
def test_falls_back_with_one_warning(reason, dtype, scale, support, shown):
    tensors = head(tokens=2, vocab=4100, dtype=dtype)
    support_ids = top_ids(*tensors, support) if support else None
    targets = top_ids(*tensors, 1)[:, 0]
    enable()
    with pytest.warns(FallbackWarning, match=reason) as caught:
        for _ in range(2):
            assert_log_probs_as_stock(tensors, targets, scale=scale, support_ids=support_ids)
    assert len(caught) == 1 and not shown


def test_scores_of_any_width_leave_the_log_probs_as_the_old_ones():
    """Only the training pass asks for scores, so they must not change its arithmetic."""
    tensors = head(tokens=2, vocab=4100)
    ids = top_ids(*tensors, 4096)
    targets = ids[:, 1].clone()
    enable(backend=BACKEND)
    with torch.no_grad():
        old = log_probs(utils._ChunkedLogProbFunction, tensors, targets, outputs=(), support_ids=ids)[0]
    new = log_probs(utils._ChunkedLogProbFunction, tensors, targets, support_ids=ids, score_ids=ids)
    assert torch.equal(new[0], old)
    wanted = log_probs(STOCK_LOG_PROBS, tensors, targets, support_ids=ids, score_ids=ids)
    torch.testing.assert_close(new, wanted, rtol=1e-4, atol=2e-5)
    for got, want in zip(*(with_gradients(x, tensors)[6:9] for x in (new, wanted)), strict=True):
        assert (got - want).norm() < 1e-5 * want.norm()


class Quantized(torch.Tensor):
    """Has the mark of a tensor that wraps others, as torchao's do."""

    __tensor_flatten__ = None


def test_a_wrapped_weight_falls_back():
    hidden, weight, bias = head()
    enable()
    with pytest.warns(FallbackWarning, match="the output weight is a Quantized"):
        assert_log_probs_as_stock([hidden, weight.as_subclass(Quantized), bias], top_ids(hidden, weight, bias, 1)[:, 0])


def test_the_divergence_falls_back():
    student, teacher = head(), head(seed=1)
    enable()
    with pytest.warns(FallbackWarning, match="the divergence to TRL's own code: the model scales its logits by 0"):
        got = divergence(distillation_trainer.ChunkedDivergenceFunction, student, teacher, teacher_scale=0.0)
    assert_same(got, divergence(STOCK_DIVERGENCE, student, teacher, teacher_scale=0.0), student)


def test_logs_one_line_when_it_takes_effect(shown):
    tensors = head()
    enable(skip_mass=0.5)
    enable(backend="unfused")
    assert not shown
    for _ in range(2):
        log_probs(utils._ChunkedLogProbFunction, tensors, top_ids(*tensors, 1)[:, 0])
    assert shown == ["logitless computes TRL's log-probs without logits, backend='unfused'"]
    assert utils._ChunkedLogProbFunction.stock is STOCK_LOG_PROBS


@pytest.mark.parametrize(
    "error, options",
    [
        (TypeError, {"temperature": 0.7}),
        (ValueError, {"skip_mass": 1.0}),
        (ValueError, {"tolerance": -0.1}),
        (ValueError, {"memory_budget": -1}),
        (ValueError, {"backend": "triton"}),
        (ValueError, {"logit_dtype": "bf16"}),
    ],
)
def test_a_wrong_option_is_refused_at_once(error, options):
    with pytest.raises(error, match=next(iter(options))):
        enable(**options)
    assert utils._ChunkedLogProbFunction is STOCK_LOG_PROBS


class Later(torch.autograd.Function):
    """A later TRL's Function, with one more argument and one more output."""

    @staticmethod
    def forward(
        ctx,
        hidden,
        weight,
        bias,
        targets,
        temperature,
        chunk_size,
        final_logit_softcapping,
        logit_scale,
        outputs,
        support_ids,
        score_ids,
        min_p=0.0,
    ):
        return "TRL's own result"

    @staticmethod
    def backward(ctx, log_probs, entropy, log_sum_sq_probs, mean_logits, is_top1, scores, kept_mass):
        raise NotImplementedError


@pytest.mark.parametrize(
    "asked, reason", [({"later": [0.1]}, "the min_p that Later is given"), ({"outputs": ("kept",)}, "the output kept")]
)
def test_a_call_with_an_unknown_argument_goes_to_trls_own_head(asked, reason):
    tensors = head()
    targets = top_ids(*tensors, 1)[:, 0]
    utils._ChunkedLogProbFunction = Later
    enable(backend=BACKEND)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        *served, new = log_probs(utils._ChunkedLogProbFunction, tensors, targets, later=[0.0])
    assert new is None
    assert_same(served, log_probs(STOCK_LOG_PROBS, tensors, targets), tensors)
    with pytest.warns(FallbackWarning, match=f"it does not know {reason}"):
        assert log_probs(utils._ChunkedLogProbFunction, tensors, targets, **asked) == "TRL's own result"
    assert log_probs(utils._ChunkedLogProbFunction, tensors, targets) == "TRL's own result"  # as must the other pass


class Renamed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, student, teacher):
        return student - teacher


def test_a_function_with_other_arguments_keeps_its_calls():
    distillation_trainer.ChunkedDivergenceFunction = Renamed
    enable()
    with pytest.warns(FallbackWarning, match="Renamed no longer takes beta, "):
        assert distillation_trainer.ChunkedDivergenceFunction.apply(torch.tensor(3.0), torch.tensor(1.0)) == 2


@pytest.mark.parametrize(
    "module, name",
    [
        (utils, "add_fused_lm_head"),
        (utils, "_ChunkedLogProbFunction"),
        (distillation_trainer, "ChunkedDivergenceFunction"),
    ],
)
def test_a_trl_without_the_seam_is_refused_and_left_alone(module, name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(module, name)
        with pytest.raises(RuntimeError, match=rf"does not fit TRL 1\..*{name}"):
            enable()
    assert utils._ChunkedLogProbFunction is STOCK_LOG_PROBS
