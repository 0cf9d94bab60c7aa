"""Bursts of bad examples on Apache Kafka, between a default online trainer and its model server.

The served AUC is that of rows which no one trains on, asked for over HTTP five times a second. After the
first burst of each kind the run is left to itself. After the second it gets `rollback skip=true`.
"""

import json
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import orjson
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from kafka import KafkaProducer
from sklearn.metrics import roc_auc_score

import monolith_torch as mt
from monolith_torch.checkpoint import tensor_file
from monolith_torch.checkpoint.snapshots import require_snapshot
from monolith_torch.data.datasets.synthetic import World
from monolith_torch.live.client import Client
from monolith_torch.live.jobs import Job
from monolith_torch.live.service import HOST, free_port
from monolith_torch.live.topics import create_topics
from scripts.services.kafka import Kafka
from tests.guard.played import FAULTS, raw_rows

_HISTORY, _PROBE, _PARTITIONS = 300_000, 10_000, 2
_TICK, _BEFORE, _BURST, _AFTER_COMMAND, _PATIENCE = 0.2, 5, 15, 3, 150


class Traffic:
    """It notes which offsets of each partition are bad."""

    def __init__(
        self, rows: pa.Table, probe: pa.Table, rate: int, producer: KafkaProducer, port: int
    ) -> None:
        self._rows, self._size, self._producer, self._port = rows, round(rate * _TICK), producer, port
        self._client, self._clicks = Client(HOST, port), probe["click"].to_numpy()
        self._probe = {name: probe[name].to_numpy().copy() for name in ("user_id", "item_id", "price")}
        self.are_bad: list[bool] = []

    def tick(self, fault: str | None = None) -> tuple[float, float, bool]:
        """The time, the served AUC, and whether the server says that it is held."""
        started, sent = time.monotonic(), len(self.are_bad)
        rows = self._rows.slice(sent, self._size)
        for place, row in enumerate((FAULTS[fault](rows) if fault else rows).to_pylist(), sent):
            self._producer.send("examples", orjson.dumps(row), partition=place % _PARTITIONS)
        self.are_bad += [fault is not None] * len(rows)
        auc = roc_auc_score(self._clicks, self._client.predict(self._probe))
        with urlopen(f"http://{HOST}:{self._port}/healthz") as answer:
            is_held = json.load(answer)["status"] == "held"
        time.sleep(max(started + _TICK - time.monotonic(), 0))
        return started, auc, is_held

    def during(self, seconds: float, fault: str | None = None) -> list[tuple[float, float, bool]]:
        return [self.tick(fault) for _ in range(round(seconds / _TICK))]


def burst(traffic: Traffic, run_dir: Path, fault: str, by_command: bool) -> dict[str, object]:
    usual, began = traffic.during(_BEFORE)[-1][1], time.monotonic()
    seen, ended = traffic.during(_BURST, fault), time.monotonic()
    if by_command:
        seen += traffic.during(_AFTER_COMMAND)
        if seen[-1][2]:
            mt.rollback(run_dir, skip=True)
    while any(held for *_, held in seen[-15:]) and time.monotonic() < ended + _PATIENCE:
        seen.append(traffic.tick())
    times, aucs, are_held = map(np.array, zip(*seen, strict=True))
    alarm = times[are_held][0] if are_held.any() else np.nan
    return {
        "burst": fault,
        "then": "rollback" if by_command else "nothing",
        "usual AUC": usual,
        "worst fall": usual - aucs.min(),
        "fall from 10 s after the alarm": usual - aucs[times >= alarm + 10].min(initial=np.inf),
        "alarm after, s": alarm - began,
        "lifted after, s": np.nan if are_held[-1] else times[are_held].max(initial=ended) - ended,
    }


def main(rate: str = "2000") -> None:
    rows = _HISTORY + _PROBE + int(rate) * 2 * len(FAULTS) * (_BEFORE + _BURST + _PATIENCE + 10)
    # Nothing drifts, so that one set of rows measures every version.
    data = raw_rows(mt.data.synthetic(rows, world=World(new_items_a_day=0, drift_days=1e9)))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker, run_dir, port = stack.enter_context(Kafka(folder / "kafka")), folder / "run", free_port()
        [topic] = create_topics(broker.address, "examples", partitions=_PARTITIONS)
        pq.write_table(data.slice(0, _HISTORY), folder / "history.parquet")
        features = "data.ids=[user_id,item_id]", "data.numbers=[price]", "data.labels=[click]"
        training = (
            f"data.path={folder / 'history.parquet'}",
            *features,
            "schedule=online",
            f"schedule.stream={topic}",
        )
        trainer = Job("trainer", folder, "train", f"run_dir={run_dir}", *training)
        stack.callback(trainer.stop)
        stack.callback(Job("server", folder, "serve", f"run_dir={run_dir}", f"port={port}").stop)
        with closing(Client(HOST, port)) as client:
            while not ((run_dir / "metrics.json").exists() and client.is_ready()):
                trainer.revive()
                time.sleep(0.5)
        producer = stack.enter_context(KafkaProducer(bootstrap_servers=broker.address, linger_ms=5))
        traffic = Traffic(
            data.slice(_HISTORY + _PROBE), data.slice(_HISTORY, _PROBE), int(rate), producer, port
        )
        results = [
            burst(traffic, run_dir, fault, by_command) for by_command in (False, True) for fault in FAULTS
        ]
        producer.flush()
        time.sleep(3)
        trainer.stop()
        ledger = tensor_file.from_bytes(require_snapshot(run_dir).read("trainer"))["ledger"]
        print(pd.DataFrame(results).round(4).to_string(index=False))
        print(
            *(line for line in trainer.log.read_text().splitlines() if "hold" in line or "skips" in line),
            sep="\n",
        )
    are_bad, is_skipped = np.array(traffic.are_bad), np.zeros(len(traffic.are_bad), bool)
    for key, start, stop in ledger["notes"].get("skipped", ()):
        is_skipped[int(key.rpartition("/")[2]) :: _PARTITIONS][start:stop] = True
    lost = len(are_bad) - is_skipped.sum() - (ledger["examples"] - _HISTORY)
    good, bad = np.bincount(are_bad[is_skipped], minlength=2)
    print(f"Skipped: {bad:,} bad and {good} good. Otherwise lost: {lost}.")
