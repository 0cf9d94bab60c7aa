"""Describe a run, and check its newest snapshot. Or describe a file, and suggest a command to train on it.

monolith-torch inspect run_dir=runs/a
monolith-torch inspect input=log.csv
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from monolith_torch.cli.sections.data import DialectConfig
from monolith_torch.cli.summary import summarize
from monolith_torch.errors import CorruptFileError, InputError


@dataclass
class InspectConfig:
    run_dir: str | None = None
    input: str | None = None
    data: DialectConfig = field(default_factory=DialectConfig)


def run(config: InspectConfig) -> None:
    if config.run_dir is not None and config.input is None:
        _describe_run(config.run_dir)
    elif config.input is not None and config.run_dir is None:
        from monolith_torch.cli.file_summary import describe
        from monolith_torch.data.inspection.survey import survey

        options = config.data.options()
        print(describe(config.input, survey(config.input, **options), options))
    else:
        raise InputError("inspect needs either run_dir=... or input=...")


def _describe_run(run_dir: str) -> None:
    from monolith_torch.checkpoint.run_folder import RunFolder
    from monolith_torch.checkpoint.saved_model import ModelSpec
    from monolith_torch.checkpoint.snapshots import require_snapshot, snapshot_log

    latest, folder = require_snapshot(run_dir), RunFolder(run_dir)
    recipe = ModelSpec.from_bytes(latest.read("recipe"), to_run=False)
    features = recipe.features
    facts = {
        "model": f"{recipe.target} {json.dumps(recipe.arguments or {})}",
        "data": latest.summary["data"],
        "ids": ", ".join([*features.id_names, *(spec.name for spec in features.past.specs)]),
        "numbers": ", ".join(features.number_names),
        "labels": ", ".join(features.labels),
        "item": features.sides and ", ".join([features.sides.item, *features.sides.item_features]),
    }
    print(*(f"{name:<10}{fact}" for name, fact in facts.items() if fact), sep="\n")
    with suppress(FileNotFoundError, ValueError):
        print(summarize(json.loads((folder.root / "metrics.json").read_bytes())))
    _print_table([{"table": name, **stats} for name, stats in latest.summary["tables"].items()])
    snapshots, log = [], snapshot_log(run_dir)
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
