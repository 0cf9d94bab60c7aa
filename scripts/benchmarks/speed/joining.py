"""The whole `join` command on files: simulated traffic as JSON Lines in, and Parquet out."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import monolith_torch as mt
from monolith_torch.streaming import simulate
from scripts.benchmarks.speed.commands import seconds_of_command
from scripts.benchmarks.speed.timing import Result, alone


def _logs(folder: Path, requests: int) -> dict[str, Path]:
    logs = {name: folder / f"{name}-{requests}.jsonl" for name in ("feature_log", "action_log")}
    simulate(data=mt.data.synthetic(requests), **logs)
    return logs


def join_files(scale: float) -> list[Result]:
    requests = int(3_000_000 * scale)
    with tempfile.TemporaryDirectory() as name:
        folder, output = Path(name), Path(name, "examples.parquet")

        def join(logs: dict[str, Path]) -> float:
            return seconds_of_command("join", f"output={output}", *(f"{key}={logs[key]}" for key in logs))

        seconds = alone(join, [_logs(folder, 1000), *[_logs(folder, requests)] * 3])
        joined, played = pq.read_table(output).to_pandas(), mt.data.synthetic(requests).to_frame()
        joined = joined.sort_values("timestamp")
        for column in ("user_id", "item_id", "click"):
            assert np.array_equal(joined[column], played[column])
    return [Result(f"`join` of files, {requests:,} requests", seconds, amount=requests, unit="requests")]
