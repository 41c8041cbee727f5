"""The manual's `python` blocks run, page by page, and its links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_snippets_run(page, monkeypatch):
    monkeypatch.setattr("logitless.ops.backends.choice._obstacle", lambda device: "as for a user without a GPU")
    code = "\n".join(blocks(page))
    if "transformers" in code:
        pytest.importorskip("transformers")
    names = {}
    exec(compile(code, page.name, "exec"), names)
    assert len(names) > 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_distillation_example_learns():
    command = [sys.executable, ROOT / "examples/distill_top_k.py"]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    losses = [float(x) for x in re.findall(r"KL (\S+)", output)]
    assert losses[-1] < losses[0] / 4


def test_the_published_run_opens_whole(capsys):
    from logitless.bench.__main__ import main

    path = ROOT / "docs" / "benchmarks.json"
    assert main(["--load", str(path)]) == 0
    rows = capsys.readouterr().out.split("### Every cell")[1].strip().splitlines()[2:]
    assert len(rows) == len(json.loads(path.read_text())["cells"])
