import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from monolith_torch.garbage import COLLECTOR_THRESHOLD

pytest_plugins = ["tests.services.brokers", "tests.services.storage"]

gc.set_threshold(COLLECTOR_THRESHOLD)  # as the commands do
# The tests' JVMs live for a minute, which is too short to repay the optimising compiler.
os.environ.setdefault("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded_torch():
    """Tables and layers draw their first values from it."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def data_folder():
    """Where the MovieLens and Criteo files are, if anywhere: they may not be redistributed."""
    return Path(os.environ.get("MONOLITH_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(scope="session")
def real_data(data_folder):
    if not data_folder.is_dir():
        pytest.skip(f"no real data at {data_folder}: set MONOLITH_TEST_DATA")
    return data_folder
