"""The settings of a cluster, and what it hands to each worker. Nothing here imports torch."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from monolith_torch.durations import to_seconds
from monolith_torch.errors import InputError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from monolith_torch.table.store import Store

_CHOICES = {
    "launcher": ("none", "local", "torchrun"),
    "transport": ("flight", "rpc"),
    "recovery": ("replay", "shard"),
    "role": (None, "server", "worker"),
}


@dataclass(kw_only=True)
class ClusterConfig:
    """The settings of a cluster of workers and parameter servers.

    Args:
        launcher: What starts the processes: "none" (train in one process), "local" (this command) or
            "torchrun".
        servers: The number of parameter servers. Under torchrun they are the last ranks.
        workers: The number of workers. Leave it out under torchrun, where every rank that is not a server is
            a worker.
        transport: How workers call servers: "flight" (Arrow Flight) or "rpc" (PyTorch RPC, unauthenticated).
            With "rpc", anyone who can reach its ports can run code.
        recovery: What returns to the last snapshot when a server dies: everything ("replay") or that server
            ("shard").
        max_restarts: The number of process restarts within an hour beyond which the run fails.
        timeout: How long a process waits for another, such as "30m".
        role: Under torchrun, makes this process a "server" or a "worker" regardless of its rank.
        address: Under torchrun, the address that this host listens on. The default is loopback or, with
            several hosts, the address from which it reaches torchrun.
        token_file: A file with the secret token that authenticates Flight calls, the same on all hosts.
        tls_certificate: A certificate file, issued to "monolith-torch", that turns on TLS for Flight.
        tls_key: The file with the private key of `tls_certificate`.
        insecure: Allows a cluster that listens beyond loopback to run without a token.

    Raises:
        InputError: A setting is out of range, or does not apply to the launcher or the transport.
    """

    launcher: str = "none"
    servers: int = 0
    workers: int = 1
    transport: str = "flight"
    recovery: str = "replay"
    max_restarts: int = 20
    timeout: str = "30m"
    role: str | None = None
    address: str | None = None
    token_file: str | None = None
    tls_certificate: str | None = None
    tls_key: str | None = None
    insecure: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"cluster.{name}={value} must be one of {', '.join(filter(None, choices))}")
        for name, least in (("servers", 0), ("workers", 1), ("max_restarts", 0)):
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise InputError(f"cluster.{name}={value} must be a whole number, at least {least}")
        if self.timeout_seconds < 1:
            raise InputError(f"cluster.timeout={self.timeout} must be at least a second")
        self._check_layout()
        self._check_security()

    @property
    def timeout_seconds(self) -> float:
        return to_seconds(self.timeout, "cluster.timeout")

    def _check_layout(self) -> None:
        if self.launcher == "none" and (self.servers, self.workers) != (0, 1):
            raise InputError("cluster.servers and cluster.workers need cluster=local")
        if self.launcher == "torchrun" and self.workers != 1:
            raise InputError(
                "under torchrun every rank that is not a server is a worker: drop cluster.workers"
            )
        if self.launcher != "torchrun" and (self.role or self.address):
            raise InputError("cluster.role and cluster.address need cluster=torchrun")
        if self.launcher != "none" and not self.servers:
            raise InputError("a cluster needs cluster.servers=1 or more; cluster=none trains in one process")

    def _check_security(self) -> None:
        if self.transport != "flight" and (self.token_file or self.tls_certificate or self.tls_key):
            raise InputError("RPC takes no token and no TLS: set cluster.transport=flight")
        if bool(self.tls_certificate) != bool(self.tls_key):
            raise InputError("TLS needs both cluster.tls_certificate and cluster.tls_key")


@dataclass
class Worker:
    """What a training program needs of the cluster around it.

    Args:
        store: The rows on the parameter servers, or None if there are none.
        group: The process group of all workers, or None if there is one worker.
        stop: Set when the run should take a snapshot and end.
        is_restart: Whether an earlier worker has called `mark_begun`, so that this one should resume.
        mark_begun: To be called once the run's folder has been opened.
        local_rank: Its number among the processes of its host.
    """

    store: "Store | None" = None
    group: "ProcessGroup | None" = None
    stop: threading.Event = field(default_factory=threading.Event)
    is_restart: bool = False
    mark_begun: Callable[[], None] = lambda: None
    local_rank: int = 0
