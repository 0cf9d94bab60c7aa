"""Describe a run: its model, features, tables, metrics and snapshots. The newest is checked file by file.

monolith-torch inspect run_dir=runs/a
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from omegaconf import MISSING

from monolith_torch.cli.summary import summarize
from monolith_torch.errors import CorruptFileError


@dataclass
class InspectConfig:
    run_dir: str = MISSING


def run(config: InspectConfig) -> None:
    from monolith_torch.checkpoint.run_folder import RunFolder
    from monolith_torch.checkpoint.saved_model import ModelSpec
    from monolith_torch.checkpoint.snapshots import require_snapshot, snapshot_log

    latest, folder = require_snapshot(config.run_dir), RunFolder(config.run_dir)
    recipe = ModelSpec.from_bytes(latest.read("recipe"), to_run=False)
    features = recipe.features
    facts = {
        "model": f"{recipe.target} {json.dumps(recipe.arguments or {})}",
        "data": latest.summary["data"],
        "ids": ", ".join([*features.id_names, *(statistic.name for statistic in features.statistics)]),
        "numbers": ", ".join(features.number_names),
        "labels": ", ".join(features.labels),
    }
    print(*(f"{name:<10}{fact}" for name, fact in facts.items() if fact), sep="\n")
    with suppress(FileNotFoundError, ValueError):
        print(summarize(json.loads((folder.root / "metrics.json").read_bytes())))
    _print_table([{"table": name, **stats} for name, stats in latest.summary["tables"].items()])
    snapshots, log = [], snapshot_log(config.run_dir)
    for name in log.names():
        with suppress(CorruptFileError):
            snapshot = log.read(name)
            shown = {
                key: snapshot.summary[key] for key in ("time", "step", "examples", "full", "pause_seconds")
            }
            snapshots.append(
                {"snapshot": snapshot.number, **shown, "bytes": snapshot.size, "used": name == latest.name}
            )
    _print_table(snapshots)


def _print_table(rows: list[dict[str, Any]]) -> None:
    import pandas as pd

    if rows:
        print("", pd.DataFrame(rows).round(3).to_string(index=False), sep="\n")
