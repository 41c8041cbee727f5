"""The suite's cells under pytest-benchmark: `pytest bench -k 'A-step and logitless'`."""

from __future__ import annotations

from typing import Any

import pytest
import torch

from logitless.bench._cases import CASES
from logitless.bench._measure.batch import make_batch
from logitless.bench._measure.calls import make_call, obstacle
from logitless.bench._measure.peers import PEERS
from logitless.bench._measure.place import Place
from logitless.bench._measure.plan import plan
from logitless.bench._measure.runner import attempt
from logitless.bench._measure.timing import MIB, burst, peak_bytes
from logitless.bench._results import OURS, Cell, Failure
from logitless.bench._shapes import CPU_SHAPES, GPU_SHAPES
from logitless.bench._studies import MAIN

pytest.importorskip("pytest_benchmark")


def _cells() -> dict[str, Cell]:
    shapes = GPU_SHAPES if torch.cuda.is_available() else CPU_SHAPES
    stages = plan(shapes, [*(name for name, case in CASES.items() if case.group), "small"], [OURS, *PEERS], rounds=1)
    cells = [cell for stage in stages for heat in stage for cell in heat.cells]
    return {f"{_group(cell)}-{cell.contender}": cell for cell in cells}


def _group(cell: Cell) -> str:
    return f"{cell.shape.name}-{cell.case}" + (f"-{cell.shape.tokens}" if cell.study != MAIN else "")


CELLS = _cells()


@pytest.fixture(scope="session")
def place() -> Place:
    return Place.find()


@pytest.mark.parametrize("name", CELLS)
def test_speed(benchmark: Any, place: Place, name: str) -> None:
    cell = CELLS[name]
    case = CASES[cell.case]

    def measure() -> None:
        call = make_call(cell.contender, case, make_batch(cell.shape, case, place), place)

        def finished_call() -> None:
            call()
            if place.on_gpu:
                torch.cuda.synchronize()

        call()
        results, peak = peak_bytes(call, place)
        if not all(value.isfinite().all() for value in results.values()):
            raise ArithmeticError("a result is not finite")
        del results
        benchmark.group = _group(cell)
        benchmark.extra_info.update(peak_mib=peak / MIB, flops=cell.flops, scored_tokens=cell.scored_tokens)
        ms = burst(call, 0.2, place)  # brings the card to its steady clocks
        benchmark.pedantic(finished_call, rounds=5, iterations=max(1, round(100 / ms)))

    failure = obstacle(cell.contender, case, place) or attempt(measure, place)
    if isinstance(failure, Failure):
        report = pytest.fail if cell.contender == OURS else pytest.skip
        report(f"{cell.contender}: {failure.status} {failure.detail}")
