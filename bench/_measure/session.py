"""Fills in a plan's cells: compile, then for each heat memory and errors, then the timed rounds."""

from __future__ import annotations

import os
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from .._cases import CASES
from .._results import FLOOR, OURS, Cell, Failure
from .._shapes import Shape
from .activations import Activations
from .batch import make_batch
from .calls import obstacle
from .interfaces import INTERFACES
from .peers import PEERS
from .place import Place
from .plan import Heat
from .reference import Reference, errors
from .runner import Isolated, Runner, attempt

Answer = dict[str, Tensor]
_TRIES_FOR_ROOM = 10
_OUR_PROCESSES = 8


@dataclass(frozen=True)
class Settings:
    seconds: float  # of a burst's timed part
    timeout: float  # for one request to a child process
    time_limit: float  # after which no heat is started
    isolate: bool
    activations: Path | None  # the file that every real batch comes from


class Session:
    def __init__(self, stages: list[list[Heat]], settings: Settings, place: Place, save: Callable[[], None]) -> None:
        self._stages, self._settings, self._place, self._save = stages, settings, place, save
        self._heats = [heat for stage in stages for heat in stage]
        self._runners: dict[int, Runner | Isolated] = {}  # by the id of a cell
        self._answers: dict[tuple[Shape, str, bool, bool], Answer] = {}
        self._activations = Activations.load(settings.activations) if settings.activations else None
        self._order = random.Random(0)  # the same on every rank
        self._began, self._turns_done, self._turns_seconds = time.monotonic(), 0, 0.0

    def run(self) -> None:
        cells = [cell for heat in self._heats for cell in heat.cells]
        for cell in cells:
            if failure := obstacle(cell.contender, CASES[cell.case], self._place):
                cell.status, cell.detail = failure.status, failure.detail
        for heat in self._heats:
            if heat.floor and _pending(heat.cells) == [heat.floor]:
                heat.floor.status, heat.floor.detail = "not needed", "no contender could run"
        for contender in dict.fromkeys(cell.contender for cell in _pending(cells)):
            self._assign(contender, [cell for cell in _pending(cells) if cell.contender == contender])
        self._turns = sum(len(_pending(heat.cells)) * (1 + heat.rounds) for heat in self._heats)
        self._save()
        try:
            for stage in self._stages:
                if self._settings.isolate and not self._late():
                    self._compile(stage)
                for heat in stage:
                    if _pending(heat.cells) and not self._late():
                        self._run_heat(heat)
                        self._save()
            self._progress("stopped by --time-limit" if _pending(cells) else "done", last=True)
        finally:
            self._save()
            with ThreadPoolExecutor(len(self._runners) + 1) as pool:
                list(pool.map(lambda runner: runner.close(), set(self._runners.values())))

    def _assign(self, contender: str, cells: list[Cell]) -> None:
        """Deals the cells to processes, which compile side by side. Neighbours need the same imports."""
        if contender == FLOOR or not self._settings.isolate:
            runners: list[Runner | Isolated] = [Runner(contender, self._place, self._activations)]
        else:
            most = _OUR_PROCESSES if contender == OURS else PEERS[contender].processes
            count = max(1, min(most, len(cells), (os.cpu_count() or 1) // 2 * self._place.on_gpu))
            runners = [self._isolated(contender) for _ in range(count)]
        cells.sort(key=lambda cell: (CASES[cell.case].interface, cell.case))
        slots = [
            cell for cell in cells for _ in range(1 if _is_eager(cell) else 4)
        ]  # a cell that compiles takes longer
        for index, cell in enumerate(slots):
            self._runners.setdefault(id(cell), runners[index * len(runners) // len(slots)])

    def _isolated(self, contender: str) -> Isolated:
        return Isolated(contender, self._place, self._settings.timeout, self._settings.activations)

    def _late(self) -> bool:
        return any(self._place.gather(time.monotonic() - self._began > self._settings.time_limit))

    def _compile(self, stage: list[Heat]) -> None:
        """All children make their first calls at once, and this process finds the fp64 answers meanwhile."""
        self._progress("compiling")
        work = [(heat, cell) for heat in stage for cell in _pending(heat.cells) if cell.contender != FLOOR]
        self._order.shuffle(work)  # so that one process finds in Triton's cache what another has compiled
        queues: dict[Runner | Isolated, list[Cell]] = {}
        for _, cell in work:
            queues.setdefault(self._runners[id(cell)], []).append(cell)
        pool = ThreadPoolExecutor(len(queues) + 1)
        try:
            warming = {pool.submit(self._warm, cells): cells[0] for cells in queues.values()}
            for heat, cell in sorted(work, key=lambda pair: pair[0].shape.hidden):  # a real head is widened once
                self._answer(heat, cell)
            for count, finished in enumerate(as_completed(warming), 1):
                finished.result()
                cell = warming[finished]
                self._progress(f"compiling, {count} of {len(warming)} ready: {cell.contender} for {cell.case}")
        finally:
            pool.shutdown(wait=False)  # on Ctrl-C, go on to end the children that the threads wait for

    def _warm(self, cells: list[Cell]) -> None:
        """A call that fails here is tried again alone."""
        for cell in cells:
            # An eager peer would only crowd the others off the card: a few tokens start it up. With fewer
            # than these, a helper that it compiles for dynamic shapes would keep a plan that is slow on many.
            shape = cell.shape.with_tokens(min(512, cell.shape.tokens)) if _is_eager(cell) else cell.shape
            for _ in range(_TRIES_FOR_ROOM):
                answer = None if self._late() else self._runners[id(cell)].ask("warm", shape, cell.case)
                if not isinstance(answer, Failure) or answer.status != "out of memory":
                    break
                time.sleep(1)
            if isinstance(answer, Failure) and answer.status == "crashed":
                cell.status, cell.detail = answer.status, answer.detail

    def _run_heat(self, heat: Heat) -> None:
        cells, began = _pending(heat.cells), time.monotonic()
        names = ", ".join(dict.fromkeys(cell.case for cell in cells if cell.contender != FLOOR))
        self._progress(f"{heat.shape.name}, {heat.shape.tokens} tokens: {names}")
        for cell in cells:
            self._check(heat, cell)
        for _ in range(heat.rounds):
            self._order.shuffle(cells)
            for cell in cells:
                if cell.status == "ok":
                    self._time(heat, cell)
        self._turns_done += len(cells) * (1 + heat.rounds)
        self._turns_seconds += time.monotonic() - began
        for cell in cells:
            if CASES[cell.case].largest_batch and cell.status == "ok" and self._place.on_gpu and not self._late():
                self._save()
                self._progress(f"the largest batch of {cell.contender} in {cell.case}")
                cell.most_tokens = self._also(cell, "most_tokens")

    def _also(self, cell: Cell, request: str) -> Any:
        """A further figure, or None. Its failure leaves the cell its other figures."""
        found = self._runners[id(cell)].ask(request, cell.shape, cell.case)
        if isinstance(found, Failure):
            cell.detail = f"no {request}: {found.detail or found.status}"
            return None
        return found

    def _check(self, heat: Heat, cell: Cell) -> None:
        check = self._runners[id(cell)].ask("check", cell.shape, cell.case)
        if isinstance(check, Failure):
            cell.status, cell.detail = check.status, check.detail
            return
        cell.status, cell.peak_mib, cell.extra_mib = "ok", check.peak_mib, check.extra_mib
        if cell.contender == OURS and (CASES[cell.case].skip_mass or CASES[cell.case].tolerance):
            cell.work_kept, cell.tiles_redone = self._also(cell, "shares") or (None, None)
        answer = {} if cell.contender == FLOOR else self._answer(heat, cell)
        found = answer if isinstance(answer, Failure) else attempt(lambda: errors(check.sample, answer), self._place)
        if isinstance(found, Failure):
            cell.detail = f"not compared with fp64: {found.detail or found.status}"
        else:
            cell.errors = found

    def _answer(self, heat: Heat, cell: Cell) -> Answer | Failure:
        case, peer = CASES[CASES[cell.case].peer_case], PEERS.get(cell.contender)
        entropy, d_weight = case.entropy and (peer is None or peer.entropy), heat.rounds > 0 and not case.layers

        def find() -> Answer:
            batch = make_batch(heat.shape, case, self._place, self._activations)
            return Reference(batch, self._place).answer(entropy=entropy, d_weight=d_weight)

        question = heat.shape, case.name, entropy, d_weight
        answer = self._answers.get(question) or attempt(find, self._place)
        if not isinstance(answer, Failure):
            self._answers[question] = answer
        return answer

    def _time(self, heat: Heat, cell: Cell) -> None:
        if CASES[cell.case].cold:
            with closing(self._isolated(cell.contender)) as new_process:
                ms = new_process.ask("time_first_call", cell.shape, cell.case)
        else:
            seconds = self._settings.seconds * heat.share_of_seconds
            ms = self._runners[id(cell)].ask("time", cell.shape, cell.case, seconds)
        if isinstance(ms, Failure):
            cell.status, cell.detail = ms.status, ms.detail
        else:
            cell.times_ms.append(ms)
        for other in heat.cells:
            other.floor_ms = heat.floor.ms if heat.floor else None

    def _progress(self, doing: str, last: bool = False) -> None:
        if self._place.rank:
            return
        done = self._turns_done / max(1, self._turns)
        left = f", about {self._turns_seconds * (1 / done - 1):.0f} s left" if 0 < done < 1 else ""
        line = f"[{'#' * int(20 * done):-<20}] {time.monotonic() - self._began:4.0f} s{left}: {doing}"
        if sys.stderr.isatty():
            print(f"\r{line[:79]:<79}", end="\n" if last else "", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)


def _pending(cells: list[Cell]) -> list[Cell]:
    return [cell for cell in cells if cell.status == "not run"]


def _is_eager(cell: Cell) -> bool:
    peer, trainer = PEERS.get(cell.contender), INTERFACES.get(CASES[cell.case].interface)
    return bool(peer and peer.eager and not (trainer and trainer.compiles_each_shape))
