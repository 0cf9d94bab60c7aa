"""The main functions of a server and of a worker, from joining the cluster on."""

import hmac
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from monolith_torch.cores import available_cores
from monolith_torch.errors import InputError
from monolith_torch.ps.calls import Caller, Responder
from monolith_torch.ps.client import ShardedStore
from monolith_torch.ps.config import Worker
from monolith_torch.ps.launch import torchrun
from monolith_torch.ps.launch.plan import LaunchPlan
from monolith_torch.ps.recovery import RecoverableStore
from monolith_torch.ps.server import shard_methods
from monolith_torch.ps.transport.interface import PeerLostError
from monolith_torch.ps.transport.reconnecting import ReconnectingTransport, listening_on
from monolith_torch.ps.transport.rendezvous import Group, Rendezvous, StoreLog
from monolith_torch.table.change import Shard
from monolith_torch.table.local_store import LocalStore

SUPERVISORS = "supervisors"

_BEGUN = "begun"


def run_server(plan: LaunchPlan, rank: int, notes: Path) -> None:
    # Before joining, since the others wait for a newcomer only briefly once they have seen it.
    store: LocalStore | None = RecoverableStore.recover(notes)
    rendezvous = Rendezvous(plan.attempt_store(), rank, plan.size, "server")
    group = rendezvous.gather(plan.config.timeout_seconds)
    if store is None:
        shard = Shard(group.index, group.servers)
        store = RecoverableStore(shard, notes) if plan.config.recovery == "shard" else LocalStore(shard=shard)
    ReconnectingTransport(plan, rendezvous, group, Responder(shard_methods(store))).serve()


def run_worker(plan: LaunchPlan, rank: int, stop: threading.Event) -> tuple[int, Any]:
    """This worker's number, and what its work returned."""
    assert plan.work is not None
    job_store = plan.job_store()
    is_restart = job_store.check([_BEGUN])  # before the group can form, so all workers read the same
    rendezvous = Rendezvous(plan.attempt_store(), rank, plan.size, "worker")
    try:
        group = rendezvous.gather(plan.config.timeout_seconds, stop.is_set)
    except TimeoutError:
        if stop.is_set():
            raise KeyboardInterrupt from None  # there is nothing to save yet
        raise
    caller = Caller(ReconnectingTransport(plan, rendezvous, group, None), group.servers)
    store = ShardedStore(caller, only_client=group.workers == 1)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(min(torch.get_num_threads(), available_cores()) // group.workers, 1))
    local_rank = int(torchrun.variable("LOCAL_RANK")) if plan.agent else rank
    with _process_group(plan, group) as workers:
        worker = Worker(store, workers, stop, is_restart, lambda: job_store.set(_BEGUN, ""), local_rank)
        value = plan.work(worker)
        if stop.is_set():
            # Its supervisor says so too, but perhaps only after the others have taken this for a normal end.
            StoreLog(job_store, SUPERVISORS).append("stop")
        return group.index, value


@contextmanager
def _process_group(plan: LaunchPlan, group: Group) -> Iterator[dist.ProcessGroup | None]:
    if group.workers == 1:
        yield None
        return
    try:
        with listening_on(plan.interface()):
            dist.init_process_group(
                "gloo",
                store=dist.PrefixStore(f"{group.name}/workers", plan.attempt_store()),
                rank=group.index,
                world_size=group.workers,
                timeout=timedelta(seconds=plan.config.timeout_seconds),
            )
        _authenticate_workers(plan, group)
        yield dist.group.WORLD
        dist.barrier()  # the servers go when any worker has
    except RuntimeError as error:
        # Gloo's errors have no class of their own.
        if isinstance(error, dist.DistError) or "gloo/" in str(error):
            raise PeerLostError(f"no answer from another worker: {error}") from None
        raise


def _authenticate_workers(plan: LaunchPlan, group: Group) -> None:
    """Gloo gives a worker's place to whoever connects first, and workers unpickle what they send each other.

    It never connects again, so each end of each connection shows, once, that it has the token.
    """

    def proof(sender: int, receiver: int) -> bytes:
        return (plan.credentials.scoped(f"{group.name}/{sender}-to-{receiver}").token or "").encode()

    if not plan.credentials.token:
        return
    sent = b"".join(proof(group.index, other) for other in range(group.workers))
    expected = b"".join(proof(other, group.index) for other in range(group.workers))
    received = torch.empty(len(expected), dtype=torch.uint8)
    dist.all_to_all_single(received, torch.frombuffer(bytearray(sent), dtype=torch.uint8))
    if not hmac.compare_digest(received.numpy().tobytes(), expected):
        raise InputError("a process that lacks this cluster's token has connected as a worker")
