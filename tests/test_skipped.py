"""`make test` leaves out the slow tests, and ends by saying what it skipped and why."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TESTS = """
import pytest

def test_runs(): ...

@pytest.mark.slow
@pytest.mark.parametrize("case", range(2))
def test_slow(case): ...

def test_needs_a_package():
    pytest.importorskip("missing_trainer")
"""


@pytest.mark.parametrize("flags", [["--quick", "-n", "2"], []], ids=["quick", "all"])
def test_a_run_ends_with_what_it_skipped(flags, tmp_path):
    (tmp_path / "test_a.py").write_text(TESTS)
    (tmp_path / "test_b.py").write_text("import pytest\npytest.importorskip('missing_trainer.models')")
    command = [sys.executable, "-m", "pytest", "-q", "-c", ROOT / "pyproject.toml", "--rootdir", tmp_path, tmp_path]
    done = subprocess.run([*command, *flags, "-o", f"pythonpath={ROOT}"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    *summary, total = done.stdout.partition("skipped, and why")[2].splitlines()[1:]
    expected = {"needs missing_trainer": "    1 whole file and 1 test in test_a.py, test_b.py"}
    if flags:
        expected["slow; `make test-all` runs these too"] = "    2 tests in test_a.py"
    assert dict(zip(summary[::2], summary[1::2], strict=True)) == expected
    assert total.startswith("1 passed, 4 skipped" if flags else "3 passed, 2 skipped")
