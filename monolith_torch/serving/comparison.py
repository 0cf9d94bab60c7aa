"""Saved runs on one file, side by side, and beside a constant."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from monolith_torch.checkpoint.saved_model import ModelSpec
from monolith_torch.checkpoint.snapshots import require_snapshot
from monolith_torch.data.inputs import has_column, read_examples
from monolith_torch.errors import InputError
from monolith_torch.features import Features, Label
from monolith_torch.io import Location, StoragePath
from monolith_torch.metrics.figures import Figures, nested_if_several
from monolith_torch.metrics.metric import MetricChoice
from monolith_torch.serving.load import load
from monolith_torch.serving.predictor import Predictor
from monolith_torch.tasks import Tasks
from monolith_torch.tasks.constant import BestConstant
from monolith_torch.tasks.evaluation import Evaluation, suits, to_metrics
from monolith_torch.tasks.segments import SegmentFigures

logger = logging.getLogger(__name__)


def compare(
    run_dirs: Sequence[Location],
    path: Location,
    *,
    by: str | None = None,
    metrics: Iterable[MetricChoice] = (),
    weight: str | None = None,
    group: str | None = None,
    trust: bool = False,
    **dialect: Any,
) -> dict[str, Any]:
    """What the `evaluate` command writes. One model is in memory at a time.

    All runs are scored with one `weight` and `group`: those given, or else the first that a run names and
    the file has.
    """
    if not run_dirs:
        raise InputError("there is no run to evaluate: name one in run_dir")
    runs = {_shown(run_dir): run_dir for run_dir in run_dirs}
    snapshots = {name: require_snapshot(run_dir) for name, run_dir in runs.items()}
    features = {n: ModelSpec.from_bytes(s.read("recipe"), trust=trust).features for n, s in snapshots.items()}
    labels = _labels_of(features)

    def inherited(key: str) -> str | None:
        for name, own in features.items():
            if column := getattr(own, key):
                if has_column(path, column, own, kind=snapshots[name].summary["data"], **dialect):
                    return column
                logger.warning("%s has no column %r, the %s of %s.", _shown(path), column, key, name)
        return None

    shared: dict[str, Any] = {"weight": weight or inherited("weight"), "group": group or inherited("group")}
    # Like a prediction, scoring needs no time, and adds nothing to a statistic.
    unread: dict[str, Any] = {"timestamp": None, "time_format": None, "statistics": ()}
    extras = to_metrics(metrics)
    tasks = {name: Tasks(dataclasses.replace(own, **shared)) for name, own in features.items()}
    suited = {name: [m for m in extras if any(suits(m, task) for task in tasks[name])] for name in runs}
    unsuited = [metric for metric in extras if not any(metric in own for own in suited.values())]
    for name in runs:
        Evaluation(tasks[name], suited[name] + unsuited)  # a bad choice is refused before any work

    results, constants = {}, []
    for name, run_dir in runs.items():
        run = load(run_dir, trust=trust)
        own = dataclasses.replace(run.features, **shared, **unread)
        data = read_examples(path, own, kind=run.data_kind, **dialect)
        own = dataclasses.replace(own, label_specs=data.features.label_specs)
        results[name] = Predictor(run.model, own, data.kind).evaluate(data, by=by, metrics=suited[name])
        if not set(own.labels) <= {label for names, _ in constants for label in names}:
            constant = Predictor(BestConstant(data), own, data.kind)
            constants.append((own.labels, constant.evaluate(data, by=by, metrics=suited[name])))
        del run

    def side_by_side(segment: Any = ...) -> dict[str, Any]:
        def part(names: Sequence[str], result: dict[str, Any]) -> Figures:
            own = getattr(result, "overall", result) if segment is ... else result[segment]
            own = {key: value for key, value in own.items() if key != "examples"}
            return own if len(names) > 1 else {names[0]: own}

        def shaped(figures: Figures) -> dict[str, Any]:
            return figures if len(labels) > 1 else nested_if_several(figures)

        constant = {label: each for pair in constants for label, each in part(*pair).items()}
        by_run = {name: shaped(part(features[name].labels, results[name])) for name in runs}
        return {"runs": by_run, "constant": shaped(constant)}

    report = {"input": _shown(path), "examples": len(data), **shared, **side_by_side()}
    if isinstance(first := next(iter(results.values())), SegmentFigures):
        segments = {
            "" if key is None else str(key): {"examples": first[key]["examples"], **side_by_side(key)}
            for key in first
        }
        report |= {"by": by, "segments": segments}
    return report


def _labels_of(features: Mapping[str, Features]) -> list[str]:
    """Figures under one name must be of one question."""
    first: dict[str, tuple[str, Label]] = {}
    for name, own in features.items():
        for label in own.label_specs:
            meaning = dataclasses.replace(label, weight=1, optional=True)
            other, known = first.setdefault(label.name, (name, meaning))
            if known != meaning:
                raise InputError(
                    f"the label {label.name!r} is {known} in {other}, and {meaning} in {name}: "
                    "evaluate these runs one by one"
                )
    return list(first)


def _shown(url: Location) -> str:
    """With no password."""
    return os.fspath(url) if (path := StoragePath(url)).is_local else str(path)
