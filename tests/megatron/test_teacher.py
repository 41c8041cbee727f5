"""A teacher, the z-loss and label smoothing in every layout, and the sparse backward into main_grad."""

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core.pipeline_parallel import get_forward_backward_func

from logitless.megatron import forward_logprobs, forward_teacher, forward_token_loss, patch
from logitless.ops.warn import warn_once
from tests.megatron import checks, models
from tests.megatron.test_subclassed_heads import Capped, Extend, MasksPadding

SP = {"sequence_parallel": True}


def token_loss(out):
    return out.divergence + 0.1 * out.logsumexp.square() - 0.2 * out.mean_logit - out.log_probs


def from_logits(student_logits, teacher_logits, batch, divergence):
    logits = checks.whole_logits(student_logits, batch.temperature)
    s, t = logits.log_softmax(-1), checks.whole_logits(teacher_logits, batch.temperature).log_softmax(-1)

    def kl(p, q):
        return (p.exp() * (p - q)).sum(-1)

    if isinstance(divergence, str):
        value = {"reverse_kl": kl(s, t), "forward_kl": kl(t, s)}[divergence]
    else:
        mixture = (divergence * t.exp() + (1 - divergence) * s.exp()).log()
        value = divergence * kl(t, mixture) + (1 - divergence) * kl(s, mixture)
    found = {
        "log_probs": s.gather(-1, batch.labels[..., None])[..., 0],
        "teacher_log_probs": t.gather(-1, batch.labels[..., None])[..., 0],
        "divergence": value,
        "logsumexp": logits.logsumexp(-1),
        "mean_logit": logits.mean(-1),
    }
    return checks.LogProbs(**{name: x.float() * batch.mask for name, x in found.items()})


@torch.no_grad()
def collect(model, batch, call):
    """`call`'s result on the last pipeline stage, through the schedule as the manual has it."""

    def forward_step(_, model):
        output = call(model, *batch.args, **batch.kwargs)
        return getattr(output, "hidden", output), lambda _, non_loss_data: output

    b, s = batch.labels.shape
    sizes = {"num_microbatches": 1, "micro_batch_size": b, "seq_length": s * model.config.context_parallel_size}
    schedule = get_forward_backward_func()
    found = schedule(
        forward_step_func=forward_step,
        data_iterator=iter([batch]),
        model=[model],
        forward_only=True,
        collect_non_loss_data=True,
        **sizes,
    )
    return found[0] if found else None


def distil(divergence, packed=False, teacher=None, **student):
    batch = checks.make_batch(packed=packed)
    settings = {"hidden_size": 48, "seed": 7, "prepare": Extend(Capped)} | (teacher or {})
    (teacher_model,) = checks.build_chunks(**settings)
    teacher_logits = collect(teacher_model, batch, lambda model, *args, **kwargs: model(*args, **kwargs))
    with checks.no_logits():
        teacher = collect(teacher_model, batch, forward_teacher)
    options = {"labels": batch.labels, "temperature": batch.temperature, "mask": batch.mask, "entropy": False}
    options |= {"teacher": teacher, "divergence": divergence, "logsumexp": True, "mean_logit": True}

    def stock(model):
        logits = model(*batch.args, **batch.kwargs)
        return from_logits(logits, teacher_logits, batch, divergence) if checks.is_last_stage(model) else logits

    def two_passes(model):
        return forward_logprobs(model, *batch.args, **options, **batch.kwargs)

    def one_pass(model):
        return forward_token_loss(model, *batch.args, loss_fn=token_loss, **options, **batch.kwargs)

    def run(call):
        def forward_step(_, model):
            output = call(model)
            if not checks.is_last_stage(model):
                return output, None
            loss, out = output if call is one_pass else (token_loss(output).sum(), output)
            return loss, lambda loss: (loss, {name: x.detach() for name, x in checks.fields(out).items()})

        return checks.run_schedule(checks.build_chunks(**student), forward_step, [batch])

    expected = run(stock)
    for call in (two_passes, one_pass):
        with pytest.warns(UserWarning, match="reads or changes") if "prepare" in student else checks.no_logits():
            warn_once.cache_clear()
            checks.assert_same(run(call), expected)


# name: (divergence, the parallel layout and the student, with the teacher's own settings under "teacher")
CASES = {
    "padded": ("reverse_kl", {}),
    "packed tied": ("forward_kl", {"packed": True, "tied": True, "teacher": {"tied": True}}),
    "a student that falls back": ("reverse_kl", {"prepare": Extend(MasksPadding)}),
    "tp": (0.3, {"tp": 2}),
    "tp sp": ("reverse_kl", {"tp": 2, **SP, "teacher": SP}),
    "tp, sp in the student only": ("forward_kl", {"tp": 2, **SP}),
    "tp, sp in the teacher only": ("reverse_kl", {"tp": 2, "packed": True, "teacher": SP}),
    "cp": ("reverse_kl", {"cp": 2}),
    "cp packed": (0.5, {"cp": 2, "packed": True}),
    "pp, a mixture of experts as the teacher": ("reverse_kl", {"pp": 2, "teacher": {"num_moe_experts": 2}}),
    "tp sp cp packed": (0.5, {"tp": 2, "cp": 2, "packed": True, **SP, "teacher": SP}),
}


@pytest.mark.parametrize("case", CASES)
def test_equals_the_loss_from_both_models_logits(case):
    divergence, settings = CASES[case]
    checks.on_ranks(distil, divergence, **settings)


def teacher_that_is_not_plain():
    model = models.build_gpt()
    Extend(MasksPadding)(model)
    with pytest.warns(UserWarning, match="reads or changes"), pytest.raises(ValueError, match="cannot be a Teacher"):
        forward_teacher(model, *checks.make_batch().args)


def test_a_teacher_that_is_not_plain_is_refused():
    checks.on_ranks(teacher_that_is_not_plain)


def teacher_whose_weight_changes():
    model, batch = models.build_gpt(), checks.make_batch()
    teacher, weight = forward_teacher(model, *batch.args), model.output_layer.weight
    with torch.no_grad():  # Megatron's optimizers write through .data, which on a GPU is a device assertion
        (weight if weight.is_cuda else weight.data).mul_(0.99)
    with pytest.raises(RuntimeError, match="the teacher's weight has changed"):
        forward_logprobs(model, *batch.args, labels=batch.labels, teacher=teacher)


def test_a_teacher_does_not_follow_the_live_weight():
    checks.on_ranks(teacher_whose_weight_changes)


def sparse_backward():
    vocab, warm = 1024, 256  # ids from `warm` on get next to no probability; one rank has no other
    batch, found = checks.make_batch(), []

    def cool(model):
        layer = model.output_layer
        ids = torch.arange(vocab, device=layer.weight.device).chunk(2)[models.mpu.get_tensor_model_parallel_rank()]
        layer.bias = torch.nn.Parameter(-15.0 * (ids >= warm), requires_grad=False)

    for skip_mass in (0.0, 0.01):
        chunks = checks.build_chunks(prepare=cool, vocab=vocab, **SP)
        patch(chunks, skip_mass=skip_mass)
        with checks.no_logits():
            found.append(checks.schedule_step(chunks, "patch", False, [batch]))
    exact, sparse = found
    head = "1.module.output_layer.weight"
    assert torch.equal(sparse["0.loss"], exact["0.loss"]) and exact[head][-warm:].all()
    assert not sparse[head][-warm:].any(), "the cold rows were not skipped"
    for name in exact.keys() - {head}:
        assert (sparse[name] - exact[name]).norm() <= 0.01 * exact[name].norm(), name
    if models.mpu.get_tensor_model_parallel_rank() == 0:
        checks.assert_same({head: sparse[head][:warm]}, {head: exact[head][:warm]})


def test_skip_mass_leaves_the_cold_rows_out_of_main_grad():
    checks.on_ranks(sparse_backward, tp=2, interpret=True)  # only the kernels skip
