"""Metrics for each value of a column."""

import copy
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.data.blocks import Window
from monolith_torch.data.chunking import unread_splits
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.lineage import lineage_of, read_origins
from monolith_torch.data.source import Share
from monolith_torch.errors import InputError
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.values import plain
from monolith_torch.metrics.breakdown import Breakdown
from monolith_torch.metrics.figures import nested_if_several
from monolith_torch.metrics.metric import MetricChoice, Scored
from monolith_torch.tasks.evaluation import Evaluation, computed, merge_into, update_all
from monolith_torch.tasks.task_list import Tasks

MOST_SEGMENTS = 1000
_EVERYTHING = Share()


class SegmentFigures(Breakdown):
    """A dict from each value of a column to its number of `examples` and its metrics.

    Attributes:
        overall: The metrics of all examples together.
    """

    _key_name = "segment"


class SegmentedEvaluation(Evaluation):
    """To be given the batches of `data.read` for this `share`, in their order."""

    def __init__(
        self,
        tasks: Tasks,
        metrics: Iterable[MetricChoice],
        data: Dataset,
        by: str,
        share: Share = _EVERYTHING,
    ) -> None:
        super().__init__(tasks, metrics)
        self._names, by_origin, self._sizes = _segments(data, by)

        def segments_of(window: Window) -> pa.Table:
            return pa.table({by: by_origin[_origins(data, window)]})

        splits = unread_splits(data.windows(), len(data), {}, share, segments_of)
        self._segments = np.concatenate([by_origin[:0], *(part[0].to_numpy() for _, _, part in splits)])
        self._parts = [copy.deepcopy(self.metrics) for _ in self._names]
        for part, size in zip(self._parts, self._sizes, strict=True):
            for by_name in part.values():
                for metric in by_name.values():
                    metric.limit_memory(size / len(data))

    def result(self) -> SegmentFigures:
        overall, parts = super().result(), zip(self._names, self._sizes, self.closed()._parts, strict=True)
        segments = {
            name: {"examples": size} | nested_if_several(computed(part)) for name, size, part in parts
        }
        return SegmentFigures(dict(sorted(segments.items(), key=_natural_order)), overall)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_segments"}

    def _merge(self, other: Self) -> None:
        super()._merge(other)
        for own, others in zip(self._parts, other._parts, strict=True):
            merge_into(own, others)

    def _segments_of(self, rows: np.ndarray) -> np.ndarray:
        return self._segments[rows]

    def _update(self, label: str, scored: Scored, segments: np.ndarray) -> None:
        super()._update(label, scored, segments)
        ends = np.bincount(segments).cumsum()
        for part, places in zip(self._parts, np.split(segments.argsort(kind="stable"), ends), strict=False):
            if len(places):
                update_all(part[label].values(), scored[places])


def evaluation_of(
    data: Dataset, metrics: Iterable[MetricChoice], by: str | None, share: Share = _EVERYTHING
) -> Evaluation:
    tasks = Tasks(data.features)
    return Evaluation(tasks, metrics) if by is None else SegmentedEvaluation(tasks, metrics, data, by, share)


def _segments(data: Dataset, by: str) -> tuple[list[Any], np.ndarray, list[int]]:
    """Returns a column's distinct values, each loaded row's index among them, and their counts.

    A reordered data set keeps only the columns that features read, so this column is read from the source.
    """
    if not isinstance(by, str):
        raise InputError(f"by={by!r} must be the name of one column")
    source = lineage_of(data.blocks).source
    by_origin = np.full(len(source), -1, np.int16)
    for window in data.windows() if len(source) else ():
        by_origin[_origins(data, window)] = 0
    places: dict[str, int] = {}
    names: list[Any] = []
    sizes, is_found = np.zeros(MOST_SEGMENTS, np.int64), False
    for window in source.windows(range(len(source))):
        own = by_origin[window.row :][: len(window)]
        if not (is_used := own == 0).any():
            continue
        with window.naming():
            columns = RawColumns(source.read(window, [by]))
            is_found |= by in columns
            values = _one_value_each(columns, by) if by in columns else pa.nulls(len(window), pa.string())
        distinct = pc.dictionary_encode(values.filter(is_used), null_encoding="encode")
        found = []
        for value in distinct.dictionary.to_pylist():
            name = None if value == "" or value != value else value
            # One file may have as text what another has as a number.
            spelling = "" if name is None else str(name).removesuffix(".0" if isinstance(name, float) else "")
            found.append(places.setdefault(spelling, len(places)))
            names += [name] * (len(places) - len(names))
            if len(places) > MOST_SEGMENTS:
                raise InputError(
                    f"by={by} has over {MOST_SEGMENTS:,} values: give a coarser column or, for a metric "
                    "within users, name them as the `group`"
                )
        own[is_used] = np.array(found)[distinct.indices.to_numpy()]
        sizes += np.bincount(own[is_used], minlength=MOST_SEGMENTS)
    if not is_found:
        raise InputError(
            f"by={by}: {data.name} has no such column. It must be one of the file or frame itself, so add it "
            "there if it comes from a side table or is derived from others"
        )
    return names, by_origin, sizes[: len(names)].tolist()


def _origins(data: Dataset, window: Window) -> np.ndarray:
    origins = read_origins(lineage_of(data.blocks), [window.rows])
    return origins.ids[origins.offsets[:-1]]


def _one_value_each(columns: RawColumns, by: str) -> pa.Array:
    values = plain(columns.column(by))
    columns.raise_first()
    if pa.types.is_nested(values.type):
        raise InputError(f"by={by} needs a column with one value in a row, not a {values.type}")
    return values.cast(pa.string()) if pa.types.is_null(values.type) else values


def _natural_order(segment: tuple[Any, Any]) -> tuple[bool, float, str]:
    """Numbers by their size, also if they are written as text; then other text; then no value."""
    text = str(segment[0])
    return (
        segment[0] is None,
        float(text) if text.removeprefix("-").replace(".", "", 1).isdecimal() else np.inf,
        text,
    )
