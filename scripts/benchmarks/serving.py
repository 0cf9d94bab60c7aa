"""What a delta costs, how fresh the served model is, and what HTTP adds to a prediction.

python -m scripts.benchmarks.serving [deltas] [memory] [freshness] [ranking] [--movielens ml-1m.zip]
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import torch

import monolith_torch as mt
from monolith_torch.data.kafka.sink import open_sink
from monolith_torch.live.client import Client
from monolith_torch.live.jobs import Job
from monolith_torch.live.loop import LiveLoop
from monolith_torch.live.service import HOST, free_port
from monolith_torch.live.users import Users, begin_world, click
from monolith_torch.nn.model_tables import store_of
from scripts.benchmarks.memory.resident import peak_bytes, start_measuring
from scripts.services.install import KAFKA, install_jars
from scripts.services.kafka import Kafka

Row = tuple[str, str, str, str]

_followed: dict[str, Any] = {}


def seconds_of(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def catch_up(run_dir: Path) -> tuple[float, float, float]:
    """In the replica's process: the seconds, the peak rise of memory in MB, and the memory after."""
    before = start_measuring()
    if _followed:
        seconds = seconds_of(_followed["model"].refresh)
    else:
        seconds = seconds_of(lambda: _followed.update(model=mt.load(run_dir, follow=True, poll_every="1h")))
    return seconds, (peak_bytes() - before) / 1e6, megabytes()


def megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6


class Published:
    """A DeepFM with one table of `rows` rows, and a replica of it in another process."""

    def __init__(self, run_dir: Path, rows: int) -> None:
        self.run_dir, self.features = run_dir, mt.Features(["user"], labels=["click"])
        self.model = mt.models.DeepFM(self.features, hidden=[8])
        self.trainer, self.store = mt.Trainer(self.model, run_dir=run_dir), store_of(self.model)
        for ids in np.array_split(np.arange(rows), rows // 100_000):
            self.train(ids)
        self._replica = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def train(self, ids: np.ndarray) -> None:
        examples = self.features.encode(pa.table({"user": ids}), labelled=False)
        self.trainer.optimizer.zero_grad()
        self.model(mt.Batch.from_arrow(self.features, examples)).mean().backward()
        self.trainer.optimizer.step()

    def publish(self) -> tuple[float, float]:
        """The seconds until it is committed, and the size of its rows in MB."""
        seconds = seconds_of(lambda: self.trainer.sync(dense=False))
        return seconds, max(self.run_dir.glob("sync/files/*.arrow")).stat().st_size / 1e6

    def apply(self) -> tuple[float, float, float]:
        return self._replica.submit(catch_up, self.run_dir).result()

    def close(self) -> None:
        self._replica.shutdown()


def deltas(folder: Path) -> Iterator[Row]:
    random = np.random.default_rng(0)
    for rows in (1_000_000, 10_000_000):
        with closing(Published(folder / str(rows), rows)) as run:
            base_seconds, base_size = run.publish()
            run.apply()
            for touched in (10_000, 100_000):
                trials = []
                for _ in range(5):
                    run.train(random.choice(rows, touched, replace=False))
                    trials.append((*run.publish(), *run.apply()[:2]))
                (seconds, size, applying, _), rise = np.median(trials, axis=0), np.max(trials, axis=0)[-1]
                work = f"{touched:,} of {rows:,} rows"
                yield (
                    f"Publish {work}",
                    f"{size:.2f} MB, {1000 * seconds:.0f} ms",
                    f"all rows: {base_size:.0f} MB, {1000 * base_seconds:.0f} ms",
                    f"{seconds / base_seconds:.3f}",
                )
                ours = f"{1000 * applying:.0f} ms, memory up {rise:.1f} MB"
                yield f"Apply {work}", ours, f"its size: {size:.2f} MB", f"{rise / size:.1f}"


def memory(folder: Path, rows: int = 1_000_000, count: int = 1000, churn: int = 2000) -> Iterator[Row]:
    """Each delta removes `churn` ids, adds as many, and updates others."""
    random, samples = np.random.default_rng(0), []
    with closing(Published(folder / "churn", rows)) as run:
        for first in range(0, count * churn, churn):
            run.store.remove("user", np.arange(first, first + churn))
            kept = random.integers(first + churn, first + rows, 3 * churn)
            run.train(np.concatenate([kept, np.arange(first + rows, first + rows + churn)]))
            run.publish()
            disk = sum(file.stat().st_size for file in run.run_dir.glob("sync/*/*")) / 1e6
            samples.append((run.apply()[-1], megabytes(), disk))
    early, late = np.max(samples[count // 10 : count // 5], axis=0), np.max(samples[-count // 10 :], axis=0)
    for name, before, after in zip(
        ("Replica's memory", "Trainer's memory", "Disk"), early, late, strict=True
    ):
        yield (
            f"{name}, deltas 900 to 1,000",
            f"{after:.0f} MB",
            f"100 to 200: {before:.0f} MB",
            f"{after / before:.2f}",
        )


def freshness(folder: Path, clicks: int = 300, *, is_early: bool = False) -> Iterator[Row]:
    """A new user clicks every 0.2 s or so, amid other traffic.

    Its prediction has changed once it differs from that of a user who never came, in the same request.
    With an early join its request has lowered it already. It clicks after that, and half must be made up.
    """
    if is_early:
        install_jars(KAFKA)
    world, training = begin_world(folder, seed=0)
    random, item = np.random.default_rng(0), {"item_id": 0, "price": 10.0}
    waiting: dict[str, tuple[float, float]] = {}  # when each clicked, and the gap that it must rise above
    shown: list[str] = []
    delays: list[float] = []
    with (
        Kafka(folder / "kafka") if is_early else nullcontext() as kafka,
        LiveLoop.running(folder, training, broker=kafka and kafka.address, is_early=is_early) as loop,
        closing(loop.connect()) as client,
        open_sink(loop.action_log) as actions,
    ):
        users = Users(world, client, actions, mt.load(loop.run_dir))
        while len(delays) < clicks:
            users.visit(5)
            if (count := len(delays) + len(waiting) + len(shown)) < clicks and random.random() < 0.25:
                shown.append(f"new-{count}")
                client.predict(item | {"user_id": shown[-1], "request_id": shown[-1]})
            other, *own = client.predict(item | {"user_id": ["never came", *shown, *waiting]})
            for user, gap in zip([*shown, *waiting], np.subtract(own, other), strict=True):
                if user in shown:
                    if not is_early or gap < -1e-5:
                        shown.remove(user)
                        waiting[user] = time.monotonic(), gap / 2 if is_early else 0.0
                        click(actions, user)
                elif (gap > waiting[user][1]) if is_early else abs(gap) > 1e-5:
                    delays.append(time.monotonic() - waiting.pop(user)[0])
                elif time.monotonic() - waiting[user][0] > 120:
                    raise RuntimeError(f"the click of {user} never reached the server")
            time.sleep(0.03)
    median, p99 = np.percentile(delays, [50, 99])
    ours = f"median {median:.1f} s, p99 {p99:.1f} s, worst {max(delays):.1f} s"
    yield (
        f"From a click to a changed prediction, {clicks} clicks",
        ours,
        "window and interval: 2 s",
        f"{p99 / 2:.2f}",
    )


def ranking(run_dir: Path, inputs: dict[str, Any], rounds: int = 2000) -> Iterator[Row]:
    """The three take turns, so that all meet the same machine."""
    port, predictor = free_port(), mt.load(run_dir)
    features, server = (
        predictor.features,
        Job("server", run_dir, "serve", f"run_dir={run_dir}", f"port={port}"),
    )
    batch = mt.Batch.from_arrow(features, features.encode(features.tabulate(inputs), labelled=False))
    try:
        with closing(Client(HOST, port)) as client, torch.no_grad():
            while not client.is_ready():
                server.revive()
                time.sleep(0.1)
            ways = (
                lambda: client.predict(inputs),
                lambda: predictor.predict(inputs),
                lambda: predictor.model(batch),
            )
            http, whole, forward = 1000 * np.median(
                [list(map(seconds_of, ways)) for _ in range(rounds)], axis=0
            )
    finally:
        server.stop()
    work = f"Rank 500 over HTTP, {len(features.ids)} id features"
    yield work, f"{http:.2f} ms", f"`predict`: {whole:.2f} ms", f"{http / whole:.2f}"
    yield work, f"{http:.2f} ms", f"`forward` alone: {forward:.2f} ms", f"{http / forward:.2f}"


def synthetic_ranking(folder: Path) -> Iterator[Row]:
    data = mt.data.synthetic(100_000)
    mt.Trainer(mt.models.DeepFM(data.features), progress=False).fit(data).save(folder / "synthetic")
    yield from ranking(
        folder / "synthetic", {"user_id": 7, "item_id": list(range(500)), "price": [9.5] * 500}
    )


def movielens(folder: Path, path: Path) -> Iterator[Row]:
    data = mt.data.movielens(path)
    mt.Trainer(mt.models.DeepFM(data.features), progress=False).fit(data).save(folder / "movielens")
    yield from ranking(folder / "movielens", {"user_id": 196, "movie_id": list(range(1, 501))})


def main() -> None:
    parts = {"deltas": deltas, "memory": memory, "freshness": freshness, "ranking": synthetic_ranking}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--movielens", type=Path, help="rank on this file")
    arguments = parser.parse_args()
    if arguments.movielens:
        parts["ranking"] = lambda folder: movielens(folder, arguments.movielens)
    torch.set_num_threads(1)
    print("| Work | Ours | Peer | Ratio |\n|---|---|---|---|")
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            for row in parts[name](Path(folder)):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
