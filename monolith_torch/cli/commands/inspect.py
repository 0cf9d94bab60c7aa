"""Describe a run and its versions, and check its newest snapshot. Or describe a file, and how to train on it.

monolith-torch inspect run_dir=runs/a
monolith-torch inspect input=log.csv
"""

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from monolith_torch.cli.sections.data import DialectConfig
from monolith_torch.cli.summary import summarize
from monolith_torch.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_DELTAS_SHOWN = 12


@dataclass
class InspectConfig:
    """The keys of `inspect`, which takes one of these two.

    Attributes:
        run_dir: The folder or URL of a run to describe and check.
        input: A data file, folder or glob to describe.
    """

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
    import numpy as np
    import pandas as pd

    from monolith_torch.checkpoint.run_folder import RunFolder
    from monolith_torch.checkpoint.saved_model import ModelSpec
    from monolith_torch.checkpoint.snapshots import require_snapshot
    from monolith_torch.checkpoint.versions.orders import versions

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
    if metrics := folder.read_metrics():
        print(summarize(metrics | {"held": None}))
    if (hold := folder.holds.current()).is_on:
        print(f"{'held':<12}at version {hold.version} since {hold.time[:19]}Z: {hold.reason}")
    _print_table(pd.DataFrame({"table": name, **stats} for name, stats in latest.summary["tables"].items()))
    listed = versions(run_dir)
    listed.loc[(listed.version == latest.number) & (not hold.is_on), "note"] = "used"
    deltas = listed[(listed.kind == "delta") & (listed.note == "")]
    # There may be two thousand.
    _print_table(
        listed.drop(
            deltas.index.delete(np.linspace(0, len(deltas) - 1, min(len(deltas), _DELTAS_SHOWN), dtype=int))
        )
    )


def _print_table(rows: "pd.DataFrame") -> None:
    if len(rows):
        print("", rows.round(3).to_string(index=False, na_rep=""), sep="\n")
