"""noida-db: a broker that speaks Kafka's protocol and installs with pip, for where there is no Java."""

import os
import socket
import socketserver
import threading
import time
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any, BinaryIO

from monolith_torch.live.service import HOST, Service, free_port, is_listening

_FETCH = b"\0\1"


class Noida(Service):
    """Clients reach it through a relay, a thread of this process."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._port = free_port()
        self._relay: _Relay | None = None
        self.address = f"{HOST}:{self._port}"

    def stop(self, *, kill: bool = False) -> None:
        if self._relay:
            self._relay.shutdown()
            self._relay.server_close()
            self._relay = None
        super().stop(kill=kill)

    def _launch(self) -> None:
        # The binary itself: killing its `noida-db` wrapper would leave it running.
        program, own_port = Path(str(files("noida_db") / "noida-db")), free_port()
        if not os.access(program, os.X_OK):
            program.chmod(0o755)
        options = ["--only", "kafka", "--host", HOST, "--kafka-port", str(own_port)]
        self._spawn("kafka", program, "start", *options, "--data-dir", self.folder / "data")
        self._wait_until(lambda: is_listening(own_port))
        self._relay = _Relay(self._port, own_port)
        threading.Thread(target=self._relay.serve_forever, args=(0.05,), daemon=True).start()


class _Relay(socketserver.ThreadingTCPServer):
    """noida-db answers an empty fetch at once, so an idle consumer would fill a core. This makes it wait."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(self, port: int, broker_port: int) -> None:
        super().__init__((HOST, port), socketserver.BaseRequestHandler)
        self._broker_port = broker_port
        # As the protocol spells the address that the broker tells its clients to use.
        self._brokers_address, self._own_address = (
            HOST.encode() + n.to_bytes(4) for n in (broker_port, port)
        )

    def finish_request(self, client: Any, address: object) -> None:
        with suppress(OSError), socket.create_connection((HOST, self._broker_port)) as broker:
            for connection in client, broker:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with client.makefile("rb") as requests, broker.makefile("rb") as responses:
                last_fetched = b""
                while request := _read_frame(requests):
                    broker.sendall(request)
                    if not (response := _read_frame(responses)):
                        return
                    if request[4:6] != _FETCH:
                        response = response.replace(self._brokers_address, self._own_address)
                    elif response[8:] == last_fetched:
                        time.sleep(0.02)
                    else:
                        last_fetched = response[8:]
                    client.sendall(response)


def _read_frame(stream: BinaryIO) -> bytes:
    size = stream.read(4)
    return size + stream.read(int.from_bytes(size))
