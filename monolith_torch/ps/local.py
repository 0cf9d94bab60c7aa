"""Parameter servers for a training loop of the user's own."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist
from torch import nn

from monolith_torch.errors import InputError
from monolith_torch.nn.model_tables import attach, rows_in, store_of
from monolith_torch.ps.calls import Caller
from monolith_torch.ps.client import ShardedStore
from monolith_torch.ps.config import ClusterConfig
from monolith_torch.ps.host_group import host_group
from monolith_torch.ps.launch.launcher import Launch
from monolith_torch.ps.launch.plan import LaunchPlan
from monolith_torch.ps.transport.interface import PeerLostError
from monolith_torch.ps.transport.reconnecting import ReconnectingTransport
from monolith_torch.ps.transport.rendezvous import Rendezvous
from monolith_torch.table.local_store import LocalStore

logger = logging.getLogger(__name__)


class LocalCluster:
    """What `local_cluster` yields."""

    def __init__(self, plan: LaunchPlan) -> None:
        self._plan, self._job_store = plan, plan.job_store()

    @property
    def pids(self) -> list[int]:
        """The current process id of each server."""
        return [int(self._job_store.get(f"pid/{rank}")) for rank in self._plan.roles]

    def __repr__(self) -> str:
        return f"<LocalCluster: servers={self._plan.config.servers}, transport={self._plan.config.transport}>"


@contextmanager
def local_cluster(
    model: nn.Module,
    servers: int = 1,
    *,
    transport: str = ClusterConfig.transport,
    recovery: str | None = None,
) -> Iterator[LocalCluster]:
    """Moves a model's embedding rows to parameter servers on this host, for the length of a `with` block.

    When the block ends, the rows move back into the model. If `torch.distributed` is initialized, every rank
    must enter the block before it wraps the model in `DistributedDataParallel`. All ranks then share one set
    of servers, which starts with rank 0's rows.

    Args:
        model: A module with dynamic tables.
        servers: The number of server processes. They listen on loopback only.
        transport: "flight", which is authenticated by a new token, or "rpc", through which any user of this
            host can run code.
        recovery: With "shard", a server that dies is replaced, and its rows return to the last snapshot that
            a `Trainer` took. With None, its rows are lost.

    Yields:
        The cluster, whose `pids` are the servers' process ids.

    Raises:
        InputError: An argument is invalid, the model has no dynamic table, its rows are already on servers,
            or the ranks are on several hosts.
        ConnectionError: A server has died, and is not replaced.
    """
    if recovery not in (None, "shard"):
        raise InputError(
            f"recovery={recovery!r} must be None or 'shard': only cluster=local can run a loop again"
        )
    if not rows_in(model) or not isinstance(store_of(model), LocalStore):
        raise InputError("the model has no dynamic table, or has its tables on parameter servers already")
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    config = ClusterConfig(
        launcher="local",
        servers=servers,
        workers=ranks,
        transport=transport,
        recovery=recovery or ClusterConfig.recovery,
    )
    if ranks > 1:
        _share_seeds(model)
    with ExitStack() as stack:
        plan, store = _connect(config, rank, stack)
        try:
            attach(model, store, move_rows=rank == 0)
            _wait_for_all(config)
            yield LocalCluster(plan)
            _wait_for_all(config)
        except BaseException:
            # Also after Ctrl-C in a notebook, what was learned should stay with the model.
            try:
                attach(model, LocalStore())
            except PeerLostError:
                logger.warning("The model's rows were lost with a server. Resume from a snapshot.")
                attach(model, LocalStore(), move_rows=False)
            raise
        attach(model, LocalStore())
        _wait_for_all(config)


def _share_seeds(model: nn.Module) -> None:
    """Each rank has drawn its own, and those of rank 0 go with its rows."""
    seeds = [rows.seeds for rows in rows_in(model)]
    dist.broadcast_object_list(seeds, group=_all_ranks())
    for rows, own in zip(rows_in(model), seeds, strict=True):
        rows.reseed(own)


def _connect(config: ClusterConfig, rank: int, stack: ExitStack) -> tuple[LaunchPlan, ShardedStore]:
    shared: list[Any] = [None, None]
    if rank == 0:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="monolith-torch-"))
        plan = LaunchPlan.make(config, Path(folder), work=None)
        shared = [plan, stack.enter_context(closing(Launch(plan))).process.pid]
    if config.workers > 1:
        dist.broadcast_object_list(shared, group=_all_ranks())
    plan, pid = shared
    if not plan.folder.exists():
        raise InputError("local_cluster needs all ranks on one host. For several, use cluster=torchrun")
    supervisor = psutil.Process(pid)

    def is_over() -> bool:
        try:
            return supervisor.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    rendezvous = Rendezvous(plan.attempt_store(), rank, plan.size, "worker")
    group = rendezvous.gather(config.timeout_seconds, is_over)
    transport = stack.enter_context(closing(ReconnectingTransport(plan, rendezvous, group, None, is_over)))
    return plan, ShardedStore(Caller(transport, config.servers), only_client=config.workers == 1)


def _wait_for_all(config: ClusterConfig) -> None:
    if config.workers > 1:
        dist.barrier(_all_ranks())


def _all_ranks() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return host_group(dist.group.WORLD)
