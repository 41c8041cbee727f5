"""Which cells a run has, and in what order: those that the targets rest on come first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .._cases import CASES, MAIN, STUDIES, Case
from .._results import FLOOR, OURS, Cell
from .._shapes import Shape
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
    first, peers = shapes[0], [name for name in contenders if name != OURS]
    with_entropy = [name for name in peers if PEERS[name].entropy]

    def heat(
        study: str,
        shape: Shape,
        ours: Sequence[Case],
        theirs: Iterable[str],
        among: Sequence[str],
        rounds: int = rounds,
    ) -> Heat:
        entries = [(case, OURS) for case in ours if OURS in contenders]
        entries += [(CASES[name], peer) for name in dict.fromkeys(theirs) for peer in among]
        if entries and rounds:
            case, _ = entries[0]
            entries.insert(0, (CASES[case.floor], FLOOR))
        cells = [Cell(study, shape, case.name, name, case.scored(shape), case.flops(shape)) for case, name in entries]
        return Heat(shape, cells, rounds)

    chosen = [case for case in CASES.values() if case.name in names]
    baselines = {case.over for case in chosen}
    shared = [case for case in chosen if not case.over]
    at_first = [case for case in CASES.values() if case.name in names or case.name in baselines]
    main = []
    for shape in shapes:
        cases = at_first if shape == first else shared
        for floor in dict.fromkeys(case.floor for case in cases):
            ours = [case for case in cases if case.floor == floor]
            main.append(heat(MAIN, shape, ours, [floor for case in shared if case.peer_case == floor], peers))
    for study in (study for study in STUDIES.values() if study.name in names):
        ours = [CASES[name] for name in study.cases]
        theirs = [case.peer_case for case in ours if study.plotted]
        count = rounds if study.rounds is None else study.rounds
        measured_already = first.tokens if set(study.cases) <= set(names) else None
        for tokens in study.tokens(first.tokens):
            if tokens and tokens != measured_already:
                main.append(heat(study.name, first.with_tokens(tokens), ours, theirs, with_entropy, count))

    # The peers' runs of the variants of a step come last, and of those the ones that no target rests on.
    variants = [(shape, case.name) for shape in shapes for case in shared if case.peer_case != case.floor]
    alike = [name for name in with_entropy if not PEERS[name].full_logits]
    unlike = [name for name in peers if name not in alike]
    like_work = [heat(MAIN, shape, [], [case], alike) for shape, case in variants]
    rest = [[heat(MAIN, shape, [], [case], unlike)] for shape, case in variants]
    stages = [[heat for heat in stage if heat.cells] for stage in (main, like_work, *rest)]
    return [stage for stage in stages if stage]
