"""A build holds every source file, whether or not the links in src/logitless survived the download."""

import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import logitless

ROOT = Path(__file__).parents[1]
LINKED = ("ops", "kernels", "bench")


def build(hook, source, out):
    """Calls the build backend as pip does, and returns the file that it made."""
    out.mkdir()
    code = f"from setuptools import build_meta; build_meta.{hook}({str(out)!r})"
    done = subprocess.run([sys.executable, "-c", code], cwd=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (made,) = out.iterdir()
    return made


def assert_whole(wheel):
    folders = {"logitless": ROOT / "src/logitless"} | {f"logitless/{name}": ROOT / name for name in LINKED}
    sources = {f"{name}/{file.relative_to(at)}" for name, at in folders.items() for file in at.rglob("*.py")}
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if name.startswith("logitless/")}
        scripts = archive.read(f"logitless-{logitless.__version__}.dist-info/entry_points.txt").decode()
    assert packed == sources | {"logitless/py.typed"}
    assert "logitless-bench = logitless.bench.__main__:main" in scripts


@pytest.fixture
def checkout(tmp_path):
    """A copy, because a build leaves files beside its source."""
    pytest.importorskip("setuptools", "70.1")  # earlier ones need the wheel package as well
    copy = tmp_path / "checkout"
    for name in ("src", *LINKED):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "setup.cfg", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def test_a_wheel_from_a_checkout_is_whole(checkout, tmp_path):
    assert_whole(build("build_wheel", checkout, tmp_path / "wheel"))


def test_an_install_leaves_triton_to_torch(checkout, tmp_path):
    """ROCm's torch brings its Triton under another name, and a second one would overwrite its files."""
    with zipfile.ZipFile(build("build_wheel", checkout, tmp_path / "wheel")) as archive:
        metadata = archive.read(f"logitless-{logitless.__version__}.dist-info/METADATA").decode()
    required = [line for line in metadata.splitlines() if line.startswith("Requires-Dist:")]
    assert "Requires-Dist: torch>=2.9" in required and not [line for line in required if "triton" in line]


def test_a_wheel_from_an_sdist_is_whole(checkout, tmp_path):
    """Like a zip of the source, an sdist has no links."""
    with tarfile.open(build("build_sdist", checkout, tmp_path / "sdist")) as archive:
        archive.extractall(tmp_path, filter="data")
    source = tmp_path / f"logitless-{logitless.__version__}"
    assert not any((source / "src/logitless" / name).exists() for name in LINKED)
    assert_whole(build("build_wheel", source, tmp_path / "wheel"))
