"""The manual's `python` blocks run, its links lead somewhere, and its figures are those of the stored run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from logitless.bench._cases import CASES
from logitless.bench._measure.peers import PEERS
from logitless.bench._report.verdicts import speed
from logitless.bench._results import load
from logitless.bench._studies import STUDIES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def text(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", text(page), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_snippets_run(page, monkeypatch):
    monkeypatch.setattr("logitless.ops.plan.obstacle", lambda device: "as for a user without a GPU")
    code = "\n".join(blocks(page))
    if "transformers" in code:
        pytest.importorskip("transformers")
    names = {}
    exec(compile(code, page.name, "exec"), names)
    assert len(names) > 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", text(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_distillation_example_learns():
    command = [sys.executable, ROOT / "examples/distill_top_k.py"]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    losses = [float(x) for x in re.findall(r"KL (\S+)", output)]
    assert losses[-1] < losses[0] / 4


NAMES = {
    "`linear_logprobs`": "logitless",
    "`linear_token_loss`": "logitless, one pass",
    "Liger": "liger",
    "TRL": "trl",
    "verl fused": "verl-fused",
    "verl unfused": "verl-unfused",
    "torch.compile, with full logits": "torch.compile",
    "PyTorch": "torch",
    "Megatron": "megatron",
}


@pytest.fixture(scope="module")
def published():
    return load(ROOT / "docs/benchmarks.json")


def stored_cell(run, shape_name, case, row_name):
    contender = NAMES.get(row_name, row_name)
    if contender == "logitless, one pass":
        case, contender = "one-pass" if case == "step" else f"{case}-one-pass", "logitless"
    shape = next(cell.shape for cell in run.cells if cell.shape.name == shape_name)
    return run.find(shape, case, contender)


def tables(page, corner):
    """The tables whose head starts with `corner`, as lists of rows without the rule under the head."""
    for found in re.findall(rf"^{re.escape(corner)}.*\n(?:\|.*\n)+", text(page), re.MULTILINE):
        head, _, *rows = ([entry.strip() for entry in line.split("|")[1:-1]] for line in found.splitlines())
        yield [head, *rows]


def rounded_like(figure, value):
    return f"{value:.{len(figure.partition('.')[2])}f}"


def test_the_readme_has_the_figures_of_the_stored_run(published):
    ((_, *rows),) = tables(ROOT / "README.md", "| | Forward | Forward + backward |")
    assert len(rows) >= 6
    for name, forward, step, memory in rows:
        cell = stored_cell(published, "A", "step", name)
        assert (step, memory) == (f"{cell.ratio:.2f}", f"{cell.peak_mib / 1024:.1f} GiB"), name
        if cell.case == "step":
            assert forward == f"{stored_cell(published, 'A', 'forward', name).ratio:.2f}", name
    readme = " ".join(text(ROOT / "README.md").split())
    assert f"one {published.hardware.name.split()[1]}" in readme and f"{cell.shape.tokens} tokens" in readme


def test_the_benchmarks_page_has_the_figures_of_the_stored_run(published):
    page = ROOT / "docs/benchmarks.md"
    titles = {"Forward": "forward", "Forward + backward": "step", "Mean cross entropy": "cross-entropy"}
    found = [table for title in (*titles, "With a teacher") for table in tables(page, f"| {title} |")]
    assert len(found) == 4
    for (title, *shapes, _), *rows in found:
        for label, *figures, peak in rows:
            case, _, name = label.rstrip(" ¹").rpartition(": ")
            case = case.strip("`") or titles[title]
            cells = [stored_cell(published, shape, case, name) for shape in shapes]
            assert peak == f"{cells[0].peak_mib:.0f}", label
            for figure, cell in zip(figures, cells, strict=True):
                number = figure.strip("*")
                assert number == (rounded_like(number, cell.ratio) if cell.ratio else cell.status), label
                missed = cell.contender == "logitless" and speed(published, cell).met is False
                assert figure.startswith("**") == missed, label
    ((options, figures),) = tables(page, "| `temperature` | `sum-p-squared` |")
    costs = [speed(published, stored_cell(published, "A", name.strip("`"), "logitless")) for name in options]
    assert figures == [f"{cost.value:.2f}" for cost in costs]


def test_the_small_batches_have_the_figures_of_their_run():
    (((_, *counts), *rows),) = tables(ROOT / "docs/benchmarks.md", "| Tokens | 1 |")
    cells = load(ROOT / "docs/runs/small.json").cells
    times = {(c.shape.name, c.contender, c.case == "graphed-step", c.shape.tokens): c.ms for c in cells}
    for label, *figures in rows:
        shape, name, *graphed = label.split(", ")
        stored = [times.get((shape, NAMES.get(name, name), bool(graphed), int(count))) for count in counts]
        assert figures == [f"{ms:.2f}" if ms else "" for ms in stored], label


def test_skip_mass_has_the_figures_of_its_runs():
    ((_, *rows),) = tables(ROOT / "docs/skip-mass.md", "| Run | H |")
    for name, _, *figures in rows:
        run = load(ROOT / f"docs/runs/{name.strip('`')}.json")
        off, *on = (
            run.find(run.cells[0].shape, case, "logitless") for case in ("sparse-off", "sparse-0.001", "sparse")
        )
        assert figures == [f"{off.ratio:.2f}", *(f"{cell.ratio:.2f} ({cell.work_kept:.2f})" for cell in on)], name
    careful, fast = (figure.split()[0] for figure in rows[0][3:])
    assert f"takes **{fast}**" in text(ROOT / "README.md") and f"takes {careful}," in text(ROOT / "README.md")


def test_the_benchmarks_page_describes_every_case_and_peer_and_says_which_have_no_figures(published):
    page = text(ROOT / "docs/benchmarks.md")
    cases = {name: case for name, case in CASES.items() if case.group and not (case.has_teacher and case.one_pass)}
    assert [name for name in (*cases, *STUDIES, *PEERS) if f"`{name}`" not in page] == []
    cells = published.cells + [cell for path in ROOT.glob("docs/runs/*.json") for cell in load(path).cells]
    measured = {name for cell in cells if cell.status == "ok" for name in (cell.case, cell.study)}
    paragraph = page.partition("**These have no published figures**")[2].partition("\n\n")[0]
    listed = set(re.findall("`(.+?)`", paragraph))
    listed |= {name for name, case in cases.items() if case.group in listed}
    assert listed & {*cases, *STUDIES} == {*cases, *STUDIES} - measured
