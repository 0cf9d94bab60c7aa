"""The life of a server and of a worker, from joining the cluster on."""

import os
import threading
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from monolith_torch.ps.calls import Caller, Responder
from monolith_torch.ps.client import ShardedStore
from monolith_torch.ps.config import Worker
from monolith_torch.ps.membership import Membership, listening_on
from monolith_torch.ps.plan import Plan
from monolith_torch.ps.recovery import RecoverableStore
from monolith_torch.ps.roster import Roster
from monolith_torch.ps.server import shard_methods
from monolith_torch.table.change import Shard
from monolith_torch.table.local_store import LocalStore

HAS_RUN = "has-run"  # a key that is set from the moment that work may have begun


def run_server(plan: Plan, rank: int, notes: Path) -> None:
    # Before joining, since the others wait for a newcomer only briefly once they have seen it.
    store: LocalStore | None = RecoverableStore.recover(notes)
    roster = Roster(plan.meeting(), rank, plan.size, "server")
    group = roster.gather(plan.config.timeout_seconds, bool)
    if store is None:
        shard = Shard(group.index, group.servers)
        store = RecoverableStore(shard, notes) if plan.config.recovery == "shard" else LocalStore(shard=shard)
    Membership(plan, roster, group, Responder(shard_methods(store))).serve()


def run_worker(plan: Plan, rank: int, stop: threading.Event) -> tuple[int, Any]:
    """This worker's number, and what its work returned."""
    assert plan.work is not None
    meeting = plan.meeting()
    is_restart = meeting.check([HAS_RUN])  # before the group can form, so all workers read the same
    roster = Roster(meeting, rank, plan.size, "worker")
    group = roster.gather(plan.config.timeout_seconds, bool)
    store = ShardedStore(Caller(Membership(plan, roster, group, None), group.servers))
    worker = Worker(store, None, stop, is_restart)
    if "OMP_NUM_THREADS" not in os.environ:
        cores = len(psutil.Process().cpu_affinity()) if psutil.LINUX else torch.get_num_threads()
        torch.set_num_threads(max(cores // group.workers, 1))
    if group.workers > 1:
        with listening_on(plan.interface()):
            dist.init_process_group(
                "gloo",
                store=dist.PrefixStore(f"{group.name}/workers", plan.meeting()),
                rank=group.index,
                world_size=group.workers,
                timeout=timedelta(seconds=plan.config.timeout_seconds),
            )
        worker.group = dist.group.WORLD
    meeting.set(HAS_RUN, "yes")
    value = plan.work(worker)
    if worker.group is not None:
        dist.barrier()  # the servers go when any worker has
    return group.index, value
