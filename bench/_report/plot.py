"""Time and peak memory, drawn: as bars beside the peers, and as curves over the number of tokens."""

from __future__ import annotations

from pathlib import Path

from .._cases import CASES, STOCK
from .._results import FLOOR, OURS, Cell, Run
from .._studies import MAIN, STUDIES
from .tables import label

# The panels of the bars, each with the first of its cases that the run has
_PANELS = (("iteration", "step"), ("transformers",))
_NAMES = {"torch": "PyTorch", "liger": "Liger", "trl": "TRL", "verl-fused": "verl's kernel", STOCK: "Transformers"}


def bars(run: Run) -> dict[str, list[Cell]]:
    """By title, the timed cells at the first shape, slowest first."""
    timed = [cell for cell in run.cells if cell.ms and cell.contender != FLOOR]
    found, shape = {}, None
    for choices in _PANELS:
        for name in choices:
            cells = [c for c in timed if CASES[c.case].peer_case == name and c.study in (MAIN, "interfaces")]
            shape = shape or (cells[0].shape if cells else None)
            if rows := {(cell.case, cell.contender): cell for cell in cells if cell.shape == shape}:
                found[CASES[name].title] = sorted(rows.values(), key=lambda cell: -(cell.ms or 0))
                break
    return found


def plot_bars(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = bars(run)
    if not panels:
        raise ValueError("--bars needs timed cells of iteration, step or transformers, and this run has none")
    heights = [len(cells) for cells in panels.values()]
    figure = Figure(figsize=(8.5, 0.5 + 0.45 * len(panels) + 0.26 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), 2, sharey="row", squeeze=False, height_ratios=heights)
    for (title, cells), (time, memory) in zip(panels.items(), grid, strict=True):
        names = [_NAMES.get(cell.contender) or label(run, cell.case, cell.contender) for cell in cells]
        colors = ["#1f6feb" if cell.contender == OURS else "#9aa4af" for cell in cells]
        gib = [(cell.peak_mib or 0.0) / 1024 for cell in cells]
        for axes, values, unit in ((time, [cell.ms for cell in cells], "%.0f ms"), (memory, gib, "%.1f GiB")):
            axes.bar_label(axes.barh(names, values, color=colors), fmt=unit, padding=3)
            axes.margins(x=0.2)
            axes.spines[:].set_visible(False)
            axes.tick_params(left=False, bottom=False, labelbottom=False)
        time.invert_yaxis()
        time.set_title(title, loc="left", fontsize=10, fontweight="bold")
        memory.set_title("Peak memory", loc="left", fontsize=10, fontweight="bold")
    shape = cells[0].shape
    head = f"{shape.model.title()}'s head" if shape.model else f"H={shape.hidden}, V={shape.vocab}"
    figure.suptitle(f"{head}, {shape.tokens} tokens, {run.hardware.name}", fontsize=11)
    figure.savefig(path, dpi=110)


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


def plot_sweep(run: Run, path: Path) -> None:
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
