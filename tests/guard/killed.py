"""python -m tests.guard.killed FOLDER WORKERS KILL END: a run with a burst, killed as it commits a file.

KILL is a part of a file's path, and which of those files: `holds/:2`. A minus means just before it.
"""

import os
import signal
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing

import monolith_torch as mt
from monolith_torch.io import StoragePath
from tests.guard.played import FAULTS
from tests.guard.runs import FEATURES, history, played, rows, trainer_of


def kill_at(part, count):
    create, made = StoragePath.create, []

    @contextmanager
    def creating(self, **options):
        is_counted = part in self.path and (part == "holds/" or self.path.endswith(".json"))
        made.extend([self] * is_counted)
        if is_counted and len(made) == -count:
            os.killpg(os.getpgrp(), signal.SIGKILL)
        with create(self, **options) as file:
            yield file
        if is_counted and len(made) == count:
            os.killpg(os.getpgrp(), signal.SIGKILL)

    StoragePath.create = creating


def work(rank, folder, workers, kill, stop):
    if kill:
        kill_at(kill.partition(":")[0], int(kill.partition(":")[2]))
    if workers > 1:
        dist.init_process_group(
            "gloo", f"file://{folder}/group-{os.getppid()}", rank=rank, world_size=workers
        )
    torch.manual_seed(0)
    model = mt.models.DeepFM(FEATURES, dim=4, hidden=[8])
    with mt.ps.local_cluster(model, 2) if workers > 1 else nullcontext():
        options = {"group": dist.group.WORLD, "batch_size": 500} if workers > 1 else {}
        trainer = trainer_of(
            folder / "run", model, resume=True, sync_every=1, dense_sync_every=1, snapshot_every=8, **options
        )
        stream = played(rows(0, 10), FAULTS["flipped labels"](rows(10, 40)), rows(40, stop))
        trainer.fit(history()).fit_online(stream, drain=True)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    arguments = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
    if arguments[1] == 1:
        work(0, *arguments)
    else:
        torch.multiprocessing.spawn(work, arguments, nprocs=arguments[1])
