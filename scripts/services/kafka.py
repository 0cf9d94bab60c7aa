"""A local Apache Kafka in KRaft mode: one broker or several, each also a controller."""

import subprocess
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from kafka import KafkaAdminClient
from kafka.errors import KafkaError

from monolith_torch.live.service import HOST, Service, free_port, is_listening
from scripts.services.install import JAVA, KAFKA, class_path

_CLUSTER_ID = "bW9ub2xpdGgtdG9yY2gtMQ"


class Kafka(Service):
    """`address` lists the brokers. `settings` are added to each one's `server.properties`.

    With `users`, a password for each name, the first broker also takes SASL over TLS at `secure_address`,
    under the self-signed `certificate`.
    """

    def __init__(
        self,
        folder: Path,
        port: int | None = None,
        *,
        brokers: int = 1,
        settings: Mapping[str, object] | None = None,
        users: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(folder.absolute())
        self._ports = [port or free_port(), *(free_port() for _ in range(1, brokers))]
        self._controllers = [f"{HOST}:{free_port()}" for _ in range(brokers)]
        self._settings = settings or {}
        self._users = users
        self._nodes: dict[int, subprocess.Popen[bytes]] = {}
        self.address = ",".join(f"{HOST}:{port}" for port in self._ports)
        self.secure_address = f"{HOST}:{free_port()}"
        self.certificate = self.folder / "certificate.pem"

    def kill_broker(self, node: int) -> None:
        process = self._nodes.pop(node)
        self.processes.remove(process)
        process.kill()
        process.wait()

    def start_broker(self, node: int) -> None:
        properties = self.folder / f"server-{node}.properties"
        properties.write_text("".join(f"{name}={value}\n" for name, value in self._properties(node).items()))
        java = [*JAVA, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", class_path(KAFKA)]
        if not (self.folder / f"data-{node}" / "meta.properties").exists():
            tool = ["kafka.tools.StorageTool", "format", "--cluster-id", _CLUSTER_ID, "--config", properties]
            self._spawn(f"format-{node}", *java, *tool).wait()
        self._nodes[node] = self._spawn(f"kafka-{node}", *java, "kafka.Kafka", properties)

    def _launch(self) -> None:
        if is_listening(self._ports[0]):
            raise RuntimeError(f"something else is listening on {HOST}:{self._ports[0]}")
        if self._users and not self.certificate.exists():
            self._make_certificate()
        for node in range(len(self._ports)):
            self.start_broker(node)
        self._wait_until(self._has_all_brokers)

    def _properties(self, node: int) -> dict[str, object]:
        copies = len(self._ports)
        listeners = f"PLAINTEXT://{HOST}:{self._ports[node]}"
        secure: dict[str, object] = {}
        if self._users and node == 0:
            listeners += f",SASL_SSL://{self.secure_address}"
            users = " ".join(f'user_{name}="{password}"' for name, password in self._users.items())
            secure = {
                "sasl.enabled.mechanisms": "PLAIN",
                "listener.name.sasl_ssl.plain.sasl.jaas.config": (
                    f"org.apache.kafka.common.security.plain.PlainLoginModule required {users};"
                ),
                "ssl.keystore.location": self.folder / "keys.p12",
                "ssl.keystore.password": _CLUSTER_ID,
            }
        return {
            "node.id": node,
            "process.roles": "broker,controller",
            "controller.quorum.voters": ",".join(f"{n}@{at}" for n, at in enumerate(self._controllers)),
            "controller.listener.names": "CONTROLLER",
            "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL",
            "listeners": f"{listeners},CONTROLLER://{self._controllers[node]}",
            "advertised.listeners": listeners,
            "log.dirs": self.folder / f"data-{node}",
            "default.replication.factor": copies,
            "min.insync.replicas": copies // 2 + 1,
            "offsets.topic.replication.factor": copies,
            "transaction.state.log.replication.factor": copies,
            "transaction.state.log.min.isr": copies // 2 + 1,
            # A small broker starts sooner.
            "offsets.topic.num.partitions": 3,
            "transaction.state.log.num.partitions": 3,
            "log.cleaner.dedupe.buffer.size": 16 << 20,
            "group.initial.rebalance.delay.ms": 0,
            **secure,
            **self._settings,
        }

    def _make_certificate(self) -> None:
        store = ["-keystore", self.folder / "keys.p12", "-storepass", _CLUSTER_ID]
        name = ["-keyalg", "RSA", "-dname", "CN=localhost", "-ext", f"SAN=ip:{HOST}"]
        self._spawn("keytool", "keytool", "-genkeypair", *name, *store).wait()
        self._spawn("keytool", "keytool", "-exportcert", "-rfc", "-file", self.certificate, *store).wait()

    def _has_all_brokers(self) -> bool:
        if not all(map(is_listening, self._ports)):
            return False
        try:
            with closing(KafkaAdminClient(bootstrap_servers=self.address)) as admin:
                return len(admin.describe_cluster()["brokers"]) == len(self._ports)
        except KafkaError:
            return False
