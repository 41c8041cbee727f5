"""The manual's `python` blocks run, its links lead somewhere, and its figures are those of the stored run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from logitless.bench._cases import CASES
from logitless.bench._measure.peers import PEERS
from logitless.bench._results import load
from logitless.bench._studies import STUDIES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "bench/README.md", *sorted(ROOT.glob("docs/*.md"))]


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


def test_each_time_with_a_memory_on_the_benchmarks_page_is_from_a_stored_run():
    cells = [cell for path in ROOT.glob("docs/**/*.json") for cell in load(path).cells if cell.ms and cell.peak_mib]
    stored = {f"{cell.ms:.{1 if cell.ms < 100 else 0}f} ms, {cell.peak_mib / 1024:.1f} GiB" for cell in cells}
    shown = re.findall(r"[\d.]+ ms, [\d.]+ GiB", text(ROOT / "docs/benchmarks.md"))
    assert shown and set(shown) <= stored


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


def test_the_suites_page_names_every_case_study_and_peer():
    page = text(ROOT / "bench/README.md")
    assert [name for name in (*CASES, *STUDIES, *PEERS) if f"`{name}`" not in page] == []
