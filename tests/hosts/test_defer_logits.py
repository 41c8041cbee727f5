"""`logitless.defer_logits` on a plain `nn.Linear`: what trainers do with logits, and what a stand-in must refuse."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from logitless import FallbackWarning, defer_logits
from logitless._hosts import obstacles, scoring
from logitless._hosts.logits import DeferredLogits
from tests.hosts.changes import Reversed, double_the_gradient, no_fallback
from tests.support.limits import limits

VOCAB = 50


class Model:
    def __init__(self, device, dtype=torch.float32):
        torch.manual_seed(0)
        self.head = torch.nn.Linear(16, VOCAB, device=device, dtype=dtype)
        self.hidden = (3 * torch.randn(4, 6, 16, device=device, dtype=dtype)).requires_grad_()
        self.ids = torch.randint(VOCAB, (4, 6), device=device)
        self.labels = self.ids.masked_fill(torch.arange(6, device=device) < 2, -100)
        self.backend = "fused" if self.ids.is_cuda else "unfused"

    def stand_in(self):
        with defer_logits(self.head, backend=self.backend):
            return self.head(self.hidden)

    def outcome(self, results):
        results = results if isinstance(results, tuple) else (results,)
        total = sum(x.sin().sum() for x in results if x.requires_grad)
        return results, torch.autograd.grad(total, [self.hidden, *self.head.parameters()])

    def compare(self, code):
        got, wanted = (self.outcome(code(logits, self)) for logits in (self.stand_in(), self.head(self.hidden)))
        torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


@pytest.fixture
def model(device):
    return Model(device)


@pytest.fixture
def passes():
    """Counts the op's passes over the vocabulary."""
    with (
        mock.patch.object(scoring, "logprobs_with_sink", wraps=scoring.logprobs_with_sink) as two,
        mock.patch.object(scoring, "token_loss_with_sink", wraps=scoring.token_loss_with_sink) as one,
    ):
        yield lambda: two.call_count + one.call_count


def preference_pairs(logits, model):
    """Like LLaMA-Factory's DPO, which also logs the mean logit of each half."""
    logits, labels = logits.to(torch.float32), model.labels[:, 1:]
    picked = torch.gather(logits[:, :-1, :].log_softmax(-1), dim=2, index=labels.clamp(min=0).unsqueeze(2))
    chosen, rejected = logits.split(2, dim=0)
    return (picked.squeeze(2) * (labels != -100)).sum(-1), chosen.mean().detach(), rejected.mean().detach()


def loss_and_accuracy(logits, model):
    """Like ms-swift."""
    loss = F.cross_entropy(logits.float().view(-1, VOCAB), model.labels.roll(-1, 1).view(-1))
    return loss, (logits.argmax(dim=-1) == model.ids).float().mean()


def logit_less_logsumexp(logits, model):
    """Like OpenRLHF, with fp32 logits."""
    logits.div_(0.7)
    flat, sums = logits.reshape(-1, VOCAB), torch.zeros(24, device=logits.device)
    picked = torch.gather(logits, dim=-1, index=model.ids.unsqueeze(-1)).squeeze(-1)
    for start in range(0, 24, 10):
        sums[start : start + 10] = torch.logsumexp(flat[start : start + 10], dim=-1)
    return picked - sums.view(4, 6), torch.logsumexp(logits, dim=-1) - torch.sum(F.softmax(logits, dim=-1) * logits, -1)


def row_by_row(logits, model):
    """Like SkyRL, with 16-bit logits."""
    logits.div_(1.3)
    rows = [F.log_softmax(row, dim=-1).gather(-1, ids[:, None]) for row, ids in zip(logits, model.ids, strict=True)]
    with torch.no_grad():
        log_p = F.log_softmax(logits[:, :4], dim=-1)
        entropy = -(log_p.exp() * log_p).sum(-1)
    return torch.stack(rows), entropy


def summed_loss(logits, model):
    """Like torchtitan."""
    return F.cross_entropy(logits.flatten(0, 1).float(), model.labels.flatten(), reduction="sum", ignore_index=-100)


@pytest.mark.parametrize("code", [preference_pairs, loss_and_accuracy, logit_less_logsumexp, row_by_row, summed_loss])
def test_the_code_of_trainers_makes_no_logits(code, model, backend):
    model.backend = backend
    with no_fallback():
        for _ in range(2):
            model.compare(code)


@pytest.mark.parametrize("code", [preference_pairs, loss_and_accuracy, logit_less_logsumexp])
def test_from_the_second_step_on_all_questions_share_one_pass(code, model, passes):
    code(model.stand_in(), model)
    before = passes()
    code(model.stand_in(), model)
    assert passes() - before == 1


@pytest.mark.parametrize("few_logits", [True, False], ids=["two passes", "one pass"])
@pytest.mark.parametrize(
    "dtype, reduction, ignored",
    [(torch.bfloat16, "mean", -100), (torch.float16, "mean", 0), (torch.bfloat16, "sum", 7)],
)
def test_a_plain_cross_entropy_in_16_bits(dtype, reduction, ignored, few_logits, device, backend):
    model = Model(device, dtype)
    model.backend, labels = backend, model.labels.masked_fill(model.labels < 0, ignored).flatten()
    leaves = model.hidden, *model.head.parameters()
    exact = [x.detach().double().requires_grad_() for x in leaves]
    wanted = F.cross_entropy(F.linear(*exact).flatten(0, 1), labels, reduction=reduction, ignore_index=ignored) / 3
    model.hidden.data[:, 0] = torch.nan  # these tokens are not scored

    def loss(labels):
        with no_fallback(), limits(**{} if few_logits else {"slab": 0}):
            logits = model.stand_in().float().flatten(0, 1)
            return F.cross_entropy(logits, labels, reduction=reduction, ignore_index=ignored).div_(3)

    got = loss(labels)
    torch.testing.assert_close(got.double(), wanted, atol=0, rtol=1e-5)
    for _ in range(2):
        pairs = (torch.autograd.grad(*x, retain_graph=True) for x in ((got, leaves), (wanted, exact)))
        for ours, theirs in zip(*pairs, strict=True):
            assert (ours - theirs).norm() < 4e-3 * theirs.norm()
    of_nothing = loss(torch.full_like(labels, ignored))
    assert of_nothing.isnan() if reduction == "mean" else of_nothing == 0  # as with real logits
    assert not any(grad.any() for grad in torch.autograd.grad(of_nothing, leaves))


@pytest.mark.parametrize("few_logits", [True, False], ids=["two passes", "one pass"])
def test_logging_the_accuracy_changes_no_bit_of_a_later_step(few_logits, device):
    model = Model(device, torch.bfloat16)
    model.backend = "fused"

    def step(labels):
        model.labels = labels
        with no_fallback(), limits(**{} if few_logits else {"slab": 0}):
            loss, _ = loss_and_accuracy(model.stand_in(), model)
        return torch.autograd.grad(loss, [model.hidden, *model.head.parameters()])

    torch.testing.assert_close(step(model.labels), step(model.labels), atol=0, rtol=0)
    assert not any(grad.any() for grad in step(torch.full_like(model.labels, -100)))


def test_under_autocast_a_cross_entropy_keeps_the_weight_of_its_forward_pass(model):
    model.backend = "fused"
    with no_fallback(), torch.autocast(model.ids.device.type, torch.bfloat16):
        ours, stock = (summed_loss(logits, model) for logits in (model.stand_in(), model.head(model.hidden)))
    model.head.weight.data.neg_()  # as a fused optimizer does, it leaves the version as it is
    got, wanted = (torch.autograd.grad(loss, model.hidden)[0] for loss in (ours, stock))
    assert (got - wanted).norm() < 1e-2 * wanted.norm()


def test_inference_mode_keeps_the_hidden_states_of_the_call(model):
    with torch.inference_mode(), no_fallback():
        model.hidden = model.hidden * 1
        logits, wanted = model.stand_in(), model.head(model.hidden).logsumexp(-1)
        model.hidden += 1
        torch.testing.assert_close(logits.logsumexp(-1), wanted, atol=1e-4, rtol=1e-4)


def test_a_scale_with_zeros(model):
    """It is fused on a GPU, where nobody looks at its entries."""

    def code(logits, model):
        logits = logits * (model.ids % 3).float()[..., None]
        return summed_loss(logits, model), logits.logsumexp(-1), logits.argmax(-1)

    with no_fallback() if model.ids.is_cuda else pytest.warns(FallbackWarning):
        model.compare(code)


FALLING_BACK = {
    "a negative scale": lambda logits, model: (logits * (model.ids[..., None] / VOCAB - 0.5)).relu().mean(),
    "a view of a transposed softmax": lambda logits, _: logits.transpose(1, 2).softmax(1).view(4, -1),
}


@pytest.mark.parametrize("case", FALLING_BACK)
def test_what_real_logits_allow_is_no_error(case, model):
    with pytest.warns(FallbackWarning):
        model.compare(FALLING_BACK[case])


def test_nansum_drops_single_entries(model):
    model.head.bias.data[3] = torch.nan
    with pytest.warns(FallbackWarning):
        assert torch.equal(model.stand_in().nansum(-1), model.head(model.hidden).nansum(-1))


@pytest.mark.parametrize("asked_before", [False, True])
def test_a_mean_over_no_tokens_has_no_gradient(asked_before, model):
    if asked_before:
        loss_and_accuracy(model.stand_in(), model)
    loss = F.cross_entropy(model.stand_in().flatten(0, 1), torch.full_like(model.ids, -100).flatten())
    assert loss.isnan() and not torch.autograd.grad(loss, model.head.weight)[0].any()


@pytest.mark.parametrize("autocast", [False, True])
def test_answers_have_the_dtypes_of_real_ones(autocast, device):
    model = Model(device, torch.float32 if autocast else torch.bfloat16)

    def dtypes(x):
        flat, ids = x.flatten(0, 1), model.ids.flatten()
        log_p = flat.log_softmax(-1)
        answers = [F.cross_entropy(flat, ids), F.nll_loss(log_p, ids), log_p.gather(1, ids[:, None]), x.logsumexp(2)]
        answers += [x.sum(-1), x.mean(), *x.max(-1), (log_p.exp() * log_p).sum(1), (x.softmax(2) * x).sum(2)]
        return [answer.dtype for answer in answers]

    with torch.autocast(device.type, torch.bfloat16, enabled=autocast), no_fallback():
        assert dtypes(model.stand_in()) == dtypes(model.head(model.hidden))


READERS = {
    "a metric": lambda x: x.abs().max().item(),
    "a loss": lambda x: x.square().mean(),
    "a gradient hook": lambda x: x.requires_grad and double_the_gradient(x),
}


@pytest.mark.parametrize("reader", READERS)
def test_log_probs_keep_their_bits_in_a_pass_that_reads_the_logits(reader, device):
    """Real bf16 logits are rounded, and on-policy RL needs a ratio of exactly 1."""
    model = Model(device, torch.bfloat16)

    def log_probs(read):
        logits = model.stand_in()
        read(logits)
        logits = torch.tanh(logits.float() / 9) * 9
        found = [logits.logprobs(model.ids).log_probs]
        seen = []
        logits.token_loss(model.ids, lambda out: seen.append(out.log_probs.detach()) or out.log_probs)
        if reader != "a gradient hook":
            found.append(logits.log_softmax(-1).gather(2, model.ids[..., None]))
        return [*found, seen[0]]

    with torch.no_grad():
        wanted = log_probs(lambda _: None)
    with pytest.warns(FallbackWarning):
        assert all(map(torch.equal, log_probs(READERS[reader]), wanted))


def test_a_head_in_a_reentrant_checkpoint_falls_back_in_both_passes(device):
    model = Model(device, torch.bfloat16)
    model.head.forward = lambda x, forward=model.head.forward: checkpoint(forward, x, use_reentrant=True)
    for grad in (False, True):
        with torch.set_grad_enabled(grad), no_fallback(), pytest.raises(FallbackWarning, match="autograd.Function"):
            model.stand_in()


def hook_the_node(logits):
    logits.grad_fn.register_prehook(lambda grads: tuple(2 * grad for grad in grads))


def backward_into(logits, loss):
    loss.backward(inputs=[logits])
    return logits.grad if torch.__version__ < "2.11" else None  # an older torch may hide that call from the stand-in


WATCHERS = {
    "register_hook": lambda logits, _: double_the_gradient(logits),
    "retain_grad": lambda logits, _: logits.retain_grad(),
    "a hook on grad_fn": lambda logits, _: hook_the_node(logits),
    "a hook after a read": lambda logits, _: double_the_gradient(logits[...].sum() and logits.float()),
    "autograd.grad": lambda logits, loss: torch.autograd.grad(loss + logits.square().sum(), logits),
    "backward with inputs": backward_into,
}


@pytest.mark.filterwarnings("ignore::logitless.FallbackWarning")
@pytest.mark.parametrize("watcher", WATCHERS)
def test_the_gradient_of_logits_that_were_scored_is_refused(watcher, model):
    logits = model.stand_in()
    with pytest.raises(RuntimeError, match=r"does not pass through them.*returns output\[...\]"):
        WATCHERS[watcher](logits, summed_loss(logits, model))


@pytest.mark.parametrize("watcher", ["register_hook", "retain_grad", "a hook on grad_fn"])
def test_the_gradient_can_be_watched_before_that(watcher, model):
    def code(logits, model):
        WATCHERS[watcher](logits, None)
        (loss := summed_loss(logits, model)).backward(retain_graph=True)
        return (loss, logits.grad) if watcher == "retain_grad" else loss

    with pytest.warns(FallbackWarning):
        model.compare(code)


def test_a_function_that_reads_the_logits_first_costs_no_second_matmul(model):
    with pytest.warns(FallbackWarning):
        loss = summed_loss(Reversed.apply(model.stand_in().float() / 2), model)
    with mock.patch.object(torch._C._nn, "linear", side_effect=AssertionError):
        got = model.outcome(loss)
    torch.testing.assert_close(got, model.outcome(summed_loss(Reversed.apply(model.head(model.hidden) / 2), model)))


def test_a_detached_copy_keeps_the_values_of_its_forward_pass(model):
    wanted = model.head(model.hidden).detach().cpu()
    with pytest.warns(FallbackWarning):
        kept = model.stand_in().detach().clone().to("cpu")
    model.head.weight.data.add_(1)
    assert torch.equal(kept, wanted)


@pytest.mark.parametrize("use", [lambda x: x.argmax(-1), lambda x: x + 1], ids=["fused", "real"])
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_change_through_data_is_an_error(name, use):
    model = Model("cpu")  # on a GPU it is a device assertion
    logits = model.stand_in().detach()
    getattr(model.head, name).data[7] += 1
    with pytest.raises(RuntimeError, match=rf"{name} has changed in place.*keep logits\[...\]"):
        use(logits)


def test_logits_that_were_read_outlast_the_weights(model):
    logits, wanted = model.stand_in(), model.head(model.hidden).logsumexp(-1)
    with pytest.warns(FallbackWarning):
        logits.abs()
    with torch.no_grad():
        model.head.weight.add_(1)
    assert torch.equal(logits.logsumexp(-1), wanted)


def test_logits_can_become_a_parameter(model):
    with pytest.warns(FallbackWarning):
        parameter = torch.nn.Parameter(model.stand_in())
    (Reversed.apply(parameter).sum() + 3 * parameter.sum()).backward()
    assert isinstance(parameter, torch.nn.Parameter) and torch.equal(parameter, model.head(model.hidden))
    assert (parameter.grad == 2).all() and model.head.weight.grad is None


def test_no_null_pointer_gets_out(model):
    with pytest.raises(RuntimeError, match=r"no address.*logits\[...\]"):
        torch.utils.dlpack.to_dlpack(model.stand_in().detach())
    with pytest.warns(FallbackWarning):
        assert torch.equal(torch.from_dlpack(model.stand_in().detach()), model.head(model.hidden))


def test_a_compiled_loss(model):
    with no_fallback():
        model.compare(torch.compile(loss_and_accuracy, backend="eager"))


def test_nothing_waits_for_the_garbage_collector(model):
    hidden = model.hidden * 2
    reference = weakref.ref(hidden)
    gc.disable()
    try:
        with defer_logits(model.head, backend=model.backend):
            row_by_row(model.head(hidden), model)[0].sum().backward()
        del hidden
        assert reference() is None
    finally:
        gc.enable()


def test_a_long_block_keeps_nothing_and_lets_the_head_be_copied(model):
    with defer_logits(model.head, backend=model.backend):
        hidden = model.hidden * 2
        reference = weakref.ref(hidden)
        summed_loss(model.head(hidden), model).backward()
        del hidden
        assert reference() is None
        twins = copy.deepcopy(model.head), pickle.loads(pickle.dumps(model.head))
    wanted = model.head(model.hidden)
    model.head.weight.data.zero_()
    assert all(torch.equal(twin(model.hidden), wanted) for twin in twins)


def test_the_error_filter_raises_each_time_and_changes_nothing(model):
    logits = model.stand_in()
    with no_fallback():
        for _ in range(2):
            with pytest.raises(FallbackWarning, match="Linear's full logits: its logits go through `cumsum`"):
                logits.cumsum(-1)
        assert torch.equal(logits.argmax(-1), model.head(model.hidden).argmax(-1))


def test_bad_arguments(model):
    with pytest.raises(TypeError, match="names no output layer"), defer_logits(torch.nn.Sequential(model.head)):
        pass
    with pytest.raises(TypeError, match="temperature=2 was passed"), defer_logits(model.head, temperature=2):
        pass
    with pytest.raises(ValueError, match="skip_mass"), defer_logits(model.head, skip_mass=2):
        pass
    assert "forward" not in vars(model.head)
    with pytest.warns(FallbackWarning, match="no effect"), defer_logits(model.head):
        pass


def test_a_torch_without_a_private_name_falls_back(model, monkeypatch, request):
    monkeypatch.delattr(torch._C, "_is_fwd_grad_enabled")
    obstacles.why_torch_does_not_fit.cache_clear()
    request.addfinalizer(obstacles.why_torch_does_not_fit.cache_clear)
    with pytest.warns(FallbackWarning, match="lacks torch._C._is_fwd_grad_enabled"):
        assert type(logits := model.stand_in()) is torch.Tensor
    with pytest.raises(RuntimeError, match="lacks torch._C._is_fwd_grad_enabled.*Call linear_logprobs"):
        DeferredLogits.of_real(logits)


@pytest.mark.slow
def test_importing_stays_light():
    code = (
        "import sys, logitless; assert not {'torch._dynamo', 'transformers', 'logitless._hosts'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
