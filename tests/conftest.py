import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import histomode as hm

settings.register_profile(
    "quick", max_examples=30, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """The directory of real images, which the project does not ship."""
    directory = Path(os.environ.get("HISTOMODE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("no real data; set HISTOMODE_DATA to its directory")
    return directory


@pytest.fixture
def set_threads():
    """Change the thread count for one test."""
    yield hm.set_thread_count
    hm.set_thread_count(None)
