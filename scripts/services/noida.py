"""noida-db: a broker that speaks Kafka's protocol and installs with pip, for where there is no Java."""

from importlib.resources import files
from pathlib import Path

from scripts.services.service import HOST, Service, free_port, is_listening


class Noida(Service):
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
