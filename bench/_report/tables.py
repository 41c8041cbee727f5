"""A run as Markdown."""

from __future__ import annotations

from collections.abc import Iterable

from .._cases import CASES, Case
from .._results import FLOOR, OURS, Cell, Run
from .._shapes import Shape
from .._studies import MAIN, STUDIES
from . import verdicts
from .markdown import table
from .verdicts import Verdict


def render(run: Run, *, brief: bool = False) -> str:
    sections = [_header(run), *_ours(run), *_comparisons(run), *_notes(run)]
    if not brief:
        sections += ["### Every cell", _every_cell(run)]
    return "\n\n".join(sections) + "\n"


def _header(run: Run) -> str:
    hardware = run.hardware
    ranks = f", vocab-parallel over {hardware.ranks} ranks" if hardware.ranks > 1 else ""
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    shapes = "; ".join(map(_sizes, _shapes(cell for cell in run.cells if cell.study == MAIN)))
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
    studies, cases = [MAIN, *(name for name, study in STUDIES.items() if not study.plotted)], list(CASES)
    cells = [cell for cell in run.cells if cell.contender == OURS and cell.study in studies]
    if not cells:
        return []
    cells.sort(key=lambda cell: (studies.index(cell.study), cases.index(cell.case)))
    rows, outcomes = [], []
    for cell in cells:
        if cell.status != "ok":
            rows.append([cell.case, _where(cell), f"**{cell.status}**", "", "", "", "", ""])
            continue
        duration, speed, memory = verdicts.duration(run, cell), verdicts.speed(run, cell), verdicts.memory(run, cell)
        outputs, gradients = (verdicts.error(run, cell, gradients=which) for which in (False, True))
        rival = verdicts.best_rival(run, cell)
        lead = Verdict(cell.ratio, rival.ratio if rival and verdicts.judged(run) else None)
        outcomes += [verdict.met for verdict in (duration, speed, memory, outputs, gradients, lead)]
        rows.append(
            [
                cell.case,
                _where(cell),
                _against(duration, ".2f", ".0f"),
                _against(speed, ".3f", ".2f"),
                _against(memory, ".0f", ".0f"),
                _marked(_number(outputs.value, ".1e"), outputs),
                _marked(_number(gradients.value, ".1e"), gradients),
                _marked(f"{rival.contender} {rival.ratio:.3f}", lead) if rival else "",
            ]
        )
    head = ["Case", "Shape", "ms", "Ratio", "Extra MiB", "Output error", "Gradient error", "Best like peer"]
    legend = (
        "An option's ratio is over the same call without it. Extra memory is that beyond inputs, outputs and "
        "gradients. Errors are against fp64: absolute for outputs, in relative norm for gradients."
    )
    if verdicts.judged(run):
        lost = sum(cell.status != "ok" for cell in cells)
        legend += f"\n\nTargets: {outcomes.count(True)} met, {outcomes.count(False)} missed"
        legend += f"; {lost} cell(s) have no result." if lost else "."
    return ["### logitless", table(head, rows), legend]


def _comparisons(run: Run) -> list[str]:
    sections = []
    for case in CASES.values():
        cells = [cell for cell in run.cells if cell.study == MAIN and CASES[cell.case].peer_case == case.name]
        cells = sorted((cell for cell in cells if cell.contender != FLOOR), key=lambda cell: cell.contender != OURS)
        if case.real_data and cells:
            sections += [f"### {case.title}", _time_and_error(run, cells)]
        elif any(cell.status == "ok" and cell.contender in run.peers for cell in cells):
            sections += [f"### {case.title}", _ratios_by_shape(run, case, cells)]
    return sections


def _ratios_by_shape(run: Run, case: Case, cells: list[Cell]) -> str:
    shapes = _shapes(cells)
    entries = [(ours.name, OURS) for ours in CASES.values() if ours.peer_case == case.name]
    rows = []
    for name, contender in entries + [(case.name, peer) for peer in run.peers]:
        found = [run.find(shape, name, contender) for shape in shapes]
        if any(found):
            peak = _number(found[0].peak_mib if found[0] else None, ".0f")
            rows.append([label(run, name, contender), *map(_ratio, found), peak])
    return table(["Ratio to the floor", *(shape.name for shape in shapes), f"Peak MiB at {shapes[0].name}"], rows)


def _time_and_error(run: Run, cells: list[Cell]) -> str:
    """Where contenders trade accuracy for time, the two stand side by side."""
    rows = []
    for cell in cells:
        name = f"{OURS}, skip_mass={CASES[cell.case].skip_mass:g}" if cell.contender == OURS else cell.contender
        figures = [_number(cell.ms, ".2f"), _ratio(cell), _number(cell.work_kept, ".3f")]
        rows.append([name, *figures, _error(cell, "d_hidden"), _error(cell, "d_weight"), _number(cell.peak_mib, ".0f")])
    return table(["Contender", "ms", "Ratio", "Work kept", "dH error", "dW error", "Peak MiB"], rows)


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


def _every_cell(run: Run) -> str:
    head = ["Shape", "Case", "Contender", "ms", "Ratio", "TFLOP/s", "Tokens/s", "Peak MiB"]
    head += ["Log-prob error", "Entropy error", "dH error", "dW error"]
    rows = []
    for cell in run.cells:
        row = [_where(cell), cell.case, _peer_label(run, cell.case, cell.contender)]
        if cell.status != "ok":
            rows.append([*row, cell.status, *[""] * 8])
            continue
        row += [_number(cell.ms, ".2f"), _number(cell.ratio, ".3f")]
        row += (
            [f"{cell.flops / cell.ms / 1e9:.3g}", f"{cell.scored_tokens / cell.ms * 1e3:.0f}"] if cell.ms else ["", ""]
        )
        row.append(_number(cell.peak_mib, ".0f"))
        row += [_error(cell, name) for name in ("log_probs", "entropy", "d_hidden", "d_weight")]
        rows.append(row)
    return table(head, rows)


def label(run: Run, case: str, contender: str) -> str:
    return f"{OURS}, one pass" if contender == OURS and CASES[case].one_pass else _peer_label(run, case, contender)


def _peer_label(run: Run, case: str, contender: str) -> str:
    less_work = CASES[case].entropy and contender in run.peers and not run.peers[contender].entropy
    return f"{contender} (no entropy)" if less_work else contender


def _error(cell: Cell, name: str) -> str:
    return (_number(cell.errors[name], ".1e") or "not finite") if name in cell.errors else ""


def _shapes(cells: Iterable[Cell]) -> list[Shape]:
    return list(dict.fromkeys(cell.shape for cell in cells))


def _where(cell: Cell) -> str:
    return cell.shape.name if cell.study == MAIN else f"{cell.shape.name}, N={cell.shape.tokens}"


def _ratio(cell: Cell | None) -> str:
    if cell is None:
        return ""
    if cell.status != "ok":
        return cell.status
    return _number(cell.ratio, ".2f") or (f"{cell.ms:.2f} ms" if cell.ms else "not timed")


def _number(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def _against(verdict: Verdict, spec: str, limit_spec: str) -> str:
    text = _number(verdict.value, spec)
    if verdict.met is not None:
        text += f" {'≤' if verdict.met else '>'} {_number(verdict.limit, limit_spec)}"
    return _marked(text, verdict)


def _marked(text: str, verdict: Verdict) -> str:
    return text + {None: "", True: " met", False: " **missed**"}[verdict.met]
