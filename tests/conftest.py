import functools
import os

import pytest
import torch

from logitless.ops import run
from logitless.ops.warn import warn_once
from tests.support.limits import SMALLEST, limits

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    from tests.support import interpreter_setup  # noqa: F401
from tests.support import launches  # noqa: E402, F401


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also run the tests that fill an 80 GB GPU")


def pytest_runtest_setup(item):
    if not HAS_GPU and (item.get_closest_marker("gpu") or item.get_closest_marker("large")):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("large") and not item.config.getoption("--large"):
        pytest.skip("runs only with --large")


@pytest.fixture
def device():
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture(params=["fused", "unfused"])
def backend(request):
    if request.param == "fused":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture
def small_budgets():
    """Shrinks every scratch buffer, so that small inputs take several chunks and slabs."""
    with limits(**SMALLEST):
        yield


@pytest.fixture(autouse=True)
def fresh_warnings():
    """Each test hears the warnings that a process gives only once."""
    warn_once.cache_clear()


@pytest.fixture(autouse=True)
def no_last_step():
    """A frozen head's forward goes by the last backward, which must not be another test's."""
    run._early_dh_was_unused.clear()


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """Fills what `new_empty` returns with NaN or a wild index, so that reading before writing shows."""
    new_empty = torch.Tensor.new_empty

    @functools.wraps(new_empty)
    def poisoned(self, *args, **kwargs):
        x = new_empty(self, *args, **kwargs)
        if not torch.compiler.is_compiling() and x.dtype != torch.bool and not x.is_meta:
            x.fill_(torch.nan if x.is_floating_point() else torch.iinfo(x.dtype).max // 2)
        return x

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
