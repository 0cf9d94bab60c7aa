"""What histories of 50 cost beside reading their events, in time and in memory."""

import multiprocessing
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import monolith_torch as mt

RECENT = mt.features.History("recent", key="user", of=["item", "click"], length=50)
BATCH = 4096


def write(path: Path, events: int) -> None:
    """A user has 100 events on average, and the busiest tens of thousands."""
    random = np.random.default_rng(0)
    table = pa.table(
        {
            "user": (random.random(events) ** 2 * (events // 100)).astype(int),
            "item": (random.random(events) ** 3 * 100_000).astype(int),
            "click": random.integers(2, size=events),
            "at": 1_700_000_000 + np.arange(events) // 10,
        }
    )
    (pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table)(table, path)


def measure(path: Path) -> dict[str, float]:
    figures: dict[str, float] = {}

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        """The memory leaves out the pages of files, which the system takes back when it needs them."""
        done, process = threading.Event(), psutil.Process()

        def watch() -> None:
            while not done.wait(0.02):
                memory = process.memory_info()
                figures[f"{name}, MB"] = max(
                    figures.get(f"{name}, MB", 0), (memory.rss - memory.shared) / 1e6
                )

        threading.Thread(target=watch).start()
        started = time.perf_counter()
        yield
        figures[f"{name}, s"] = time.perf_counter() - started
        done.set()

    options = {"labels": ["click"], "timestamp": "at"}
    few = {"user": [1, 1], "item": [1, 2], "click": [0, 1], "at": [0, 1]}
    data = mt.data.frame(few, ids=["user", "item", RECENT], **options)
    mt.Trainer(mt.models.DIN(data.features), progress=False).fit(data)  # which loads the kernels
    with timed("load"):
        plain = mt.data.files(path, ids=["user", "item"], **options)
    with timed("batches"):
        rows = sum(map(len, plain.batches(BATCH)))
    data, past = plain.with_features(data.features), mt.models.DIN(data.features).past
    with timed("build"):
        index = past.index(data)
    with timed("store"):
        past.add(data, index.placement, -np.inf)
    with timed("batches with histories"):
        events = sum(len(batch.past.ids()["recent.item"].ids) for batch in index.batches(data, BATCH))
    load, batches, build, store, whole = (figures[name] for name in figures if name.endswith(", s"))
    added = {"build": build, "and store": build + store, "and fill batches": build + store + whole - batches}
    ratios = {f"{name} / read": seconds / (load + batches) for name, seconds in added.items()}
    return figures | ratios | {"events a row": events / rows}


def main(*sizes: str) -> None:
    columns = {}
    with tempfile.TemporaryDirectory() as folder:
        for events in map(int, sizes or ["10_000_000"]):
            for path in (Path(folder, "log.csv"), Path(folder, "log.parquet")):
                with ProcessPoolExecutor(
                    1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
                ) as pool:
                    pool.submit(write, path, events).result()
                    runs = [pool.submit(measure, path).result() for _ in range(3)]
                columns[f"{events:,} {path.suffix}"] = pd.DataFrame(runs).median()
    print(pd.DataFrame(columns).round(2).to_string())
