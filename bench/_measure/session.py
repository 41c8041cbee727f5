"""Fills in a plan's cells: compile, then for each heat memory and errors, then the timed rounds."""

from __future__ import annotations

import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from .._cases import CASES
from .._results import FLOOR, OURS, Cell, Failure
from .activations import Activations
from .batch import make_batch
from .calls import obstacle
from .peers import PEERS
from .place import Place
from .plan import Heat
from .reference import Reference, errors
from .runner import Isolated, Runner, attempt

Answers = dict[tuple[str, bool], dict[str, Tensor]]  # by case, and whether entropy has a gradient
_TRIES_FOR_ROOM = 4


@dataclass(frozen=True)
class Settings:
    seconds: float  # of a burst's timed part
    timeout: float  # for one request to a child process
    time_limit: float  # after which no heat is started
    isolate: bool
    activations: Path | None  # the file that every batch comes from; None for random data


class Session:
    def __init__(
        self, stages: list[list[Heat]], settings: Settings, place: Place, on_change: Callable[[], None]
    ) -> None:
        self._stages, self._settings, self._place, self._on_change = stages, settings, place, on_change
        self._cells = [cell for stage in stages for heat in stage for cell in heat.cells]
        self._runners: dict[str, Runner | Isolated] = {}
        self._activations = Activations.load(settings.activations) if settings.activations else None
        self._order = random.Random(0)  # the same on every rank
        self._began = time.monotonic()

    def run(self) -> None:
        for cell in self._cells:
            if failure := obstacle(cell.contender, CASES[cell.case], self._place):
                cell.status, cell.detail = failure.status, failure.detail
            elif self._settings.isolate and cell.contender != FLOOR:
                self._runners[_home(cell)] = self._isolated(cell)
            else:
                self._runners[_home(cell)] = Runner(cell.contender, self._place, self._settings.activations)
        self._on_change()
        try:
            for stage in self._stages:
                if self._settings.isolate and not self._late():
                    self._compile(stage)
                for heat in stage:
                    if not self._late():
                        self._run_heat(heat)
            self._progress("stopped by --time-limit" if _pending(self._cells) else "done", last=True)
        finally:
            with ThreadPoolExecutor(len(self._runners) + 1) as pool:
                list(pool.map(lambda runner: runner.close(), self._runners.values()))

    def _isolated(self, cell: Cell) -> Isolated:
        return Isolated(cell.contender, self._place, self._settings.timeout, self._settings.activations)

    def _late(self) -> bool:
        return any(self._place.gather(time.monotonic() - self._began > self._settings.time_limit))

    def _compile(self, stage: list[Heat]) -> None:
        """All children make their first calls at once. A call that fails here is tried again alone."""
        self._progress("compiling")
        queues: dict[str, list[Cell]] = {}
        for cell in _pending([cell for heat in stage for cell in heat.cells if cell.contender != FLOOR]):
            queues.setdefault(_home(cell), []).append(cell)
        pool = ThreadPoolExecutor(len(queues) + 1)
        try:
            for finished in as_completed(pool.submit(self._warm, cells) for cells in queues.values()):
                self._progress(f"compiling: {finished.result()} is ready")
        finally:
            pool.shutdown(wait=False)  # on Ctrl-C, go on to end the children that the threads wait for

    def _warm(self, cells: list[Cell]) -> str:
        home, peer = _home(cells[0]), PEERS.get(cells[0].contender)
        for cell in cells:
            # An eager peer would only crowd the others off the card: a few tokens start it up. With fewer
            # than these, a helper that it compiles for dynamic shapes would keep a plan that is slow on many.
            shape = cell.shape.with_tokens(min(512, cell.shape.tokens)) if peer and peer.eager else cell.shape
            for _ in range(_TRIES_FOR_ROOM):
                answer = None if self._late() else self._runners[home].ask("warm", shape, cell.case)
                if not isinstance(answer, Failure) or answer.status != "out of memory":
                    break
                time.sleep(1)
            if isinstance(answer, Failure) and answer.status == "crashed":
                cell.status, cell.detail = answer.status, answer.detail
        return home

    def _run_heat(self, heat: Heat) -> None:
        cells = _pending(heat.cells)
        if all(cell.contender == FLOOR for cell in cells):
            cells = []
            if heat.floor:
                heat.floor.status, heat.floor.detail = "not needed", "no contender could run"
        label = f"{heat.shape.name}, {heat.shape.tokens} tokens"
        if cells:
            self._progress(f"{label}: {', '.join(dict.fromkeys(cell.case for cell in cells))}")
            self._check(heat, cells)
        for _ in range(heat.rounds):
            self._order.shuffle(cells)
            for cell in cells:
                if cell.status == "ok":
                    self._time(heat, cell)
        self._on_change()

    def _check(self, heat: Heat, cells: list[Cell]) -> None:
        answers = attempt(lambda: self._answers(heat, cells), self._place)
        for cell in cells:
            check = self._runners[_home(cell)].ask("check", cell.shape, cell.case)
            if isinstance(check, Failure):
                cell.status, cell.detail = check.status, check.detail
            else:
                cell.status, cell.peak_mib, cell.extra_mib = "ok", check.peak_mib, check.extra_mib
                cell.work_kept = check.work_kept
                if isinstance(answers, Failure):
                    cell.detail = f"no fp64 answer: {answers.detail or answers.status}"
                elif cell.contender != FLOOR:
                    cell.errors = errors(check.sample, answers[_question(cell)])
            self._on_change()

    def _answers(self, heat: Heat, cells: list[Cell]) -> Answers:
        answers: Answers = {}
        for case, entropy in dict.fromkeys(_question(cell) for cell in cells if cell.contender != FLOOR):
            batch = make_batch(heat.shape, CASES[case], self._place, self._activations)
            answers[case, entropy] = Reference(batch, self._place).answer(entropy=entropy, d_weight=heat.rounds > 0)
        return answers

    def _time(self, heat: Heat, cell: Cell) -> None:
        if CASES[cell.case].cold:
            with closing(self._isolated(cell)) as new_process:
                ms = new_process.ask("time_first_call", cell.shape, cell.case)
        else:
            ms = self._runners[_home(cell)].ask("time", cell.shape, cell.case, self._settings.seconds)
        if isinstance(ms, Failure):
            cell.status, cell.detail = ms.status, ms.detail
        else:
            cell.times_ms.append(ms)
        for other in heat.cells:
            other.floor_ms = heat.floor.ms if heat.floor else None
        self._on_change()

    def _progress(self, doing: str, last: bool = False) -> None:
        if self._place.rank:
            return
        cells = [cell for cell in self._cells if _home(cell) in self._runners]
        done, total = len(cells) - len(_pending(cells)), len(cells)
        bar = "#" * (20 * done // max(1, total))
        line = f"[{bar:-<20}] {done}/{total} {time.monotonic() - self._began:4.0f} s  {doing}"
        if sys.stderr.isatty():
            print(f"\r{line[:79]:<79}", end="\n" if last else "", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)


def _home(cell: Cell) -> str:
    """The name of the runner that takes this cell."""
    case = CASES[cell.case]
    if cell.contender == OURS:  # each group needs kernels of its own, and their processes compile side by side
        return f"{OURS} ({case.group or 'studies'})"
    parts = {"shape": cell.shape.name, "study": cell.study}
    part = parts.get(PEERS[cell.contender].process_per) if cell.contender in PEERS else None
    return f"{cell.contender} ({part})" if part else cell.contender


def _pending(cells: list[Cell]) -> list[Cell]:
    return [cell for cell in cells if cell.status == "not run"]


def _question(cell: Cell) -> tuple[str, bool]:
    case, peer = CASES[cell.case], PEERS.get(cell.contender)
    return case.peer_case, case.entropy and (peer is None or peer.entropy)
