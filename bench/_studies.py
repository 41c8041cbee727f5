"""The studies: cases that run at one or two heads only, most of them on other numbers of tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

MAIN = "main"  # the `study` of a cell that belongs to none


@dataclass(frozen=True)
class Study:
    name: str
    cases: tuple[str, ...]
    tokens: Callable[[int], list[int]] = lambda n: [n]  # from the shape's own number
    also_at: tuple[str, ...] = ()  # it runs at the first shape's head, and at these if they were chosen
    rounds: int | None = None  # in place of --rounds; 0 measures only memory and errors
    ratio_targets: Mapping[str, float] = field(default_factory=dict)  # by the shape's name
    rival: str | None = None  # the one peer that runs it, and that logitless should be ahead of
    plotted: bool = False  # drawn beside the peers that have entropy, and left out of the table of verdicts


def _those_below(*counts: int) -> Callable[[int], list[int]]:
    return lambda n: [tokens for tokens in counts if tokens < n]


STUDIES = {
    study.name: study
    for study in (
        Study("small", ("forward",), _those_below(16, 32, 64, 128, 256), ratio_targets={"A": 1.15}),
        Study("small-step", ("step",), _those_below(1, 16, 48, 256, 2048), also_at=("A", "C"), rival="torch"),
        Study(
            "small-graph",
            ("graphed-step",),
            _those_below(16, 48, 256, 2048),
            also_at=("A", "C"),
            ratio_targets={"C": 1.6},
            rival="torch",
        ),
        Study("busy", ("busy-forward",), ratio_targets={"A": 1.08}),
        Study("first-step", ("first-step",), rounds=1),
        Study("memory", ("forward", "step", "one-pass", "top-64"), lambda n: [10 * n], rounds=0),
        Study("sweep", ("step", "one-pass"), lambda n: [n // 16, n // 4, 2 * n, n], rounds=1, plotted=True),
    )
}
