"""A model's histories and statistics. They are rows of the store, so they shard, expire and reach serving."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from monolith_torch.data.blocks import Blocks, digest
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.lineage import lineage_of, read_origins
from monolith_torch.features import Features, Ragged
from monolith_torch.features.batch import Batch
from monolith_torch.features.past.recalled import Recalled
from monolith_torch.kernels.timelines.order import KNOWN
from monolith_torch.nn.eager import eager
from monolith_torch.nn.past.index import PastIndex, Placement, spilled
from monolith_torch.nn.past.recall import recalled
from monolith_torch.nn.past.timeline_store import TimelineStore
from monolith_torch.nn.past.timelines import KeyedEvents, Timelines
from monolith_torch.nn.past.tracks import HistoryTrack, StatisticTrack, Track
from monolith_torch.nn.rows import Rows

_SOURCES_REMEMBERED = 64
_FIRST_DATE = 4e8  # 1982, in unix seconds
# For loops without a trainer: by source, the model's newest time before it, and the rows already added.
_TAKEN = WeakKeyDictionary[nn.Module, WeakKeyDictionary[Blocks, tuple[float, np.ndarray]]]()


class Past(nn.Module):
    """`options(name)` gives the table settings of a history or a statistic. Expiry and caps apply."""

    def __init__(
        self, features: Features, options: Callable[[str], Mapping[str, Any]] = lambda _: {}
    ) -> None:
        super().__init__()
        self.tracks: list[Track] = []
        for spec in features.statistics:
            self.tracks.append(StatisticTrack(spec, features, options(spec.name)))
            self.tracks += [StatisticTrack(spec, features, None)] if spec.kind == "rate" else []
        self.tracks += [
            HistoryTrack(each, features, options(name)) for name, each in features.past.layouts.items()
        ]
        self.rows = Rows([track.config for track in self.tracks]).requires_grad_(False)
        self.timelines = TimelineStore(self.rows)
        self._placements: dict[int, Placement] = {}

    @eager
    def forward(self, batch: Batch) -> Recalled:
        """Reads what the store knew before each row's time, for the batch's keys. It writes nothing."""
        tracks = [track for track in self.tracks if all(key in batch.ids for key in track.spec.keys)]
        asked = {}
        for track in tracks:
            keys = track.keys_in(batch)
            distinct, places = KeyedEvents(keys.ids, np.empty(0)).numbered
            asked[track] = keys, places, self.timelines.read(track, distinct)
        times = np.full(len(batch), math.inf)
        if self.tracks[0].features.past.timestamp and batch.timestamps is not None:
            times = batch.timestamps
        elif any(track.spec.is_timed for track in tracks):
            times[:] = np.nan
        times = np.where(np.isnan(times), self._now(len(batch), asked.values()), times)
        found = {
            track: (keys, track.read(stored, places, times.repeat(keys.lengths)), stored.entries)
            for track, (keys, places, stored) in asked.items()
        }
        return recalled(batch, times, found)

    def batches(self, data: Dataset, batch_size: int) -> Iterator[Batch]:
        """See `Model.batches_of`."""
        index, source = self.index(data), lineage_of(data.blocks).source
        if self.training:
            taken = _TAKEN.setdefault(self, WeakKeyDictionary())
            until, before = taken.get(source, (self.timelines.newest, np.zeros(len(source), bool)))
            now = before.copy()
            for window in data.windows():
                now[read_origins(lineage_of(data.blocks), [window.rows]).ids] = True
            self.add(data.source()._where(now & ~before), index.placement, until)
            taken[source] = until, now
        return index.batches(data, batch_size)

    def index(self, data: Dataset, known_rows: Callable[[], int] = lambda: 0) -> PastIndex:
        """`known_rows` returns how many of the first loaded rows the store may already contain."""
        source = lineage_of(data.blocks).source
        if (placement := self._placements.get(_mark(source.fingerprint))) is None:
            heads = [rows for rows, head in source.heads.items() if _mark(head) in self._placements]
            known = 0 if data.features.timestamp else max([known_rows(), *heads])
            placement = Placement(self.timelines.newest, known)
        return PastIndex(self.tracks, self.timelines, data, placement)

    def add(self, data: Dataset, placement: Placement, doubtful_until: float) -> None:
        """Adds the events of `data`. Those known by `doubtful_until` may be in the store already."""
        self._placements[_mark(lineage_of(data.blocks).source.fingerprint)] = placement
        self._placements = dict(list(self._placements.items())[-_SOURCES_REMEMBERED:])
        spills = spilled(data.narrowed(), self.tracks, placement.times)
        for track in self.tracks:
            # Duplicate events can be detected, so other data may overlap a history. Sums allow no such check.
            until = max(doubtful_until, placement.newest if isinstance(track, HistoryTrack) else -math.inf)
            self.timelines.add_all(track, spills.pop(0), until, placement.newest)

    def _now(self, rows: int, asked: Iterable[tuple[Ragged, np.ndarray, Timelines]]) -> float | np.ndarray:
        """Returns the wall-clock time or, if the model's times are row numbers, the next row number."""
        if not -math.inf < self.timelines.newest < _FIRST_DATE:
            return time.time()
        newest = np.full(rows, self.timelines.newest)
        for keys, places, (offsets, entries) in asked:  # a replica's rows are newer than its dense weights
            has = np.diff(offsets)[places] > 0
            np.maximum.at(newest, keys.rows[has], entries[offsets[1:][places[has]] - 1, KNOWN])
        return newest + 1

    def get_extra_state(self) -> torch.Tensor:
        state = np.full((_SOURCES_REMEMBERED + 1, 3), -1.0)
        state[0, :2] = self.timelines.newest, self.timelines.undated
        for row, (mark, placement) in enumerate(self._placements.items(), 1):
            state[row] = mark, *placement
        return torch.from_numpy(state)

    def set_extra_state(self, state: Any) -> None:
        (self.timelines.newest, self.timelines.undated, _), *sources = state.tolist()
        self._placements = {
            int(mark): Placement(newest, int(rows)) for mark, newest, rows in sources if mark >= 0
        }


def pasts_in(model: nn.Module) -> list[Past]:
    return [module for module in model.modules() if isinstance(module, Past)]


def _mark(fingerprint: str) -> int:
    """Hashes a fingerprint to an integer that a float64 holds exactly."""
    return int(digest(fingerprint)[:13], 16)
