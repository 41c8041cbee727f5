"""The verdicts on a cell of logitless: each of its figures beside the target for it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .._cases import CASES
from .._results import OURS, Cell, Run
from .._studies import MAIN, STUDIES


@dataclass(frozen=True)
class Verdict:
    """A figure beside its limit; either is None where there is none."""

    value: float | None
    limit: float | None

    @property
    def met(self) -> bool | None:
        return None if self.value is None or self.limit is None else self.value <= self.limit


def judged(run: Run) -> bool:
    """The targets are for one GPU."""
    return run.hardware.device == "cuda" and run.hardware.ranks == 1


def speed(run: Run, cell: Cell) -> Verdict:
    case, value = CASES[cell.case], cell.ratio
    if case.over:
        baseline = run.find(cell.shape, case.over, OURS)
        value = cell.ms / baseline.ms if cell.ms and baseline and baseline.ms else None
    limits = case.targets.ratio if cell.study == MAIN else STUDIES[cell.study].ratio_targets
    return Verdict(value, limits.get(cell.shape.name) if judged(run) else None)


def duration(run: Run, cell: Cell) -> Verdict:
    return Verdict(cell.ms, CASES[cell.case].targets.ms if judged(run) else None)


def memory(run: Run, cell: Cell) -> Verdict:
    return Verdict(cell.extra_mib, CASES[cell.case].targets.extra_mib(cell.shape) if judged(run) else None)


def error(run: Run, cell: Cell, *, gradients: bool) -> Verdict:
    """The worst of the cell's outputs, or of its gradients. One that misses its target is worse than any other."""
    targets = CASES[cell.case].targets
    gradient_limits = {"d_hidden": targets.d_hidden_error, "d_weight": targets.d_weight_error}
    found = [
        Verdict(
            math.inf if value is None else value,
            gradient_limits.get(name, targets.output_error) if judged(run) else None,
        )
        for name, value in cell.errors.items()
        if (name in gradient_limits) == gradients
    ]
    return max(found, key=lambda verdict: (verdict.met is False, verdict.value), default=Verdict(None, None))


def best_rival(run: Run, cell: Cell) -> Cell | None:
    """The fastest peer that does like work, or the one that the cell's study names."""
    case = CASES[cell.case]
    if cell.study == MAIN:
        peers = run.peers.items()
        names = [name for name, peer in peers if case.is_like_work(entropy=peer.entropy, full_logits=peer.full_logits)]
    else:
        names = [name for name in run.peers if name == STUDIES[cell.study].rival]
    rivals = [run.find(cell.shape, case.peer_case, name) for name in names]
    timed = [rival for rival in rivals if rival and rival.ratio]
    return min(timed, key=lambda rival: rival.ratio or 0.0, default=None)
