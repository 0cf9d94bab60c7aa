"""What a launcher tells the processes that it starts."""

import itertools
import logging
import secrets
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from monolith_torch.errors import InputError
from monolith_torch.ps.config import ClusterConfig, Worker
from monolith_torch.ps.launch import torchrun
from monolith_torch.ps.transport.flight import Credentials, is_loopback

if TYPE_CHECKING:
    from torch.distributed import Store

logger = logging.getLogger(__name__)

_jobs = itertools.count()  # a multirun makes several plans under one torchrun


@dataclass(frozen=True)
class LaunchPlan:
    """One launcher's part of a cluster.

    Args:
        folder: Private to the launcher and its processes, and removed after them.
        size: The number of processes in the whole cluster.
        roles: The ranks that this launcher starts.
        host: The address on which they listen.
        agent: Under torchrun, where the store is and this job's name there. Else processes meet in `folder`.
        work: What each worker runs.
        preload: Modules to import once, so that a restarted worker has them already.
        attempt: How often all processes have been started again. Those of two attempts never meet.
    """

    config: ClusterConfig
    folder: Path
    size: int
    roles: dict[int, str]
    host: str
    credentials: Credentials
    agent: tuple[str, int, str] | None
    work: Callable[[Worker], Any] | None
    preload: Sequence[str]
    attempt: int = 0

    @classmethod
    def make(
        cls,
        config: ClusterConfig,
        folder: Path,
        work: Callable[[Worker], Any] | None,
        preload: Sequence[str] = (),
    ) -> "LaunchPlan":
        """Without `work`, the workers are processes of the user's own, and only servers are started."""
        credentials = Credentials.read(
            config.token_file, config.tls_certificate, config.tls_key, config.insecure
        )
        if config.transport == "rpc" and not config.insecure:
            logger.warning("With RPC, any user of this host can run code as you. With Flight, none can.")
        if config.launcher == "local":
            size = config.workers + config.servers
            ranks = range(0 if work else config.workers, size)
            roles = {rank: "worker" if rank < config.workers else "server" for rank in ranks}
            # Loopback is open to the host's other users.
            credentials = replace(credentials, token=credentials.token or secrets.token_hex())
            return cls(config, folder, size, roles, "127.0.0.1", credentials, None, work, preload)
        rank, size = int(torchrun.variable("RANK")), int(torchrun.variable("WORLD_SIZE"))
        is_alone = size == int(torchrun.variable("LOCAL_WORLD_SIZE"))
        if is_alone and not credentials.token:
            credentials = replace(credentials, token=torchrun.host_token())
        host = config.address or ("127.0.0.1" if is_alone else _address_towards(*torchrun.store_address()))
        _refuse_open_servers(config, credentials, host)
        if not torchrun.shares_its_store():
            torchrun.open_store(config.timeout_seconds)
        role = config.role or ("server" if rank >= size - config.servers else "worker")
        agent = *torchrun.store_address(), f"{torchrun.variable('TORCHELASTIC_RUN_ID')}/{next(_jobs)}"
        return cls(config, folder, size, {rank: role}, host, credentials, agent, work, preload)

    def attempt_store(self) -> "Store":
        """The rendezvous of the servers and workers of this attempt."""
        return self._store(f"attempt-{self.attempt}")

    def job_store(self) -> "Store":
        """What must outlast an attempt."""
        return self._store("job")

    def interface(self) -> str:
        """The name by which gloo and TensorPipe know `host`."""
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == self.host for address in addresses):
                return name
        raise InputError(
            f"no network interface of this host has the address {self.host}: set cluster.address"
        )

    def _store(self, name: str) -> "Store":
        import torch.distributed as dist

        from monolith_torch.ps.transport.rendezvous import JOIN_TIMEOUT

        if self.agent is None:
            store = dist.FileStore(str(self.folder / name))  # a TCPStore would listen on every interface
            store.set_timeout(JOIN_TIMEOUT)
            return store
        host, port, job = self.agent
        shared = dist.TCPStore(host, port, timeout=JOIN_TIMEOUT)
        return dist.PrefixStore(f"monolith_torch/{job}/{name}", shared)


def _refuse_open_servers(config: ClusterConfig, credentials: Credentials, host: str) -> None:
    if config.insecure:
        return
    if config.transport == "rpc" and not is_loopback(host):
        raise InputError(
            f"with RPC, anyone who reaches {host} could run code as you: use cluster.transport=flight and "
            "cluster.token_file=FILE or, on a network that you trust, set cluster.insecure=true"
        )
    if config.transport == "flight" and not credentials.token:
        raise InputError(
            f"without a token, anyone who reaches {host} could read and write your files: give every host "
            "the same cluster.token_file=FILE or, on a network that you trust, set cluster.insecure=true"
        )


def _address_towards(host: str, port: int) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # this picks a route, and sends nothing
        return probe.getsockname()[0]
