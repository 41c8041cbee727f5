"""Importing this skips a test file where verl is not installed."""

import importlib.metadata

import pytest


def installed_version(name):
    try:
        return tuple(map(int, importlib.metadata.version(name).split(".")[:2]))
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {name}", allow_module_level=True)


VERL = installed_version("verl")
from_0_8 = pytest.mark.skipif(VERL < (0, 8), reason="verl itself cannot run this before 0.8")
from_0_9 = pytest.mark.skipif(VERL < (0, 9), reason="verl itself cannot run this before 0.9")
