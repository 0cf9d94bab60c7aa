"""A local S3: moto's server. It keeps its objects in memory, so they end with it."""

import os
import sys
from pathlib import Path

import requests

from monolith_torch.live.service import HOST, Service, free_port, is_listening


class S3Server(Service):
    def __init__(self, folder: Path, port: int | None = None) -> None:
        super().__init__(folder)
        self.port = port or free_port()

    def create_bucket(self, name: str) -> str:
        """Returns its URL. A bucket that exists stays as it is."""
        with requests.Session() as session:
            session.trust_env = False
            session.put(f"http://{HOST}:{self.port}/{name}", timeout=120).raise_for_status()
        return f"s3://{name}"

    def _launch(self) -> None:
        if is_listening(self.port):
            raise RuntimeError(f"something else is listening on {HOST}:{self.port}")
        self._spawn("moto", sys.executable, "-m", "moto.server", "--host", HOST, "--port", str(self.port))
        self._wait_until(lambda: is_listening(self.port))


def client_environment(port: int) -> dict[str, str]:
    """The variables that send AWS's clients to `port` of this machine, and to nothing else."""
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
