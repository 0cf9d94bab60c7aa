"""A replica's rows, and its reload to a run in which every row differs."""

import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import monolith_torch as mt
from monolith_torch.serving.live_predictor import LivePredictor
from scripts.benchmarks.memory.resident import peak_bytes, resident_bytes, start_measuring
from scripts.benchmarks.memory.tables import DIM

FEATURES = mt.Features(["item"], labels=["click"])
CANDIDATES, REST_SECONDS = 50, 0.01


def publish(run_dir: Path, rows: int, precision: str, seed: int) -> None:
    torch.manual_seed(seed)
    model = mt.models.DCNv2(FEATURES, dim=DIM, hidden=[8])
    assert model.tables["item"].config.dim == DIM
    options = {"sync_every": "1h", "sync_precision": precision, "progress": False}
    trainer = mt.Trainer(model, run_dir=run_dir, overwrite=True, **options)
    trainer.fit(mt.data.frame({"item": np.arange(100), "click": np.arange(100) % 2}, features=FEATURES))
    for ids in torch.arange(rows).split(500_000):
        model.tables["item"].assign(ids, torch.randn(len(ids), DIM))
    trainer.save()
    # A trainer that resumes begins with a base.
    mt.Trainer(model, run_dir=run_dir, resume=True, **options).sync()


def _request_seconds(model: LivePredictor, rows: int, is_over: threading.Event) -> list[float]:
    random, seconds = np.random.default_rng(0), []
    while not is_over.wait(REST_SECONDS):
        started = time.perf_counter()
        model.predict({"item": random.integers(rows, size=CANDIDATES)})
        seconds.append(time.perf_counter() - started)
    return seconds


def reload(precision: str, rows: int) -> list[str]:
    torch.set_num_threads(1)
    trainers = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with trainers, tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small"), Path(folder, "large")
        trainers.submit(publish, small, 100_000, precision, 0).result()
        trainers.submit(publish, large, rows, precision, 0).result()
        with mt.load(small, follow=True) as model:  # loads the kernels
            model.predict({"item": np.arange(CANDIDATES)})
        del model
        empty = start_measuring()
        with mt.load(large, follow=True, poll_every="1h") as model:
            size, old = resident_bytes() - empty, model.model.tables["item"].read([rows - 1])
            trainers.submit(publish, large, rows, precision, 1).result()
            threading.Timer(3, (is_over := threading.Event()).set).start()
            calm = _request_seconds(model, rows, is_over)
            start_measuring()
            is_over, started = threading.Event(), time.perf_counter()
            threading.Thread(target=lambda: (model.refresh(), is_over.set())).start()
            busy = _request_seconds(model, rows, is_over)
            seconds, peak = time.perf_counter() - started, peak_bytes() - empty
            table = model.model.tables["item"]
            assert len(table) == rows and not table.read([rows - 1]).equal(old)
    latencies = [f"{1000 * np.median(each):.1f} and {1000 * max(each):.0f} ms" for each in (calm, busy)]
    return [precision, f"{size / rows:.1f}", f"{peak / size:.2f}", f"{seconds:.1f} s", *latencies]
