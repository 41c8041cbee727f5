"""The targets that logitless is held to, and the verdict on each of its cells."""

from __future__ import annotations

from dataclasses import dataclass

from ._cases import CASES, SHAPES
from ._measure import MIB
from ._results import OURS, Cell, Run

# Time over the floor's, at shapes A, B, C, D and E.
RATIO = {
    "forward": (1.00, 1.00, 1.03, 1.03, 1.00),
    "step": (1.36, 1.36, 1.42, 1.36, 1.36),
    "one-pass": (1.05, 1.05, 1.15, 1.05, 1.05),
    "masked": (0.72, 0.72, 0.76, 0.72, 0.72),
    "zero-grad": (0.88, 0.88, 0.92, 0.88, 0.88),
    "frozen": (1.03, 1.03, 1.10, 1.03, 1.03),
}
SMALL_RATIO = 1.15  # forward on a few tokens, at A's head
# Time over the plain forward's, at A.
OPTION_COST = {
    "temperature": 1.01,
    "sum-p-squared": 1.03,
    "score-ids": 1.08,
    "top-1": 1.05,
    "top-64": 1.35,
    "support-ids": 0.25,  # stands for "no vocabulary matmul at all"
    "logit-dtype": 1.03,
}
OUTPUT_ERROR, GRADIENT_ERROR, ONE_PASS_GRADIENT_ERROR = 2e-4, 3e-3, 4e-3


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
    return run.hardware["device"] == "cuda" and run.hardware["ranks"] == 1


def speed(run: Run, cell: Cell) -> Verdict:
    names = [shape.name for shape in SHAPES]
    value, limit = cell.ratio, None
    if CASES[cell.case].option:
        plain = run.find(cell.shape, "forward", OURS)
        value = cell.ms / plain.ms if cell.ms and plain and plain.ms else None
        limit = OPTION_COST[cell.case] if cell.shape.name == "A" else None
    elif cell.study == "small" and cell.shape.name == "A":
        limit = SMALL_RATIO
    elif cell.study == "main" and cell.shape.name in names:
        limit = RATIO[cell.case][names.index(cell.shape.name)]
    return Verdict(value, limit if judged(run) else None)


def memory(run: Run, cell: Cell) -> Verdict:
    hidden_size = cell.shape.tokens * cell.shape.hidden / MIB
    if cell.case == "one-pass":  # with an fp32 dW, since the suite's weight has no main_grad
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
    limit = OUTPUT_ERROR
    if gradients:
        limit = ONE_PASS_GRADIENT_ERROR if cell.case == "one-pass" else GRADIENT_ERROR
    rounded_on_request = cell.case == "logit-dtype"
    return Verdict(worst, limit if judged(run) and not rounded_on_request else None)


def best_rival(run: Run, cell: Cell) -> Cell | None:
    """The fastest peer that does like work: it has entropy, and against four matmuls no full logits."""
    any_memory = cell.case in ("forward", "one-pass")
    case = "step" if cell.case == "one-pass" else cell.case
    rivals = [
        run.find(cell.shape, case, name)
        for name, peer in run.peers.items()
        if peer.entropy and (any_memory or not peer.full_logits)
    ]
    timed = [rival for rival in rivals if rival and rival.ratio]
    return min(timed, key=lambda rival: rival.ratio or 0.0, default=None)
