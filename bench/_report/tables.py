"""A run as Markdown."""

from __future__ import annotations

from collections.abc import Sequence

from .._cases import CASES
from .._results import FLOOR, OURS, UNTRIED, Cell, Run, merge
from .._shapes import Shape
from .._studies import MAIN, STUDIES
from . import verdicts
from .markdown import table
from .verdicts import Verdict

_WORST = 10  # rows of a ranked study
_ERRORS = {"log_probs": "Log-prob error", "entropy": "Entropy error", "d_hidden": "dH error", "d_weight": "dW error"}


def render(*runs: Run, brief: bool = False) -> str:
    run = merge(runs)
    sections = [*map(_header, runs), *_ours(run), *_comparisons(run), *_notes(run)]
    if not brief:
        sections += ["### Every cell", _figures(run, run.cells, rates=True)]
    return "\n\n".join(sections) + "\n"


def _header(run: Run) -> str:
    hardware = run.hardware
    ranks = f", vocab-parallel over {hardware.ranks} ranks" if hardware.ranks > 1 else ""
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    shapes = "; ".join(dict.fromkeys(_sizes(cell.shape) for cell in run.cells if cell.study == MAIN))
    lines = [
        f"- Command: `{run.command}`",
        f"- Hardware: {hardware.name}{ranks}, on {run.date}",
        f"- Versions: {versions}",
        f"- Method: median of {run.rounds} shuffled round(s), each timed for {run.seconds:g} s. "
        "A ratio is a time over that of the bare matmuls (the floor).",
    ]
    if shapes:
        lines.append(f"- Shapes, N × H × V: {shapes}")
    if run.cells:
        lines.append(f"- Data: {'; '.join(dict.fromkeys(cell.shape.data for cell in run.cells))}")
    if hardware.device != "cuda":
        lines.append("- **No GPU was used**: these figures say nothing about the kernels.")
    if not verdicts.judged(run):
        lines.append("- The targets are for one GPU, so none is judged here.")
    return "\n".join(lines)


def _sizes(shape: Shape) -> str:
    teacher = f", teacher's H {shape.teacher_hidden}" if shape.teacher_hidden else ""
    model = f" ({shape.model})" if shape.model else ""
    return f"{shape.name} = {shape.tokens} × {shape.hidden} × {shape.vocab}{teacher}{model}"


def _ours(run: Run) -> list[str]:
    """Each figure of logitless beside its target."""
    studies, cases = [MAIN, *(name for name, study in STUDIES.items() if not study.plotted)], list(CASES)
    cells = [cell for cell in run.cells if cell.contender == OURS and cell.study in studies]
    if not cells:
        return []
    cells.sort(key=lambda cell: (studies.index(cell.study), cases.index(cell.case)))
    sections = []
    ranked = [name for name, study in STUDIES.items() if study.ranked]
    if listed := [cell for cell in cells if cell.study not in ranked]:
        sections += ["### logitless", _verdicts(run, listed)]
    for name in ranked:
        if found := [cell for cell in cells if cell.study == name]:
            found.sort(key=lambda cell: (not cell.failed, -(verdicts.lead(run, cell)[1].value or 0)))
            sections += [f"### The worst gaps in `{name}`", _verdicts(run, found[:_WORST])]
    legend = (
        "An option's ratio is over the same call without it. Extra memory is that beyond inputs, outputs and "
        "gradients. Errors are against fp64: absolute for outputs, in relative norm for gradients."
    )
    if verdicts.judged(run):
        met = [verdict.met for cell in cells if cell.status == "ok" for verdict in _judge(run, cell)]
        lost = sum(cell.status != "ok" for cell in cells)
        legend += f"\n\nTargets: {met.count(True)} met, {met.count(False)} missed"
        legend += f"; {lost} cell(s) have no result." if lost else "."
    return [*sections, legend]


def _judge(run: Run, cell: Cell) -> list[Verdict]:
    times = [verdicts.duration(run, cell), verdicts.speed(run, cell), verdicts.lead(run, cell)[1]]
    return [*times, verdicts.memory(run, cell), *(verdicts.error(run, cell, gradients=x) for x in (False, True))]


def _verdicts(run: Run, cells: Sequence[Cell]) -> str:
    head = ["Case", "Shape", "ms", "Ratio", "Over the peer", "Extra MiB", "Output error", "Gradient error", "Peer"]
    formats = [(".2f", ".0f"), (".3f", ".2f"), (".3f", ".2f"), (".0f", ".0f"), (".1e", ".0e"), (".1e", ".0e")]
    rows = []
    for cell in cells:
        if cell.status != "ok":
            rows.append([cell.case, _where(cell), f"**{cell.status}**", *[""] * 6])
            continue
        figures = [_against(verdict, *specs) for verdict, specs in zip(_judge(run, cell), formats, strict=True)]
        rival, _ = verdicts.lead(run, cell)
        rows.append([cell.case, _where(cell), *figures, rival.contender if rival else ""])
    return table(head, rows)


def _comparisons(run: Run) -> list[str]:
    """A table for each case that has a peer or several settings, and for each study with sizes of its own."""
    cases = list(CASES)
    shapes = list(dict.fromkeys(cell.shape for cell in run.cells))
    groups: dict[str, list[Cell]] = {}
    for cell in run.cells:
        study = STUDIES.get(cell.study)
        if cell.contender != FLOOR and (study is None or (study.sizes and not study.ranked)):
            groups.setdefault(f"`{study.name}`" if study else CASES[CASES[cell.case].peer_case].title, []).append(cell)
    sections = []
    for title, cells in groups.items():
        cells = [cell for cell in cells if cell.status not in UNTRIED]
        if len({cell.case for cell in cells}) > 1 or any(cell.contender != OURS for cell in cells):
            cells.sort(key=lambda c: (cases.index(CASES[c.case].peer_case), shapes.index(c.shape), c.contender != OURS))
            sections += [f"### {title}", _figures(run, cells)]
    return sections


def _figures(run: Run, cells: Sequence[Cell], *, rates: bool = False) -> str:
    head = ["Shape", "Case", "Contender", "ms", "Ratio", "TFLOP/s", "Tokens/s", "Peak MiB", "Most tokens"]
    head += ["Tiles redone", "Work kept", *_ERRORS.values()]
    rows = []
    for cell in cells:
        row = [_where(cell), cell.case, label(run, cell.case, cell.contender)]
        if cell.status == "ok":
            row += [_number(cell.ms, ".2f"), _number(cell.ratio, ".3f")]
            per_second = 1e3 / cell.ms if rates and cell.ms else None
            row += [_number(per_second and per_second * cell.flops / 1e12, ".3g")]
            row += [_number(per_second and per_second * cell.scored_tokens, ".0f")]
            row += [_number(cell.peak_mib, ".0f"), _number(cell.most_tokens, ".0f")]
            row += [_number(cell.tiles_redone, ".3f"), _number(cell.work_kept, ".3f")]
            row += [(_number(cell.errors[x], ".1e") or "not finite") if x in cell.errors else "" for x in _ERRORS]
        else:
            row += [cell.status, *[""] * (len(head) - 4)]
        rows.append(row)
    return table(head, rows)


def _notes(run: Run) -> list[str]:
    lines = []
    for name in (FLOOR, OURS, *run.peers):
        facts = []
        if peer := run.peers.get(name):
            facts = [peer.note, *["holds full logits"] * peer.full_logits]
            entropy_asked_for = any(CASES[cell.case].entropy for cell in run.cells if cell.contender == name)
            facts += ["less work: no entropy"] * (entropy_asked_for and not peer.entropy)
        troubles = (f"{cell.status} ({cell.detail})" for cell in run.cells if cell.contender == name and cell.detail)
        facts += list(dict.fromkeys(trouble for trouble in troubles if not trouble.startswith("not needed")))
        if facts:
            lines.append(f"- {name}: {'; '.join(facts)}")
    return ["### Notes", "\n".join(lines)] if lines else []


def label(run: Run, name: str, contender: str) -> str:
    case = CASES[name]
    if contender != OURS:
        less_work = case.entropy and contender in run.peers and not run.peers[contender].entropy
        return f"{contender} (no entropy)" if less_work else contender
    settings = {
        "one pass": case.one_pass,
        f"tolerance={case.tolerance:g}": case.tolerance,
        f"skip_mass={case.skip_mass:g}": case.skip_mass,
        "memory_budget": case.ample_budget,
    }
    return ", ".join([OURS, *(text for text, is_on in settings.items() if is_on)])


def _where(cell: Cell) -> str:
    shape = cell.shape
    is_plain = cell.study == MAIN or shape.name.startswith(f"{shape.tokens}x")
    return shape.name if is_plain else f"{shape.name}, N={shape.tokens}"


def _number(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def _against(verdict: Verdict, spec: str, limit_spec: str) -> str:
    if verdict.value is None or verdict.limit is None:
        return _number(verdict.value, spec)
    sign = "≤" if verdict.value <= verdict.limit else "≈" if verdict.met else ">"
    return f"{verdict.value:{spec}} {sign} {verdict.limit:{limit_spec}} {'met' if verdict.met else '**missed**'}"
