import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.services"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder with MovieLens and Criteo files, which may not be redistributed."""
    folder = Path(os.environ.get("MONOLITH_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no real data at {folder}: set MONOLITH_TEST_DATA")
    return folder
