"""A local Kafka broker: noida-db, which speaks Kafka's protocol and installs with pip."""

from collections.abc import Mapping
from contextlib import closing
from importlib.resources import files
from pathlib import Path

from kafka import KafkaAdminClient

from scripts.services.service import HOST, Service, free_port, is_listening


class Broker(Service):
    def __init__(self, folder: Path, port: int | None = None) -> None:
        super().__init__(folder)
        self.port = port or free_port()
        self.address = f"{HOST}:{self.port}"

    def _launch(self) -> None:
        if is_listening(self.port):
            raise RuntimeError(f"something else is listening on {self.address}")
        # The binary itself: killing its `noida-db` wrapper would leave it running.
        program = Path(str(files("noida_db") / "noida-db"))
        program.chmod(0o755)
        options = ["--only", "kafka", "--host", HOST, "--kafka-port", str(self.port)]
        self._spawn("kafka", program, "start", *options, "--data-dir", self.folder / "data")
        self._wait_until(lambda: is_listening(self.port))


def create_topics(
    address: str, *names: str, partitions: int = 1, configs: Mapping[str, str] | None = None
) -> list[str]:
    """Create those of the topics that are missing, and return the URL of each."""
    with closing(KafkaAdminClient(bootstrap_servers=address)) as admin:
        if missing := set(names) - set(admin.list_topics()):
            layout = {"num_partitions": partitions, "replication_factor": 1, "configs": configs or {}}
            admin.create_topics(dict.fromkeys(missing, layout), wait_for_metadata=True)
    return [f"kafka://{address}/{name}" for name in names]
