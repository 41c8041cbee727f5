"""Shows which entries of the logit gradient `skip_mass` left out, through the public gradients alone."""

import torch
import torch.distributed as dist

import logitless
from tests.support.cases import DEVICE, relative_error, run
from tests.support.oracle import oracle

BAND = 256  # vocabulary rows, for a vocabulary of up to 16384


def peaked_logits(n, v, seed=0):
    """Logits, and labels drawn from them. As in a trained model, the first band is warm, and now and then another."""
    generator = torch.Generator().manual_seed(seed)
    bands = -(-v // BAND)
    cold = -5 - 9 * torch.rand(n, bands, generator=generator)
    level = torch.where(torch.rand(n, bands, generator=generator) < 0.1, -1.0, cold)
    level[:, 0] = 0
    logits = level.repeat_interleave(BAND, 1)[:, :v] + torch.randn(n, v, generator=generator)
    return logits.to(DEVICE), logits.softmax(1).multinomial(1, generator=generator)[:, 0].to(DEVICE)


def from_logit_rows(logits, h=None):
    """One-hot hidden states, and the weight that gives these logits. dW is then the logit gradient, transposed."""
    hidden = torch.eye(len(logits), h or len(logits), device=DEVICE)
    return hidden, logits.T @ hidden


def _mass_off_the_label(logits, labels, temperature):
    """Each row's share of 1 − p[label]."""
    return (logits.double() / temperature).scatter(1, labels[:, None], -torch.inf).softmax(1)


def assert_bounded(logits, labels, loss, skip_mass, backend, group=None, h=None, **options):
    """Each entry of the logit gradient is the oracle's or 0, and the zeros are within the bound. Returns those."""
    hidden, weight = from_logit_rows(logits, h)
    _, (_, want) = run(oracle, hidden, weight, labels, loss, **options)
    ours = {"skip_mass": skip_mass, "backend": backend, "group": group}
    shard = weight if group is None else weight.chunk(dist.get_world_size(group))[dist.get_rank(group)]
    _, (d_hidden, got) = run(logitless.linear_logprobs, hidden, shard, labels, loss, **ours, **options)
    if group is not None:
        shards = [torch.empty_like(got) for _ in range(dist.get_world_size(group))]
        dist.all_gather(shards, got, group)
        got = torch.cat(shards)
    got, want = got.T[: len(logits)].double(), want.T[: len(logits)]

    skipped = (got == 0) & (want.abs() > 1e-30)
    assert not skipped.gather(1, labels[:, None]).any()
    teacher = options.get("teacher")
    for head in [logits] if teacher is None else [logits, teacher.weight.T]:
        mass = _mass_off_the_label(head, labels, options.get("temperature", 1.0))
        assert (mass * skipped).sum(1).max() <= skip_mass
    # The oracle's own 1 − p has an error of 1e-16.
    for got_row, want_row in zip(got, want.masked_fill(skipped, 0), strict=True):
        assert (got_row - want_row).norm() <= 1e-4 * want_row.norm() + 1e-14
    assert relative_error(d_hidden, got @ weight.double()) <= 2e-5
    return skipped
