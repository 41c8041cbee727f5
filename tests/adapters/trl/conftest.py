import pytest


@pytest.fixture(autouse=True)
def stock_trl():
    """Each test finds TRL as it was installed."""
    from tests.adapters.trl.trainers import restoring_trl

    with restoring_trl():
        yield
