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
    """See docs/cluster.md.

    Args:
        launcher: Who starts the processes: nobody ("none"), this command ("local") or "torchrun".
        servers: The number of parameter servers. Under torchrun they are the last ranks.
        workers: The number of workers. Under torchrun it is not set: every other rank is one.
        transport: "flight", or "rpc", which runs whatever anyone who reaches its ports sends.
        recovery: After a server's death, everything returns to the last snapshot ("replay"), or only that
            server does ("shard").
        max_restarts: The run fails when more processes than this die within an hour.
        timeout: How long a process waits for another.
        role: Under torchrun, makes this process a "server" or a "worker", whatever its rank.
        address: Under torchrun, where this host listens. By default on loopback or, with several hosts,
            where it reaches torchrun from.
        token_file, tls_certificate, tls_key: Files that secure the Flight transport.
        insecure: Lets a cluster that reaches beyond this host do without a token.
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
            raise InputError("under torchrun every rank that is no server is a worker: drop cluster.workers")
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
