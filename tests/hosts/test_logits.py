"""Whatever code does with the stand-in, it gets the values and gradients that real logits would give."""

import copy
import io

import numpy as np
import pytest
import torch
from torch.nn.functional import linear

from logitless._hosts.head import HeadInputs
from logitless._hosts.logits import DeferredLogits, HeadOutputs
from tests.hosts.changes import Reversed, double_the_gradient, set_an_entry

VOCAB = 11


class Head:
    """[3, 3, V] logits, so that a missed transpose cannot show as a shape error."""

    def __init__(self, device):
        torch.manual_seed(0)
        shapes = ((3, 3, 16), (VOCAB, 16), (VOCAB,))
        self.tensors = [(0.5 * torch.randn(shape, device=device)).requires_grad_() for shape in shapes]
        self.labels, self.reads = torch.randint(VOCAB, (3, 3), device=device), []

    def stand_in(self):
        return HeadOutputs(self.reads.append).add(HeadInputs(*self.tensors), lambda x: linear(*x.tensors.values()))

    def outcome(self, log_probs):
        if not log_probs.requires_grad:
            return [log_probs]
        return [log_probs, *torch.autograd.grad((log_probs * (1 + self.labels)).sum(), self.tensors)]

    def compare(self, change, **options):
        logits = change(self.stand_in())
        logits = logits if isinstance(logits, DeferredLogits) else DeferredLogits.of_real(logits)
        got = logits.logprobs(self.labels, backend="unfused", **options).log_probs
        real = change(linear(*self.tensors)) * options.get("logit_scale", 1)
        wanted = real.log_softmax(-1).gather(2, self.labels[..., None])[..., 0]
        torch.testing.assert_close(self.outcome(got), self.outcome(wanted), atol=2e-5, rtol=1e-5)


@pytest.fixture
def head(device):
    return Head(device)


def change_a_view(x):
    x.transpose(0, 1).mul_(3)
    return x


def change_the_source_later(x):
    doubled = 2 * x
    x[..., 0] = -3.0
    return doubled


def change_the_data(x):
    x.data.mul_(2)
    return x


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: (0.7 * x.float()) / 3,
        lambda x: torch.tanh(x / 2) * 2,
        lambda x: 3 * (2 * (x * 0.5).tanh()).transpose(1, 0).contiguous().clone(),
        lambda x: x.to(x.device, torch.float32) * x.ndim * len(x) / x.size(-1),
        lambda x: 2 * x.detach(),
        change_a_view,
        lambda x: x[[2, 0, 0]] / torch.tensor([[[0.5]], [[1.0]], [[2.0]]], device=x.device),
        lambda x: x.div_(torch.tensor([[[0.5]], [[1.0]], [[2.0]]], device=x.device)),
        lambda x: x[:, [2, 1, 0]],
    ],
)
@pytest.mark.parametrize("options", [{}, {"logit_scale": 1.5}])
def test_what_the_op_can_do_makes_no_logits(change, options, head):
    head.compare(change, **options)
    assert not head.reads


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.tanh().tanh(),
        lambda x: x * -1,
        lambda x: x * x,
        lambda x: x - x.detach() / 2,
        lambda x: torch.cat([x[..., 1:], x[..., :1]], -1),
        lambda x: torch.clamp(input=x, max=0.5),
        set_an_entry,
        change_the_source_later,
        change_the_data,
        double_the_gradient,
        Reversed.apply,
        lambda x: Reversed.apply((x / 2).tanh().transpose(0, 1)),
        lambda x: Reversed.apply(set_an_entry(x)),
        lambda x: Reversed.apply(x) + 3 * x,
    ],
)
def test_anything_else_runs_the_head_for_real(change, head):
    head.compare(change)
    assert len(head.reads) == 1


class ReversedInPlace(Reversed):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x


def change_through_a_view(x):
    x[..., 0].fill_(-3.0)
    return x


@pytest.mark.parametrize("prepare, function", [(change_through_a_view, Reversed), (lambda x: 2 * x, ReversedInPlace)])
def test_a_change_that_the_stand_in_cannot_follow_is_refused_with_a_way_out(prepare, function, head):
    with pytest.raises(TypeError, match=r"pass logits\[...\] there"):
        head.compare(lambda x: function.apply(prepare(x)))
    head.compare(lambda x: function.apply(prepare(x)[...]))


def test_real_logits_keep_their_gradient_through_a_function(head):
    head.compare(lambda x: Reversed.apply(DeferredLogits.of_real(x[...])))


def test_every_way_out_of_torch_gives_the_values(head):
    wanted, stored = linear(*head.tensors).detach(), io.BytesIO()
    torch.save(head.stand_in().detach(), stored)
    stored.seek(0)
    assert torch.equal(torch.load(stored), wanted) and torch.equal(copy.deepcopy(head.stand_in().detach()), wanted)
    assert head.stand_in().tolist() == wanted.tolist()
    assert (head.stand_in().detach().cpu().numpy() == wanted.cpu().numpy()).all()


def test_logits_are_not_made_from_a_weight_that_has_changed(head):
    logits = head.stand_in()
    with torch.no_grad():
        head.tensors[1].add_(1)
    for use in (logits.sum, lambda: logits.logprobs(head.labels)):
        with pytest.raises(RuntimeError, match="weight has changed in place"):
            use()


def test_a_teacher_is_laid_out_like_the_logits(head):
    def change(x):
        return 2 * (x / 3).tanh().transpose(0, 1)

    teacher, real = change(head.stand_in()).as_teacher(), linear(*head.tensors)
    out = head.stand_in().transpose(0, 1).logprobs(head.labels, teacher=teacher, backend="unfused")
    log_p, log_q = real.transpose(0, 1).log_softmax(-1), change(real).log_softmax(-1)
    torch.testing.assert_close(out.divergence, (log_p.exp() * (log_p - log_q)).sum(-1))


def test_two_softcaps_are_refused(head):
    with pytest.raises(ValueError, match="softcap=5.0 was passed, but the model caps its logits"):
        head.stand_in().tanh().logprobs(head.labels, softcap=5.0)


@pytest.mark.parametrize("scale", [np.float32(2), np.int64(2)])
def test_a_numpy_scale_comes_on_top_of_the_models(head, scale):
    head.compare(lambda x: x / 8, logit_scale=scale)


def test_a_fused_optimizers_step_counts_as_a_change(head):
    def step(parameter):
        parameter.grad = torch.ones_like(parameter)
        torch.optim.AdamW([parameter], fused=True).step()

    logits = head.stand_in()
    step(head.tensors[1].detach().clone().requires_grad_())  # another model's
    logits.logprobs(head.labels, backend="unfused")
    step(head.tensors[1])
    with pytest.raises(RuntimeError, match="weight has changed in place"):
        logits.sum()


@pytest.mark.gpu
def test_logits_that_were_sent_to_another_device_are_scored_there(head):
    wanted = head.stand_in().logprobs(head.labels).log_probs
    got = head.stand_in().to("cpu").logprobs(head.labels.cpu()).log_probs
    assert got.is_cpu and torch.equal(got, wanted.cpu()) and not head.reads
