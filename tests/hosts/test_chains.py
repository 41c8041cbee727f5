"""Random programs give the same values and gradients on a stand-in as on real logits.

A program keeps a pool of tensors, which starts with the logits. Each step applies an operation to one of them, so
views, copies and changes in place meet in every order. A step that torch refuses on real logits is drawn again.
"""

import contextlib
import random
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import logitless
from logitless.ops.warn import warn_once
from tests.hosts.changes import Reversed, double_the_gradient, set_an_entry

VOCAB, CUT = 13, 11  # no number of tokens below equals either, so a size tells which dimension is the vocabulary


class Draw(random.Random):
    def __init__(self, seed, x):
        super().__init__(seed)
        self.generator, self.x = torch.Generator().manual_seed(seed), x
        self.axis = next((d for d, n in enumerate(x.shape) if n in (VOCAB, CUT)), x.ndim - 1)
        self.width = x.shape[self.axis]
        self.tokens = [n for d, n in enumerate(x.shape) if d != self.axis]

    def dim(self):
        return self.randrange(self.x.ndim) - self.choice([0, self.x.ndim])

    def token_dim(self):
        return self.choice([d for d in range(self.x.ndim) if d != self.axis])

    def vocabulary(self):
        return self.axis - self.choice([0, self.x.ndim])

    def rand(self, *shape):
        return torch.rand(shape, generator=self.generator).to(self.x.device)

    def ids(self, high, *shape):
        return torch.randint(high, shape, generator=self.generator).to(self.x.device)

    def picks(self, k):
        return self.ids(self.width, *self.tokens[: self.axis], k, *self.tokens[self.axis :])

    def labels(self):
        return self.ids(self.width, *self.tokens).masked_fill(self.rand(*self.tokens) < 0.3, -100)

    def scale(self):
        sizes = [1 if d == self.axis else self.choice([1, n]) for d, n in enumerate(self.x.shape)]
        return self.choice([0.7, 2, 0.5 + self.rand(), 0.5 + self.rand(*sizes), 0.5 + self.rand(*sizes)])

    def piece(self, pieces):
        return pieces[self.randrange(len(pieces))]

    def key(self):
        """Any mixture of indices, for the first few dimensions."""

        def part(n):
            start = self.randrange(n)
            options = [slice(None), slice(start, None), slice(None, -1), slice(None, None, 2), start, None]
            return self.choice([*options, self.ids(n, 2), [start, 0], self.rand(n) < 0.7, torch.tensor(start)])

        first = tuple(part(n) for n in self.x.shape[: self.randint(1, max(1, self.x.ndim - 1))])
        return self.choice([first, first, (*first, ...), (*first, slice(None)), (..., first[-1], slice(None))])


def cross_entropy(x, draw, function=F.cross_entropy):
    options = {"reduction": draw.choice(["mean", "sum", "none"])}
    smoothing = [{"label_smoothing": 0.2}] if function is F.cross_entropy else []
    options |= draw.choice([{}, {"weight": draw.rand(draw.width).to(x.dtype)}, *smoothing])
    return function(x.movedim(draw.axis, min(1, x.ndim - 1)), draw.labels(), **options)


def entropy(x, draw):
    dim = draw.axis
    if draw.random() < 0.5:
        return torch.logsumexp(x, dim) - (torch.softmax(x, dim) * x).sum(dim)
    log_p = F.log_softmax(x, dim=dim)
    return (-log_p * log_p.exp()).sum(dim, keepdim=True)


def without_gradient(operation):
    return lambda x, draw: torch.no_grad()(operation)(x, draw)


def with_a_changed_operand(x, draw):
    scale = 0.5 + draw.rand(*[1] * x.ndim)
    result = x * scale
    scale.zero_()
    return result


DERIVING = [
    *[lambda x, draw: x[draw.key()]] * 3,
    lambda x, draw: x[draw.rand(*x.shape[:-1]) < 0.6],
    lambda x, draw: x.index_select(dim := draw.token_dim(), draw.ids(x.shape[dim], 3)),
    lambda x, draw: x.narrow(draw.axis, 0, CUT),
    lambda x, draw: x.view(-1, x.size(-1)),
    lambda x, draw: torch.reshape(x, (2, -1, x.shape[-1])),
    lambda x, draw: x.flatten(0, -2),
    lambda x, draw: x.unsqueeze(draw.dim()),
    lambda x, draw: x.squeeze(),
    lambda x, draw: x.transpose(draw.dim(), draw.dim()),
    lambda x, draw: x.transpose(draw.token_dim(), draw.token_dim()).contiguous(),
    lambda x, draw: draw.piece(x.split(2, draw.token_dim())),
    lambda x, draw: draw.piece(torch.chunk(x, 2, dim=draw.token_dim())),
    lambda x, draw: draw.piece(list(x.movedim(draw.token_dim(), 0))),
    lambda x, draw: x.float(),
    lambda x, draw: x.to(x.device, torch.float64),
    lambda x, draw: x.clone(),
    lambda x, draw: x.detach(),
    lambda x, draw: draw.scale() * x,
    lambda x, draw: x / draw.scale(),
    with_a_changed_operand,
    *[lambda x, draw: x.div_(draw.scale())] * 2,
    lambda x, draw: x.mul_(draw.scale()),
    lambda x, draw: 3 * torch.tanh(x / 3),
    lambda x, draw: x.log_softmax(draw.vocabulary()),
    without_gradient(lambda x, draw: x / 2),
]
ASKING = [
    *[cross_entropy] * 3,
    lambda x, draw: cross_entropy(x.log_softmax(draw.axis), draw, F.nll_loss),
    lambda x, draw: x.gather(draw.vocabulary(), draw.picks(draw.choice([1, 3]))),
    lambda x, draw: torch.gather(x.log_softmax(draw.axis), dim=draw.axis, index=draw.picks(1)).mul_(2),
    lambda x, draw: x.softmax(draw.axis).gather(draw.axis, draw.picks(2)),
    lambda x, draw: x.logsumexp(draw.vocabulary(), keepdim=draw.random() < 0.5),
    lambda x, draw: x.argmax(draw.vocabulary()),
    lambda x, draw: tuple(x.max(draw.vocabulary(), keepdim=draw.random() < 0.5)),
    lambda x, draw: tuple(x.topk(draw.choice([1, 3]), dim=draw.vocabulary())),
    lambda x, draw: x.mean(),
    lambda x, draw: x.sum(draw.vocabulary()),
    entropy,
    without_gradient(entropy),
]
NOT_UNDERSTOOD = [
    lambda x, draw: x.square(),
    lambda x, draw: x.clamp(max=1) + draw.rand(*x.shape),
    lambda x, draw: x * -1,
    lambda x, draw: x * (1 + draw.rand(*x.shape)),
    lambda x, draw: x[...],
    lambda x, draw: x[..., 1:],
    lambda x, draw: x.add_(draw.rand(*x.shape)),
    lambda x, draw: x.log_softmax(draw.token_dim()),
    lambda x, draw: x.flatten(),
    lambda x, draw: torch.cat([x, x]),
    lambda x, draw: set_an_entry(x),
    lambda x, draw: x if x.grad_fn is None else double_the_gradient(x),  # without the look, torch crashes on some views
    lambda x, draw: Reversed.apply(x),
    without_gradient(lambda x, draw: x.mul_(2)),
]


def run(program, head, hidden, context):
    """The answers, and the gradients of a sum of them."""
    with context():
        pool, answers = [head(hidden)], []
    for operation, place, seed in program:
        x = pool[place % len(pool)]
        result = operation(x, Draw(seed, x))
        if operation in ASKING:
            answers += result if isinstance(result, tuple) else [result]
        else:
            pool.append(result)
    terms = [(x.nan_to_num() * Draw(i, x[None]).rand(*x.shape)).sum() for i, x in enumerate(answers) if x.requires_grad]
    inputs = [hidden, *head.parameters()]
    grads = torch.autograd.grad(sum(terms), inputs, materialize_grads=True) if terms else ()
    return answers, grads, [(x.shape, x.dtype) for x in pool]


def draw_program(seed, head, hidden, share_not_understood):
    rng, program = random.Random(seed), []
    while len(program) < 9:
        asks = len(program) >= 6 or rng.random() < 0.15
        operations = NOT_UNDERSTOOD if rng.random() < share_not_understood else ASKING if asks else DERIVING
        step = rng.choice(operations), rng.choice([-1, -1, rng.randrange(9)]), rng.randrange(2**31)
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            *_, described = run([*program, step], head, hidden, contextlib.nullcontext)
            if all(shape.numel() and len(shape) for shape, _ in described):
                program.append(step)
    return program


def compare(seed, share_not_understood, device):
    """Whether the program ran without logits."""
    torch.manual_seed(seed)
    head, hidden = torch.nn.Linear(8, VOCAB), (2 * torch.randn(2, 4, 8)).requires_grad_()
    program = draw_program(seed, head, hidden, share_not_understood)  # on a GPU a bad index would end the process
    head, hidden = head.to(device), hidden.detach().to(device).requires_grad_()
    wanted = run(program, head, hidden, contextlib.nullcontext)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn_once.cache_clear()
        for _ in range(2):  # the second step's first pass also computes what the first step asked for later
            try:
                got = run(program, head, hidden, partial(logitless.defer_logits, head, backend="unfused"))
            except (RuntimeError, TypeError) as error:
                if "logits[...]" in str(error) or "output[...]" in str(error):  # it names the way out
                    return None
                raise
            assert got[2] == wanted[2]
            torch.testing.assert_close(got[:2], wanted[:2], atol=1e-4, rtol=1e-4, equal_nan=True)
    return not any(issubclass(warning.category, logitless.FallbackWarning) for warning in caught)


@pytest.mark.parametrize("share_not_understood, least_fused", [(0, 0.7), (0.15, 0.05)])
@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 500), marks=pytest.mark.slow)], ids=str)
def test_random_programs(seeds, share_not_understood, least_fused, device):
    outcomes = []
    for seed in seeds:
        try:
            outcomes.append(compare(seed, share_not_understood, device))
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert outcomes.count(True) >= least_fused * len(seeds) and outcomes.count(None) <= 0.05 * len(seeds)
