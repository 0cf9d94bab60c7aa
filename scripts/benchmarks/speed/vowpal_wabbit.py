"""The whole default `train` command on a file in Criteo's format, against Vowpal Wabbit's linear model.

Each trains on the first four fifths, scores the rest, and saves its model.
"""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv
from sklearn.metrics import roc_auc_score

from scripts.benchmarks.speed.commands import seconds_of_command
from scripts.benchmarks.speed.timing import Result, in_turn, seconds_of
from tests.criteo_file import CATEGORIES, COUNTS, write_criteo_file

PEER = "Vowpal Wabbit"
_MODELS = {"lr": "Logistic regression", "deepfm": "DeepFM"}
_MOST_AUC_LOST = 0.002


def _write_peers_file(source: Path, target: Path) -> np.ndarray:
    """The same features in the shortest text that it reads, which is not timed. Returns the labels."""
    kinds = [pa.float64()] * (1 + COUNTS) + [pa.string()] * len(CATEGORIES)
    types, labels = {str(number): kind for number, kind in enumerate(kinds)}, []
    blocks = csv.open_csv(
        source,
        csv.ReadOptions(column_names=list(types), block_size=16 << 20),
        csv.ParseOptions(delimiter="\t"),
        csv.ConvertOptions(column_types=types, strings_can_be_null=True),
    )
    join, letters = pc.binary_join_element_wise, "abcdefghijklmnopqrstuvwxyz"
    with target.open("wb") as file:
        for block in blocks:
            clicks, *columns = block.columns
            counts = [pc.round(pc.log1p(column), 3).cast(pa.string()) for column in columns[:COUNTS]]
            fields = [
                pc.if_else(pc.equal(clicks, 1), "1 |n", "-1 |n"),
                *(join(letter, column, ":") for letter, column in zip(letters, counts, strict=False)),
                "|c",
                *(join(letter, column, "") for letter, column in zip(letters, columns[COUNTS:], strict=True)),
            ]
            lines = pa.table({"line": join(*fields, " ", null_handling="skip")})
            csv.write_csv(lines, file, csv.WriteOptions(include_header=False, quoting_style="none"))
            labels.append(clicks.to_numpy())
    return np.concatenate(labels)


def _peer(path: Path, rows: int, *more: object) -> float:
    """One process, which parses on a thread of its own. It writes no scores unless it is told to."""
    settings = ["--loss_function", "logistic", "-b", 24, "--holdout_after", rows * 4 // 5, "--quiet", *more]
    command = [sys.executable, "-m", "vowpalwabbit", "-d", path.with_suffix(".vw"), *settings]
    command += ["-f", path.with_suffix(".model")]
    return seconds_of(functools.partial(subprocess.run, list(map(str, command)), check=True))


def whole_run(scale: float) -> list[Result]:
    rows, small = int(5_000_000 * scale), 50_000
    with tempfile.TemporaryDirectory() as name:
        folder, figures = Path(name), {model: [] for model in _MODELS}
        for size in (small, rows):
            write_criteo_file(path := folder / f"{size}.txt", size)
            labels = _write_peers_file(path, path.with_suffix(".vw"))
        _peer(path, rows, "-p", scores := folder / "scores.txt")
        peers_auc = roc_auc_score(labels[rows * 4 // 5 :], np.loadtxt(scores)[rows * 4 // 5 :])

        def ours(model: str, size: int) -> float:
            run_dir = Path(tempfile.mkdtemp(dir=folder))
            keys = "data=criteo", f"data.path={folder}/{size}.txt", f"model={model}", f"run_dir={run_dir}"
            seconds = seconds_of_command("train", *keys)
            figures[model].append(json.loads((run_dir / "metrics.json").read_text()))
            return seconds

        contestants = {model: functools.partial(ours, model) for model in _MODELS}
        contestants[PEER] = lambda size: _peer(folder / f"{size}.txt", size)
        seconds = in_turn(contestants, [small, rows, rows, rows])
    results = []
    for model, title in _MODELS.items():
        [auc] = {each["test"]["auc"] for each in figures[model][1:]}  # a run repeats
        assert model != "lr" or auc >= peers_auc - _MOST_AUC_LOST, f"an AUC of {auc} against {peers_auc}"
        work = f"{title}, the whole command on {rows / 1e6:g}M rows (AUC {auc:.4f})"
        against = f"{PEER} (AUC {peers_auc:.4f})"
        passes = [rows / each["examples_per_second"] for each in figures[model][1:]]
        results += [
            Result(work, seconds[model], against, seconds[PEER]),
            Result(
                f"{title}, the training pass alone",
                passes,
                f"{PEER}'s whole run",
                seconds[PEER],
                rows,
                "examples",
            ),
        ]
    return results
