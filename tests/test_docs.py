"""The manual's `python` blocks run, its links lead somewhere, and its figures are those of the stored runs."""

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
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "bench/README.md", *sorted(ROOT.glob("docs/*.md"))]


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


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_distillation_example_learns():
    command = [sys.executable, ROOT / "examples/distill_top_k.py"]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    losses = [float(x) for x in re.findall(r"KL (\S+)", output)]
    assert losses[-1] < losses[0] / 4


def stored_cells(*names):
    paths = [ROOT / f"docs/runs/{name}.json" for name in names] or ROOT.glob("docs/runs/*.json")
    return [cell for path in paths for cell in load(path).cells if cell.ms and cell.peak_mib is not None]


def milliseconds(cell):
    return f"{cell.ms:.{1 if cell.ms < 100 else 0}f} ms"


@pytest.mark.parametrize("page", ["README.md", "docs/benchmarks.md"])
def test_each_time_with_a_memory_is_from_a_stored_run(page):
    stored = {(milliseconds(cell), f"{cell.peak_mib / 1024:.1f} GiB") for cell in stored_cells()}
    shown = re.findall(r"([\d.]+ ms)(?:,| and) ([\d.]+ GiB)", text(ROOT / page))
    assert shown and set(shown) <= stored


def test_the_speed_options_have_the_times_of_their_run():
    shown = re.findall(r"[\d.]+ ms", text(ROOT / "docs/speed-options.md"))
    assert shown and set(shown) <= {milliseconds(cell) for cell in stored_cells("real")}


def test_the_suites_page_names_every_case_study_and_peer():
    page = text(ROOT / "bench/README.md")
    assert [name for name in (*CASES, *STUDIES, *PEERS) if f"`{name}`" not in page] == []
