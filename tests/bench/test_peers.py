"""The peers' own functions, as the suite calls them, compute what the fp64 reference does."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from logitless.bench._cases import CASES
from logitless.bench._measure import calls
from logitless.bench._measure.batch import make_batch
from logitless.bench._measure.peers import PEERS
from logitless.bench._measure.place import Place
from logitless.bench._measure.reference import Reference, errors
from logitless.bench._shapes import Shape

HEAD = Shape("head", 128, 128, 512)
WITH_TEACHER = Shape("with a teacher", 128, 128, 512, teacher_hidden=256)
# Without a GPU the others need a compiler or a process group, or cannot run at all.
NAMES = list(PEERS) if torch.cuda.is_available() else ["torch", "torch-chunked", "trl"]
CELLS = [
    (name, case)
    for name in NAMES
    for case in ("step", "cross-entropy", "reverse-kl", "forward-kl", "jsd")
    if PEERS[name].loader(CASES[case]) and "megatron" not in PEERS[name].packages  # whose process group would stay
]


@pytest.mark.parametrize(("name", "case_name"), CELLS)
def test_a_peer_agrees_with_fp64(name, case_name, device):
    case, place = CASES[case_name], Place(device)
    if obstacle := calls.obstacle(name, case, place):
        pytest.skip(obstacle.detail)
    if name == "torch-chunked" and torch.__version__ < "2.13":
        pytest.skip("needs torch 2.13")
    batch = make_batch(WITH_TEACHER if case.has_teacher else HEAD, case, place)
    results = calls.make_call(name, case, batch, place)()
    answer = Reference(batch, place).answer(entropy=PEERS[name].entropy, d_weight=True)
    found = errors({key: batch.sample(key, value) for key, value in results.items()}, answer)
    assert found.keys() == results.keys() >= {"d_hidden", "d_weight"}
    # Most peers round the logits to bf16. A wrong sign, scale or divergence is off by 0.5 or more.
    assert all(error < (0.05 if key.startswith("d_") else 0.15) for key, error in found.items()), found


@pytest.mark.parametrize(
    ("name", "matmuls"), [("jsd-one-pass", 5), ("tolerance-iteration", 5), ("transformers-lora", 2), ("megatron", 3)]
)
def test_the_floor_is_the_matmuls_that_the_result_needs(name, matmuls, device):
    case, place = CASES[CASES[name].floor], Place(device)
    shape = WITH_TEACHER if case.has_teacher else HEAD  # the teacher is twice as wide
    call = calls.make_call("floor", case, make_batch(shape, case, place), place)
    with FlopCounterMode(display=False) as counter:
        call()
    assert counter.get_total_flops() == CASES[name].flops(shape) == matmuls * 2 * 128 * 128 * 512
