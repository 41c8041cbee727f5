"""A run as Markdown."""

from __future__ import annotations

from collections.abc import Iterable

from .._cases import CASES, MAIN, STUDIES
from .._results import FLOOR, OURS, Cell, Run
from .._shapes import Shape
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
    shapes = "; ".join(
        f"{shape.name} = {shape.tokens} × {shape.hidden} × {shape.vocab}" + (f" ({shape.model})" if shape.model else "")
        for shape in _shapes(cell for cell in run.cells if cell.study == MAIN)
    )
    lines = [
        f"- Command: `{run.command}`",
        f"- Hardware: {hardware.name}{ranks}, on {run.date}",
        f"- Versions: {versions}",
        f"- Method: median of {run.rounds} shuffled round(s), each {run.seconds:g} s unmeasured and "
        f"{run.seconds:g} s timed. A ratio is a time over that of the bare matmuls (the floor).",
    ]
    if shapes:
        lines.append(f"- Shapes, N × H × V: {shapes}")
    if hardware.device != "cuda":
        lines.append("- **No GPU was used**: these figures say nothing about the kernels.")
    if not verdicts.judged(run):
        lines.append("- The targets are for one GPU, so none is judged here.")
    return "\n".join(lines)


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
        speed, memory = verdicts.speed(run, cell), verdicts.memory(run, cell)
        outputs, gradients = (verdicts.error(run, cell, gradients=which) for which in (False, True))
        rival = verdicts.best_rival(run, cell)
        lead = Verdict(cell.ratio, rival.ratio if rival and verdicts.judged(run) else None)
        outcomes += [verdict.met for verdict in (speed, memory, outputs, gradients, lead)]
        rows.append(
            [
                cell.case,
                _where(cell),
                _number(cell.ms, ".2f"),
                _against(speed, ".3f", ".2f"),
                _against(memory, ".0f", ".0f"),
                _marked(_number(outputs.value, ".1e"), outputs),
                _marked(_number(gradients.value, ".1e"), gradients),
                _marked(f"{rival.contender} {rival.ratio:.3f}", lead) if rival else "",
            ]
        )
    head = ["Case", "Shape", "ms", "Ratio", "Extra MiB", "Output error", "Gradient error", "Best like peer"]
    legend = (
        "An option's ratio is over the plain forward. Extra memory is that beyond inputs, outputs and "
        "gradients. Errors are against fp64: absolute for outputs, in relative norm for gradients."
    )
    if verdicts.judged(run):
        lost = sum(cell.status != "ok" for cell in cells)
        legend += f"\n\nTargets: {outcomes.count(True)} met, {outcomes.count(False)} missed"
        legend += f"; {lost} cell(s) have no result." if lost else "."
    return ["### logitless", table(head, rows), legend]


def _comparisons(run: Run) -> list[str]:
    sections = []
    main = [cell for cell in run.cells if cell.study == MAIN]
    for case in CASES.values():
        theirs = [cell for cell in main if cell.case == case.name and cell.contender in run.peers]
        if not any(cell.status == "ok" for cell in theirs):
            continue
        shapes = _shapes(theirs)
        entries = [(ours.name, OURS) for ours in CASES.values() if ours.peer_case == case.name]
        rows = []
        for name, contender in entries + [(case.name, peer) for peer in run.peers]:
            cells = [run.find(shape, name, contender) for shape in shapes]
            if any(cells):
                peak = _number(cells[0].peak_mib if cells[0] else None, ".0f")
                rows.append([label(run, name, contender), *map(_ratio, cells), peak])
        head = ["Ratio to the floor", *(shape.name for shape in shapes), f"Peak MiB at {shapes[0].name}"]
        sections += [f"### {case.title}", table(head, rows)]
    return sections


def _notes(run: Run) -> list[str]:
    lines = []
    for name in (FLOOR, OURS, *run.peers):
        facts = []
        if peer := run.peers.get(name):
            facts = [peer.note, *["holds full logits"] * peer.full_logits]
            facts += ["less work: no entropy"] * (not peer.entropy)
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
        row = [_where(cell), cell.case, _peer_label(run, cell.contender)]
        if cell.status != "ok":
            rows.append([*row, cell.status, *[""] * 8])
            continue
        row += [_number(cell.ms, ".2f"), _number(cell.ratio, ".3f")]
        row += (
            [f"{cell.flops / cell.ms / 1e9:.3g}", f"{cell.scored_tokens / cell.ms * 1e3:.0f}"] if cell.ms else ["", ""]
        )
        row.append(_number(cell.peak_mib, ".0f"))
        for name in ("log_probs", "entropy", "d_hidden", "d_weight"):
            row.append((_number(cell.errors[name], ".1e") or "not finite") if name in cell.errors else "")
        rows.append(row)
    return table(head, rows)


def label(run: Run, case: str, contender: str) -> str:
    return f"{contender}, one pass" if CASES[case].one_pass else _peer_label(run, contender)


def _peer_label(run: Run, contender: str) -> str:
    less_work = contender in run.peers and not run.peers[contender].entropy
    return f"{contender} (no entropy)" if less_work else contender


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
