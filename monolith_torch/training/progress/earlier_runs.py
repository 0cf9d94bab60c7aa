"""What the runs before a warm start trained on, so that it is not evaluated on or streamed again."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from monolith_torch.data.dataset import Dataset
from monolith_torch.data.lineage import lineage_of
from monolith_torch.data.source import Position, Source
from monolith_torch.features import Features
from monolith_torch.features.specs import IdSpec
from monolith_torch.training.progress.coverage import Coverage
from monolith_torch.training.workers import WorkerGroup

logger = logging.getLogger(__name__)

NOTE = "earlier runs"
_MOST_RUNS = 8  # of a chain of warm starts: each costs a few reads of every file that is scored


def note_of(name: str, features: Features, ledger: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The note for a run that begins from the one called `name`. Its runs go from newest to oldest."""
    # Rows are known by the columns that were read. Crosses and side tables play no part in that.
    specs = [dataclasses.replace(spec, name=f"read:{n}") for n, spec in enumerate(features.column_specs)]
    ids = [spec for spec in specs if isinstance(spec, IdSpec)]
    numbers = [spec for spec in specs if not isinstance(spec, IdSpec)]
    columns = Features(
        ids,
        numbers,
        features.label_specs,
        features.timestamp,
        time_format=features.time_format,
        id_rules=features.id_rules,
    )
    earlier = ledger["notes"].get(NOTE, [])
    read = {stream: position for stream, position in ledger["offsets"].items() if position}
    own = {
        "name": name,
        "features": columns.to_json(),
        "coverage": ledger["notes"].get("coverage"),
        "is_complete": not read and "coverage" in ledger["notes"],
        "offsets": (earlier[0]["offsets"] if earlier else {}) | read,
    }
    return [own, *earlier][:_MOST_RUNS]


class EarlierRuns:
    def __init__(self, note: Sequence[Mapping[str, Any]], workers: WorkerGroup) -> None:
        self._runs = [_EarlierRun(each, workers) for each in note]
        self._offsets = note[0]["offsets"] if note else {}
        self._has_told = False

    def __bool__(self) -> bool:
        return bool(self._runs)

    def start_in(self, stream: Source) -> Position:
        """The position at which the earlier runs stopped reading the stream."""
        if position := self._offsets.get(stream.fingerprint, {}):
            logger.info("%s is read from where %s stopped.", stream.fingerprint, self._runs[0].name)
        return position

    def trained_on(self, data: Dataset) -> np.ndarray:
        """A mask of the rows that any earlier run trained on."""
        mask = np.zeros(len(data), bool)
        # Held-out rows were checked when they were chosen.
        if len(data) and not data.is_encoded:
            for run in self._runs:
                mask |= run.trained_on(data)
        if mask.any() and not self._has_told:
            self._has_told = True
            name = self._runs[0].name
            logger.warning(
                "Rows of %s that the model was trained on in %s are not counted as test rows.",
                data.name,
                name,
            )
        return mask


class _EarlierRun:
    def __init__(self, note: Mapping[str, Any], workers: WorkerGroup) -> None:
        self.name, self._note, self._has_warned = note["name"], note, False
        self._coverage = Coverage(workers, note["coverage"])

    @cached_property
    def _features(self) -> Features:
        return Features.from_json(self._note["features"])

    def trained_on(self, data: Dataset) -> np.ndarray | bool:
        wanted, source = self._features.labelled_columns, lineage_of(data.blocks).source
        is_readable = set(wanted) <= set(data.features.labelled_columns) or set(wanted) <= set(
            source.read(next(source.windows(range(1))), wanted).column_names
        )
        if not (is_readable and self._note["is_complete"]) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "It is unknown whether %s trained on the rows of %s. If it did, their metrics are too "
                "optimistic.",
                self.name,
                data.name,
            )
        if not is_readable or not len(self._coverage):
            return False
        return self._coverage.has_trained_on(dataclasses.replace(data, features=self._features))
