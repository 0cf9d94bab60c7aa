"""The whole `join` command on files: simulated traffic as JSON Lines in, and Parquet out."""

import functools
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

import monolith_torch as mt
from monolith_torch.streaming import simulate
from scripts.benchmarks.speed import release
from scripts.benchmarks.speed.timing import OURS, Result, in_turn


def _logs(folder: Path, requests: int) -> dict[str, Path]:
    logs = {name: folder / f"{name}-{requests}.jsonl" for name in ("feature_log", "action_log")}
    simulate(data=mt.data.synthetic(requests), **logs)
    return logs


def _seconds(tree: Path, output: Path, logs: dict[str, Path]) -> float:
    settings = [f"{key}={path}" for key, path in (logs | {"output": output}).items()]
    return release.seconds_of_command("join", *settings, tree=tree)


def join_files(scale: float) -> list[Result]:
    requests = int(3_000_000 * scale)
    with tempfile.TemporaryDirectory() as name, release.release_tree() as released:
        folder = Path(name)
        ours, theirs = folder / "ours.parquet", folder / "theirs.parquet"
        contestants = {
            OURS: functools.partial(_seconds, release.OUR_TREE, ours),
            release.RELEASE: functools.partial(_seconds, released, theirs),
        }
        seconds = in_turn(contestants, [_logs(folder, 1000), *[_logs(folder, requests)] * 3])
        assert len(examples := pq.read_table(ours)) == requests
        assert examples.equals(pq.read_table(theirs))
    work = f"`join` of files, {requests:,} requests"
    return [Result(work, release.RELEASE, 5, seconds[OURS], seconds[release.RELEASE], requests, "requests")]
