"""The steps of a trainer while it takes a full snapshot."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import monolith_torch as mt
from scripts.benchmarks.memory.resident import peak_bytes, start_measuring
from scripts.benchmarks.memory.tables import DIM

TABLES, BATCH, STEPS, SNAPSHOT_AT = 26, 4096, 1500, 100


class _Timer(mt.callbacks.Callback):
    """From the end of one step to the end of the next, with all that callbacks do in between."""

    def __init__(self, run_dir: str) -> None:
        self._run_dir, self.ends, self.memory = run_dir, [], [0, 0]

    def on_step(self, trainer: mt.Trainer, step: mt.callbacks.Step) -> None:
        self.ends.append(time.perf_counter())
        if len(self.ends) == SNAPSHOT_AT // 2:
            self.memory[0] = start_measuring()
        if len(self.ends) > SNAPSHOT_AT and len(self.ends) % 10 == 0 and self._is_saved():
            self.memory[1], self.versions = peak_bytes(), mt.versions(self._run_dir)
            trainer.stop.set()

    def _is_saved(self) -> bool:
        return any(Path(self._run_dir, "snapshots").glob("*.json"))


def full_snapshot(rows: int) -> list[str]:
    """Ids are uniform, so nearly every row that a step trains has yet to be written."""
    random, names, own_rows = np.random.default_rng(0), [f"f{n}" for n in range(TABLES)], rows // TABLES
    features = mt.Features(names, labels=["click"])

    def examples(steps: int) -> mt.data.Dataset:
        columns = {name: random.integers(own_rows, size=steps * BATCH) for name in names}
        return mt.data.frame(columns | {"click": random.integers(2, size=steps * BATCH)}, features=features)

    model = mt.models.DeepFM(features, dim=DIM, hidden=[32])
    mt.Trainer(model, batch_size=BATCH, progress=False).fit(examples(2))
    for name in names:
        model.tables[name].assign(torch.arange(own_rows), torch.randn(own_rows, DIM + 1) / 100)
    with tempfile.TemporaryDirectory() as folder:
        timer = _Timer(folder)
        options = {"batch_size": BATCH, "snapshot_every": SNAPSHOT_AT, "progress": False}
        mt.Trainer(model, run_dir=folder, callbacks=[timer], **options).fit(examples(STEPS))
    first = timer.versions.iloc[0]
    assert first["step"] == SNAPSHOT_AT and first["bytes"] > 8 * DIM * rows, first
    steps = np.diff(timer.ends)
    before, during = steps[SNAPSHOT_AT // 2 : SNAPSHOT_AT - 1], steps[SNAPSHOT_AT - 1 :]
    times = [np.median(before), first["pause_seconds"], np.median(during), during.max()]
    rise = f"{np.diff(timer.memory)[0] / 2**20:.0f} MiB"
    return [f"{rows:,}", *(f"{1000 * each:.0f} ms" for each in times), f"{during.sum():.0f} s", rise]
