import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    import fast_interpreter  # noqa: F401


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
    return request.param
