"""Which cells a run has, and in what order: those that the targets rest on come first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .._cases import CASES, Case
from .._results import FLOOR, OURS, Cell
from .._shapes import Shape
from .._studies import MAIN, STUDIES, Study
from .peers import PEERS


@dataclass(frozen=True)
class Heat:
    """Cells of one shape that share a floor, and take turns in each round."""

    shape: Shape
    cells: list[Cell]
    rounds: int  # 0: memory and errors only

    @property
    def floor(self) -> Cell | None:
        return next((cell for cell in self.cells if cell.contender == FLOOR), None)


def plan(shapes: Sequence[Shape], names: Sequence[str], contenders: Sequence[str], rounds: int) -> list[list[Heat]]:
    """Stages of heats, for the cases and studies in `names`. A stage compiles all it needs before it times anything."""
    planner = _Planner(names, contenders, rounds)
    heads = [shape for shape in shapes if not shape.teacher_hidden]
    main = [heat for shape in shapes for heat in planner.main_heats(shape, first=shape in heads[:1])]
    for study in (study for study in STUDIES.values() if study.name in names):
        for shape in heads:
            if shape == heads[0] or shape.name in study.also_at:
                main += planner.study_heats(study, shape)

    # No target rests on the peers' other cells, so each case of those is a later stage.
    rest = [[planner.unlike_heat(shape, case)] for shape in shapes for case in planner.peer_cases(shape)]
    stages = [[heat for heat in stage if heat.cells] for stage in (main, *rest)]
    return [stage for stage in stages if stage]


class _Planner:
    def __init__(self, names: Sequence[str], contenders: Sequence[str], rounds: int) -> None:
        self._cases = [case for case in CASES.values() if case.group and case.name in names]
        self._peers = {name: PEERS[name] for name in contenders if name != OURS}
        self._with_ours, self._rounds = OURS in contenders, rounds

    def peer_cases(self, shape: Shape) -> list[Case]:
        names = (case.peer_case for case in self._cases if case.runs_on(shape) and not case.over)
        return [CASES[name] for name in dict.fromkeys(names)]

    def main_heats(self, shape: Shape, first: bool) -> Iterator[Heat]:
        """A heat for each floor. A case whose ratio is over another's brings that one, and runs at one shape only."""
        chosen = [case for case in self._cases if case.runs_on(shape) and (first or not case.over)]
        needed = {case.name for case in chosen} | {case.over for case in chosen}
        cases = [case for case in CASES.values() if case.name in needed]
        for floor in dict.fromkeys(case.floor for case in cases):
            ours = [case for case in cases if case.floor == floor]
            theirs = [pair for pair in self._peer_pairs(shape, beside_ours=True) if pair[0].floor == floor]
            yield self._heat(MAIN, shape, self._rounds, ours, theirs)

    def study_heats(self, study: Study, shape: Shape) -> Iterator[Heat]:
        ours = [CASES[name] for name in study.cases]
        peers = [name for name, peer in self._peers.items() if name == study.rival or (study.plotted and peer.entropy)]
        theirs = [(CASES[case], name) for case in dict.fromkeys(case.peer_case for case in ours) for name in peers]
        rounds = self._rounds if study.rounds is None else study.rounds
        in_main_heats = shape.tokens if all(case in self._cases for case in ours) else None
        for tokens in study.tokens(shape.tokens):
            if tokens not in (0, in_main_heats):
                yield self._heat(study.name, shape.with_tokens(tokens), rounds, ours, theirs)

    def unlike_heat(self, shape: Shape, case: Case) -> Heat:
        theirs = [pair for pair in self._peer_pairs(shape, beside_ours=False) if pair[0] is case]
        return self._heat(MAIN, shape, self._rounds, [], theirs)

    def _peer_pairs(self, shape: Shape, beside_ours: bool) -> Iterator[tuple[Case, str]]:
        """A peer of like work shares our rounds and our floor, since two floors can differ by more than we do."""
        for case in self.peer_cases(shape):
            ours = [own for own in self._cases if own.peer_case == case.name]
            for name, peer in self._peers.items():
                is_like = any(own.is_like_work(entropy=peer.entropy, full_logits=peer.full_logits) for own in ours)
                if (is_like or case.name == case.floor) == beside_ours:
                    yield case, name

    def _heat(self, study: str, shape: Shape, rounds: int, ours: list[Case], theirs: list[tuple[Case, str]]) -> Heat:
        def cell(case: Case, contender: str) -> Cell:
            return Cell(study, shape, case.name, contender, case.scored(shape), case.flops(shape))

        cells = [cell(case, OURS) for case in ours if self._with_ours]
        cells += [cell(case, name) for case, name in theirs if PEERS[name].loader(case)]
        if cells and rounds and (floor := CASES[cells[0].case].floor):
            cells.insert(0, cell(CASES[floor], FLOOR))
        return Heat(shape, cells, rounds)
