"""The verdicts on a cell of logitless: each of its figures beside the target for it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .._cases import CASES
from .._results import OURS, Cell, Run
from .._studies import STUDIES

NOISE = 1.03  # two runs differ by more, so a time this close to its target has met it


@dataclass(frozen=True)
class Verdict:
    """A figure beside its limit; either is None where there is none."""

    value: float | None
    limit: float | None
    slack: float = 1.0

    @property
    def met(self) -> bool | None:
        return None if self.value is None or self.limit is None else self.value <= self.limit * self.slack


def judged(run: Run) -> bool:
    """The targets are for one GPU."""
    return run.hardware.device == "cuda" and run.hardware.ranks == 1


def _over(cell: Cell, other: Cell | None) -> float | None:
    """By the ratios where both have one, since the two may be from runs whose floors differ."""
    if other and cell.ratio and other.ratio:
        return cell.ratio / other.ratio
    return cell.ms / other.ms if other and cell.ms and other.ms else None


def speed(run: Run, cell: Cell) -> Verdict:
    case, study = CASES[cell.case], STUDIES.get(cell.study)
    value = _over(cell, run.find(cell.shape, case.over, OURS)) if case.over else cell.ratio
    limits = study.ratio_targets if study and not study.sizes else case.targets.ratio
    return Verdict(value, limits.get(cell.shape.name) if judged(run) else None, NOISE)


def lead(run: Run, cell: Cell) -> tuple[Cell | None, Verdict]:
    """The peer that the cell is held against, and the cell's time over that peer's."""
    case, study = CASES[cell.case], STUDIES.get(cell.study)
    if case.rivals or (study and study.of_stock):
        rival = run.find(cell.shape, case.peer_case, case.stock, cell.study)
        limit, slack = (study and study.of_stock) or case.targets.of_stock.get(cell.shape.name), NOISE
    else:
        rival, limit, slack = _best_like_peer(run, cell), 1.0, 1.0
    return rival, Verdict(_over(cell, rival), limit if judged(run) else None, slack)


def duration(run: Run, cell: Cell) -> Verdict:
    return Verdict(cell.ms, CASES[cell.case].targets.ms if judged(run) else None)


def memory(run: Run, cell: Cell) -> Verdict:
    return Verdict(cell.extra_mib, CASES[cell.case].targets.extra_mib(cell.shape) if judged(run) else None)


def error(run: Run, cell: Cell, *, gradients: bool) -> Verdict:
    """The worst of the cell's outputs, or of its gradients. One that misses its target is worse than any other."""
    case = CASES[cell.case]
    targets = case.targets
    gradient_limits = {"d_hidden": targets.d_hidden_error, "d_weight": targets.d_weight_error}
    limits = gradient_limits | ({"entropy": None} if case.tolerance else {})  # tolerance bounds the log-probs only
    found = [
        Verdict(math.inf if value is None else value, limits.get(name, targets.output_error) if judged(run) else None)
        for name, value in cell.errors.items()
        if (name in gradient_limits) == gradients
    ]
    return max(found, key=lambda verdict: (verdict.met is False, verdict.value), default=Verdict(None, None))


def _best_like_peer(run: Run, cell: Cell) -> Cell | None:
    case, peers = CASES[cell.case], run.peers.items()
    names = [name for name, peer in peers if case.is_like_work(entropy=peer.entropy, full_logits=peer.full_logits)]
    rivals = [run.find(cell.shape, case.peer_case, name, cell.study) for name in names]
    return min((rival for rival in rivals if rival and rival.ratio), key=lambda rival: rival.ratio or 0.0, default=None)
