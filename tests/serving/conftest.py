import pytest

from tests.serving.runs import clicks, new_trainer


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    """A finished batch run, which has no deltas."""
    folder = tmp_path_factory.mktemp("run")
    new_trainer(folder, sync_every=None).fit(clicks(0))
    return folder
