"""Whole commands with the default threads, alone and two at once, against one with `threads=1`."""

import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from scripts.benchmarks.speed import commands
from scripts.benchmarks.speed.timing import Result, in_turn
from tests.criteo_file import write_criteo_file

_ONE, _DEFAULT, _PAIR = "the same with `threads=1`", "default", "pair"
_WARM_UP = "data=synthetic", "data.rows=3000", "batch_size=1024"


def _seconds(keys: Sequence[str], at_once: int = 1) -> float:
    """Until the last has ended."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        runs = [commands.start("train", *keys, f"run_dir={folder}/{n}") for n in range(at_once)]
        for run in runs:
            commands.finish(run)
        return time.perf_counter() - start


def _compare(work: str, *keys: str) -> list[Result]:
    contestants = {
        _ONE: lambda own: _seconds([*own, "threads=1"]),
        _DEFAULT: _seconds,
        _PAIR: lambda own: _seconds(own, at_once=2),
    }
    seconds = in_turn(contestants, [_WARM_UP, keys, keys, keys])
    return [
        Result(work, seconds[_DEFAULT], _ONE, seconds[_ONE]),
        Result(f"{work}, two at once", seconds[_PAIR], "one alone with `threads=1`", seconds[_ONE]),
    ]


def default_threads(scale: float) -> list[Result]:
    """MovieLens is downloaded, unless MONOLITH_TEST_DATA has it."""
    own = os.environ.get("MONOLITH_TEST_DATA")
    movielens = Path(own, "ml-1m.zip").resolve() if own else "ml-1m"
    with tempfile.TemporaryDirectory() as folder:
        write_criteo_file(path := Path(folder, "train.txt"), rows := int(400_000 * scale))
        wide = "data=criteo", f"data.path={path}", "model.hidden=[256,128]"
        return [
            *_compare("`train` on MovieLens 1M", "data=movielens", f"data.path={movielens}"),
            *_compare("`make demo`", "data=synthetic", "schedule=replay"),
            *_compare(f"`train` of DeepFM 256-128 on {rows:,} rows", *wide),
        ]
