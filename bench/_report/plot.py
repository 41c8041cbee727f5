"""Time and peak memory of a training step as the tokens grow."""

from __future__ import annotations

from pathlib import Path

from .._results import FLOOR, OURS, Cell, Run
from .._studies import MAIN, STUDIES
from .tables import label


def curves(run: Run) -> dict[tuple[str, str], list[Cell]]:
    """The timed cells at the swept head by (case, contender), in order of tokens."""
    swept = [cell for cell in run.cells if cell.study in STUDIES and STUDIES[cell.study].plotted]
    points = [cell for cell in run.cells if cell.study == MAIN] + swept
    found = {}
    for case, contender in dict.fromkeys((cell.case, cell.contender) for cell in swept):
        by_tokens: dict[int, Cell] = {}
        for cell in points:
            if (cell.shape.name, cell.case, cell.contender) == (swept[0].shape.name, case, contender) and cell.ms:
                by_tokens.setdefault(cell.shape.tokens, cell)
        if by_tokens:
            found[case, contender] = [by_tokens[tokens] for tokens in sorted(by_tokens)]
    return found


def plot(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    lines = curves(run)
    if not lines:
        raise ValueError("--plot needs timed cells of the sweep, and this run has none; add sweep to --cases")
    figure = Figure(figsize=(13, 4), layout="constrained")
    time, ratio, memory = figure.subplots(1, 3)
    for index, ((case, contender), cells) in enumerate(lines.items()):
        tokens = [cell.shape.tokens for cell in cells]
        style = {"color": f"C{(index - 1) % 10}", "marker": "o", "markersize": 4, "linewidth": 1.2}
        if contender == OURS:
            style["linewidth"] = 2.8
        if contender == FLOOR:
            style = {"color": "black", "linestyle": ":"}
        else:
            memory.plot(tokens, [(cell.peak_mib or 0.0) / 1024 for cell in cells], **style)
        time.plot(tokens, [cell.ms for cell in cells], label=label(run, case, contender), **style)
        ratio.plot(tokens, [cell.ratio or float("nan") for cell in cells], **style)

    ticks = sorted({cell.shape.tokens for cells in lines.values() for cell in cells})
    for axes, title in ((time, "Time, ms"), (ratio, "Time over the floor"), (memory, "Peak memory, GiB")):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [str(tick) for tick in ticks])
        axes.set(title=title, xlabel="Tokens")
        axes.grid(alpha=0.3)
    time.set_yscale("log")
    memory.set_yscale("log")
    shape = next(iter(lines.values()))[0].shape
    figure.suptitle(f"Forward + backward with entropy, H={shape.hidden}, V={shape.vocab}, {run.hardware.name}")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
