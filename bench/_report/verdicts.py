"""The verdicts on a cell of logitless: each of its figures beside the target for it."""

from __future__ import annotations

from dataclasses import dataclass

from .._cases import CASES, MAIN, STUDIES
from .._measure.timing import MIB
from .._results import OURS, Cell, Run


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


def memory(run: Run, cell: Cell) -> Verdict:
    hidden_size = cell.shape.tokens * cell.shape.hidden / MIB
    if CASES[cell.case].one_pass:  # with an fp32 dW, since the suite's weight has no main_grad
        limit = 1280 + 6 * hidden_size + 4 * cell.shape.vocab * cell.shape.hidden / MIB
    elif CASES[cell.case].backward:
        limit = 320 + 6 * hidden_size
    else:
        limit = 64 + 2 * hidden_size
    return Verdict(cell.extra_mib, limit if judged(run) else None)


def error(run: Run, cell: Cell, *, gradients: bool) -> Verdict:
    """The worst of the cell's outputs, or of its gradients."""
    found = [value for name, value in cell.errors.items() if name.startswith("d_") == gradients]
    worst = max((float("inf") if value is None else value for value in found), default=None)
    targets = CASES[cell.case].targets
    limit = targets.gradient_error if gradients else targets.output_error
    return Verdict(worst, limit if judged(run) else None)


def best_rival(run: Run, cell: Cell) -> Cell | None:
    """The fastest peer that does like work: it has entropy, and no full logits where we pay to avoid them."""
    case = CASES[cell.case]
    rivals = [
        run.find(cell.shape, case.peer_case, name)
        for name, peer in run.peers.items()
        if peer.entropy and not (peer.full_logits and case.recomputes_logits)
    ]
    timed = [rival for rival in rivals if rival and rival.ratio]
    return min(timed, key=lambda rival: rival.ratio or 0.0, default=None)
