"""Which cells a run has, and in what order: those that the targets rest on come first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ._cases import CASES, Shape
from ._peers import PEERS
from ._results import FLOOR, OURS, Cell

STUDIES = ("small", "memory", "sweep")
SMALL_TOKENS = (16, 32, 64, 128, 256)
VARIANTS = ("masked", "zero-grad", "frozen")


@dataclass(frozen=True)
class Heat:
    """Cells of one shape that share a floor, and take turns in each round."""

    shape: Shape
    cells: list[Cell]
    rounds: int  # 0: memory and errors only

    @property
    def floor(self) -> Cell | None:
        return next((cell for cell in self.cells if cell.contender == FLOOR), None)


def plan(shapes: Sequence[Shape], cases: Sequence[str], contenders: Sequence[str], rounds: int) -> list[list[Heat]]:
    """Stages of heats. A stage compiles everything that it needs before it times anything."""
    first, peers = shapes[0], [name for name in contenders if name != OURS]
    with_entropy = [name for name in peers if PEERS[name].entropy]

    def heat(
        study: str, shape: Shape, ours: Sequence[str], theirs: Sequence[str] = (), among: Sequence[str] = peers
    ) -> Heat:
        count = {"memory": 0, "sweep": 1}.get(study, rounds)  # no target rests on the sweep's points
        entries = [(case, OURS) for case in ours if OURS in contenders]
        entries += [(case, peer) for case in theirs for peer in among]
        if entries and count:
            entries.insert(0, ("step" if CASES[entries[0][0]].backward else "forward", FLOOR))
        cells = [
            Cell(study, shape, case, name, CASES[case].scored(shape), CASES[case].flops(shape))
            for case, name in entries
        ]
        return Heat(shape, cells, count)

    def chosen(*names: str) -> list[str]:
        return [name for name in names if name in cases]

    options = [name for name in cases if name in CASES and CASES[name].option]
    main = []
    for shape in shapes:
        forward = ["forward", *options] if options and shape == first else chosen("forward")
        main.append(heat("main", shape, forward, chosen("forward")))
        # A peer's step is also its answer to the one-pass loss.
        step = ["step"] if chosen("step", "one-pass") else []
        main.append(heat("main", shape, chosen("step", "one-pass", *VARIANTS), step))
    if "small" in cases:
        sizes = [tokens for tokens in SMALL_TOKENS if tokens < first.tokens]
        main += [heat("small", first.with_tokens(tokens), ["forward"]) for tokens in sizes]
    if "memory" in cases:
        main.append(heat("memory", first.with_tokens(10 * first.tokens), ["forward", "step", "one-pass"]))
    if "sweep" in cases:
        sizes = [first.tokens // 16, first.tokens // 4, 2 * first.tokens]
        sizes += [] if len(chosen("step", "one-pass")) == 2 else [first.tokens]
        for tokens in filter(None, sizes):
            main.append(heat("sweep", first.with_tokens(tokens), ["step", "one-pass"], ["step"], with_entropy))

    variants = [(shape, case) for shape in shapes for case in chosen(*VARIANTS)]
    alike = [name for name in with_entropy if not PEERS[name].full_logits]
    unlike = [name for name in peers if name not in alike]
    like_work = [heat("main", shape, [], [case], alike) for shape, case in variants]
    rest = [[heat("main", shape, [], [case], unlike)] for shape, case in variants]
    stages = [[heat for heat in stage if heat.cells] for stage in (main, like_work, *rest)]
    return [stage for stage in stages if stage]
