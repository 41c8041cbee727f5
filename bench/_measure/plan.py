"""Which cells a run has, and in what order: those that the targets rest on come first."""

from __future__ import annotations

import itertools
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
    share_of_seconds: float = 1.0

    @property
    def floor(self) -> Cell | None:
        return next((cell for cell in self.cells if cell.contender == FLOOR), None)


def plan(
    shapes: Sequence[Shape], names: Sequence[str], contenders: Sequence[str], rounds: int, on_gpu: bool = True
) -> list[list[Heat]]:
    """Stages of heats, for the cases and studies in `names`. A stage compiles all it needs before it times anything."""
    planner = _Planner(names, contenders, rounds)
    heads = [shape for shape in shapes if not shape.teacher_hidden]
    main = [heat for shape in shapes for heat in planner.main_heats(shape, first=shape in heads[:1])]
    for study in (study for study in STUDIES.values() if study.name in names):
        for shape, cases in study.cases_by_shape(heads, on_gpu).items():
            if study.sizes or shape not in heads or not planner.has_chosen(cases):
                main += planner.study_heats(study, shape, [CASES[name] for name in cases])

    # No target rests on the peers' other cells, so each case of those is a later stage.
    rest = [[heat] for shape in shapes for heat in planner.unlike_heats(shape)]
    stages = [[heat for heat in stage if heat.cells] for stage in (main, *rest)]
    return [stage for stage in stages if stage]


class _Planner:
    def __init__(self, names: Sequence[str], contenders: Sequence[str], rounds: int) -> None:
        self._cases = [case for case in CASES.values() if case.name in names and case.name not in STUDIES]
        self._peers = {name: PEERS[name] for name in contenders if name != OURS}
        self._with_ours, self._rounds = OURS in contenders, rounds

    def has_chosen(self, cases: Sequence[str]) -> bool:
        return all(CASES[name] in self._cases for name in cases)

    def main_heats(self, shape: Shape, first: bool) -> Iterator[Heat]:
        """A case whose ratio is over another's brings that one, and runs at one shape only."""
        chosen = [case for case in self._cases if case.runs_on(shape) and (first or not case.over)]
        needed = {case.name for case in chosen} | {case.over for case in chosen}
        ours = [case for case in CASES.values() if case.name in needed]
        return self._heats(Study(MAIN), shape, ours, list(self._peer_pairs(shape, beside_ours=True)))

    def study_heats(self, study: Study, shape: Shape, ours: list[Case]) -> Iterator[Heat]:
        def takes_part(name: str, case: Case) -> bool:
            if study.plotted:
                return PEERS[name].entropy
            return name == case.stock if study.of_stock else name in case.rivals

        cases = [CASES[name] for name in dict.fromkeys(case.peer_case for case in ours)]
        theirs = [(case, name) for case in cases for name in self._peers if takes_part(name, case)]
        return self._heats(study, shape, ours, theirs)

    def unlike_heats(self, shape: Shape) -> Iterator[Heat]:
        for _, pairs in itertools.groupby(self._peer_pairs(shape, beside_ours=False), lambda pair: pair[0].name):
            yield from self._heats(Study(MAIN), shape, [], list(pairs))

    def _peer_pairs(self, shape: Shape, beside_ours: bool) -> Iterator[tuple[Case, str]]:
        """A peer of like work shares our rounds and our floor, since two floors can differ by more than we do."""
        chosen = [case for case in self._cases if case.runs_on(shape) and not case.over]
        for case in (CASES[name] for name in dict.fromkeys(case.peer_case for case in chosen)):
            ours = [own for own in chosen if own.peer_case == case.name]
            for name, peer in self._peers.items():
                is_like = any(own.is_like_work(entropy=peer.entropy, full_logits=peer.full_logits) for own in ours)
                if (is_like or case.name == case.floor or bool(case.rivals)) == beside_ours:
                    yield case, name

    def _heats(self, study: Study, shape: Shape, ours: list[Case], theirs: list[tuple[Case, str]]) -> Iterator[Heat]:
        """A heat for each floor. Cells that are not timed need none."""

        def cell(case: Case, contender: str) -> Cell:
            return Cell(study.name, shape, case.name, contender, case.scored(shape), case.flops(shape))

        rounds = self._rounds if study.rounds is None else study.rounds
        pairs = [(case, OURS) for case in ours if self._with_ours]
        pairs += [(case, name) for case, name in theirs if _can_run(name, case)]
        for floor in dict.fromkeys(case.floor if rounds else None for case, _ in pairs):
            cells = [cell(CASES[floor], FLOOR)] if floor else []
            cells += [cell(case, name) for case, name in pairs if case.floor == floor or not rounds]
            yield Heat(shape, cells, rounds, study.share_of_seconds)


def _can_run(peer: str, case: Case) -> bool:
    return peer in case.rivals if case.rivals else PEERS[peer].loader(case) is not None
