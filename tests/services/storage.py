"""Real file systems, started once for each test process that asks for them."""

import uuid
from contextlib import closing

import pytest

from monolith_torch.io import failures
from scripts.services.hdfs import HdfsCluster
from scripts.services.s3 import S3Server, client_environment
from tests.services.proxy import Proxy


@pytest.fixture(scope="session")
def hdfs(tmp_path_factory):
    """An HDFS with `.url` (hdfs://) and `.web_url` (webhdfs://). It needs Java, so mark the test slow."""
    with HdfsCluster(tmp_path_factory.mktemp("hdfs")) as service:
        yield service


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as service:
        yield service


@pytest.fixture(scope="session")
def s3_proxy(s3):
    """What every s3:// URL reaches from now on, in this process and in those that it starts."""
    with closing(Proxy(s3.port)) as proxy, pytest.MonkeyPatch.context() as patch:
        for name, value in client_environment(proxy.port).items():
            patch.setenv(name, value)
        yield proxy


@pytest.fixture
def bucket(s3, s3_proxy):
    """The s3:// URL of an empty bucket."""
    return s3.create_bucket(f"bucket-{uuid.uuid4().hex[:8]}")


@pytest.fixture(params=["s3", *(pytest.param(each, marks=pytest.mark.slow) for each in ("hdfs", "webhdfs"))])
def remote(request):
    """The URL of a folder that does not exist yet, on each remote file system in turn."""
    if request.param == "s3":
        return f"{request.getfixturevalue('bucket')}/folder"
    hdfs = request.getfixturevalue("hdfs")
    return f"{hdfs.url if request.param == 'hdfs' else hdfs.web_url}/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def no_retries(monkeypatch):
    """A failure that may pass is raised at once. The next test does not inherit that a server is down."""
    monkeypatch.setenv(failures.RETRY_VARIABLE, "0")
    monkeypatch.setattr(failures, "_gave_up_at", {})
