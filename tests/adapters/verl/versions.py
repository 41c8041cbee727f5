"""Importing this skips a test file where verl is not installed."""

import importlib.metadata

import pytest


def installed_version(name, parts=2):
    try:
        return tuple(map(int, importlib.metadata.version(name).split(".")[:parts]))
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {name}", allow_module_level=True)


VERL = installed_version("verl")
from_0_8 = pytest.mark.skipif(VERL < (0, 8), reason="verl itself cannot run this before 0.8")
from_0_9 = pytest.mark.skipif(VERL < (0, 9), reason="verl itself cannot run this before 0.9")
from_0_9_1 = pytest.mark.skipif(installed_version("verl", 3) < (0, 9, 1), reason="came with verl 0.9.1")
from_0_10 = pytest.mark.skipif(VERL < (0, 10), reason="came with verl 0.10")
