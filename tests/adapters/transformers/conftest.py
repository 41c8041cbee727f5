import pytest

from logitless.ops.warn import warn_once


@pytest.fixture(autouse=True)
def forget_warnings():
    warn_once.cache_clear()
