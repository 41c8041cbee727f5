"""A `LogProbs` or a `Teacher` that was stored with an earlier release opens whole."""

import io
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map

from logitless import LogProbs, Teacher, linear_logprobs
from tests.support.cases import assert_same_bits, make, make_teacher

RELEASED = Path(__file__).parent / "data" / "log_probs_5cf4b3f.pt"


def load(file, weights_only):
    with torch.serialization.safe_globals([LogProbs, Teacher]):
        return torch.load(file, weights_only=weights_only)


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_file_of_the_first_release(weights_only):
    fields = [-0.5, -2.0], [1.0, 0.25], [0.5, 0.75], [[-1.0], [-3.0]], [[7], [9]], [[-0.25], [-0.125]]
    stored = load(RELEASED, weights_only)
    assert_same_bits([stored, tree_map(torch.clone, stored)], [LogProbs(*map(torch.tensor, fields))] * 2)


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_released_teacher(weights_only):
    stored = load(RELEASED.with_name("teacher_429582f.pt"), weights_only)
    logits = 30 * torch.tanh(0.5 * torch.tensor([0.5, 0.5, -2.0]) / 30)
    out = linear_logprobs(torch.ones(1, 4), torch.ones(3, 4), torch.tensor([2]), teacher=stored, backend="unfused")
    assert out.teacher_log_probs.item() == pytest.approx(logits.log_softmax(0)[2].item())


def test_a_file_of_today():
    out, file = linear_logprobs(*make(), teacher=make_teacher(), logsumexp=True, backend="unfused"), io.BytesIO()
    torch.save(out, file)
    file.seek(0)
    assert_same_bits(load(file, weights_only=True), out)
