"""python -m tests.past.two_workers FOLDER STEP: files and then a stream, killed whole after that step."""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing

import monolith_torch as mt
from tests.past.reference import Replayed, Witness, features_of, random_log

FEATURES, FILE, STREAM = features_of(), random_log(7, 120), random_log(8, 120, users=20, seconds=6)
STREAM = STREAM.assign(at=STREAM["at"] + 400, row=STREAM.row + 120)


class Notes(mt.callbacks.Callback):
    def __init__(self, path, last_step):
        self.path, self.last_step = path, last_step

    def on_step(self, trainer, step):
        seen = trainer.model.seen[-len(step.batch) :] if step.batch else []
        with self.path.open("a") as file:
            file.writelines(json.dumps([trainer.step, *each]) + "\n" for each in seen)
        dist.barrier()
        if trainer.step == self.last_step:
            os.killpg(os.getpgrp(), signal.SIGKILL)


def work(rank, folder, last_step):
    dist.init_process_group("gloo", f"file://{folder}/group-{last_step}", rank=rank, world_size=2)
    model, notes = (
        Witness(FEATURES),
        Notes(folder / f"{'resumed' if not last_step else 'killed'}-{rank}.seen", last_step),
    )
    with mt.ps.local_cluster(model, 2):
        options = {"run_dir": folder / "run", "resume": True, "snapshot_every": 2, "progress": False}
        trainer = mt.Trainer(model, batch_size=10, group=dist.group.WORLD, callbacks=[notes], **options)
        trainer.fit(mt.data.frame(FILE, features=FEATURES), shuffle=True)
        trainer.fit_online(Replayed(STREAM, FEATURES), drain=True)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.spawn(work, (Path(sys.argv[1]), int(sys.argv[2])), nprocs=2)
