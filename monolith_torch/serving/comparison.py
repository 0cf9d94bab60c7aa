"""Saved runs on one file, side by side, and beside a constant."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from monolith_torch.checkpoint.saved_model import ModelSpec
from monolith_torch.checkpoint.snapshots import require_snapshot
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.inputs import has_column, read_examples
from monolith_torch.errors import InputError
from monolith_torch.features import Features, Label
from monolith_torch.io import Location, StoragePath
from monolith_torch.metrics.figures import Figures, nested_if_several
from monolith_torch.metrics.metric import Metric, MetricChoice
from monolith_torch.serving.load import load
from monolith_torch.serving.predictor import Predictor
from monolith_torch.tasks import Tasks
from monolith_torch.tasks.constant import BestConstant
from monolith_torch.tasks.evaluation import Evaluation, suits, to_metrics
from monolith_torch.tasks.importance import importance_rows
from monolith_torch.tasks.segments import SegmentFigures

logger = logging.getLogger(__name__)


class _Result(NamedTuple):
    labels: Sequence[str]
    figures: dict[str, Any]
    unknown_ids: dict[str, float]

    @classmethod
    def scored(
        cls,
        model: nn.Module,
        features: Features,
        data: Dataset,
        by: str | None,
        metrics: Sequence[Metric],
        seen: Sequence[Dataset] = (),
        importance: bool | int = False,
    ) -> "_Result":
        predictor = Predictor(model, features, data.kind)
        figures = predictor.evaluate(data, by=by, metrics=metrics, seen=seen, importance=importance)
        return cls(predictor.tasks.names, figures, predictor.unknown_ids)

    def of(self, segment: Any) -> Figures:
        """Nested by label, even if there is one. `...` stands for all rows."""
        own = getattr(self.figures, "overall", self.figures) if segment is ... else self.figures[segment]
        if len(self.labels) > 1:
            return {label: own[label] for label in self.labels}
        return {self.labels[0]: {name: value for name, value in own.items() if name != "examples"}}


def compare(
    run_dirs: Sequence[Location],
    path: Location,
    *,
    by: str | None = None,
    metrics: Iterable[MetricChoice] = (),
    importance: bool | int = False,
    weight: str | None = None,
    group: str | None = None,
    seen: Location | None = None,
    trust: bool = False,
    **dialect: Any,
) -> dict[str, Any]:
    """Score saved runs on one file. One model is in memory at a time.

    Args:
        run_dirs: The runs.
        path: The file, with its labels.
        by: A column. The metrics are then also given for each of its values.
        metrics: Metrics to report besides the default ones, by name or class, as in `[pr_auc,r2]`.
        importance: Whether to give each feature's permutation importance. `true` shuffles up to 100,000
            rows, and a number sets another limit.
        weight: The column of example weights. The default is the first that a run names and the file has.
        group: The column of groups for `gauc`. The default is the first that a run names and the file has.
        seen: For retrieval, a log with the items to leave out for each user, such as the training data.
        trust: Whether to import and call the code that the runs name. Set it only for runs that you trust.
        **dialect: How the files are written.

    Returns:
        What the `evaluate` command writes.
    """
    if not run_dirs:
        raise InputError("there is no run to evaluate: name one in run_dir")
    runs = {_shown(run_dir): run_dir for run_dir in run_dirs}
    snapshots = {name: require_snapshot(run_dir) for name, run_dir in runs.items()}
    features = {n: ModelSpec.from_bytes(s.read("recipe"), trust=trust).features for n, s in snapshots.items()}
    _check_labels(features)

    def inherited(key: str) -> str | None:
        for name, own in features.items():
            if column := getattr(own, key):
                if has_column(path, column, own, kind=snapshots[name].summary["data"], **dialect):
                    return column
                logger.warning("%s has no column %r, the %s of %s.", _shown(path), column, key, name)
        return None

    shared: dict[str, Any] = {"weight": weight or inherited("weight"), "group": group or inherited("group")}

    def unread(name: str, own: Features) -> dict[str, Any]:
        """Like a prediction, scoring needs no time. With it, histories and statistics move on."""
        kind, needed = snapshots[name].summary["data"], filter(None, [own.timestamp, *own.amounts])
        absent = [
            column
            for column in needed
            if own.past and not has_column(path, column, own, kind=kind, **dialect)
        ]
        if absent:
            logger.warning(
                "%s has no column %r, so the histories and statistics of %s are not updated.",
                _shown(path),
                absent[0],
                name,
            )
        nothing = {"timestamp": None, "time_format": None, "delay": None, "statistics": (), "histories": ()}
        return {} if own.past and not absent else nothing

    extras = to_metrics(metrics)
    tasks = {name: Tasks(dataclasses.replace(own, **shared)) for name, own in features.items()}
    suited = {name: [m for m in extras if any(suits(m, task) for task in tasks[name])] for name in runs}
    unsuited = [metric for metric in extras if not any(metric in own for own in suited.values())]
    for name in runs:
        Evaluation(tasks[name], suited[name] + unsuited)  # a bad choice is refused before any work
        importance_rows(importance, by, features[name])

    results: dict[str, _Result] = {}
    constants: list[_Result] = []
    for name, run_dir in runs.items():
        run = load(run_dir, trust=trust)
        own = dataclasses.replace(run.features, **shared, **unread(name, run.features))
        data = read_examples(path, own, kind=run.data_kind, **dialect)
        own = dataclasses.replace(own, label_specs=data.features.label_specs)
        logs = [] if seen is None else [read_examples(seen, own, kind=run.data_kind, **dialect)]
        results[name] = _Result.scored(run.model, own, data, by, suited[name], logs, importance)
        if not own.sides and not set(own.labels) <= {label for each in constants for label in each.labels}:
            constants.append(_Result.scored(BestConstant(data), own, data, by, suited[name]))
        del run

    report = {"input": _shown(path), "examples": len(data), **shared, **_side_by_side(results, constants)}
    report["unknown_ids"] = {name: result.unknown_ids for name, result in results.items()}
    if importance:
        report["importance"] = {name: dict(result.figures) for name, result in results.items()}
    if isinstance(first := next(iter(results.values())).figures, SegmentFigures):
        segments = {
            "" if key is None else str(key): {
                "examples": first[key]["examples"],
                **_side_by_side(results, constants, key),
            }
            for key in first
        }
        report |= {"by": by, "segments": segments}
    return report


def _side_by_side(
    runs: Mapping[str, _Result], constants: Sequence[_Result], segment: Any = ...
) -> dict[str, Any]:
    constant = {label: figures for each in constants for label, figures in each.of(segment).items()}
    shaped = dict if len(constant) > 1 else nested_if_several
    return {
        "runs": {name: shaped(run.of(segment)) for name, run in runs.items()},
        "constant": shaped(constant) if constant else {},
    }


def _check_labels(features: Mapping[str, Features]) -> None:
    """Figures under one name must be of one question."""
    if len({own.sides is None for own in features.values()}) > 1:
        raise InputError("retrieval and ranking runs have no metric in common: evaluate them separately")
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


def _shown(url: Location) -> str:
    """With no password."""
    return os.fspath(url) if (path := StoragePath(url)).is_local else str(path)
