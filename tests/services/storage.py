"""Real file systems, started once for each test process that asks for them."""

import pytest

from scripts.services.hdfs import Hdfs


@pytest.fixture(scope="session")
def hdfs(tmp_path_factory):
    """An HDFS with `.url` (hdfs://) and `.web_url` (webhdfs://). It needs Java, so mark the test slow."""
    with Hdfs(tmp_path_factory.mktemp("hdfs")) as service:
        yield service
