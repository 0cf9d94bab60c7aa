"""Adding the events that a run trains on to its histories and statistics, each exactly once."""

import dataclasses
import math
import weakref
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
from torch import nn

from monolith_torch.data.blocks import Blocks
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.lineage import lineage_of
from monolith_torch.data.source import Source
from monolith_torch.features import Features
from monolith_torch.features.batch import Batch
from monolith_torch.nn.past.index import PastIndex
from monolith_torch.nn.past.past import Past, pasts_in
from monolith_torch.nn.past.recall import recalled
from monolith_torch.nn.past.timelines import KeyedEvents
from monolith_torch.table.change import Shard
from monolith_torch.training.progress.train_progress import TrainProgress
from monolith_torch.training.workers import WorkerGroup


class PastKeeper:
    """Every worker makes the same calls.

    If a module contains several models, all store the events, and the first is read.
    """

    def __init__(self, model: nn.Module, workers: WorkerGroup) -> None:
        self._pasts, self._workers = pasts_in(model), workers
        self._indexes = weakref.WeakKeyDictionary[Blocks, tuple[Features, PastIndex]]()

    def __bool__(self) -> bool:
        return bool(self._pasts)

    def reading(
        self, source: Source, features: Features, progress: TrainProgress
    ) -> tuple[Source, Callable[[pa.Table], Batch]]:
        """The source to read, and a function from its chunks to batches.

        A stream's batches get their histories later, in `step`.
        """
        if not (self and isinstance(source, Dataset)):
            return source, partial(Batch.from_arrow, features)
        return source.with_source_rows(), partial(self._index(source, progress).batch, features)

    def take_in(self, data: Dataset, progress: TrainProgress) -> None:
        """Add all events of `data` before a pass, so that the order of the pass cannot matter."""
        if not self:
            return
        placement, until = self._index(data, progress).placement, self._doubtful_until(progress)
        if not (are_new := progress.coverage.take_in(data)).any():
            return
        self._workers.wait_for_all()  # until each has read the store as it was

        def add(past: Past) -> object:
            past.add(data.source()._where(are_new), placement, until)
            return past.get_extra_state()

        for past in self._pasts:
            past.set_extra_state(self._workers.on_leader(partial(add, past)))
        own = lineage_of(data.blocks).source
        self._indexes = weakref.WeakKeyDictionary({own: self._indexes[own]})

    def step(self, batch: Batch | None, features: Features, progress: TrainProgress) -> Batch | None:
        """Add a stream batch's events, and return the batch with its histories.

        All workers receive all events, and each writes only its own keys.
        """
        if not self:
            return batch
        self._indexes.clear()
        workers, tracks, until = self._workers, self._pasts[0].tracks, self._doubtful_until(progress)
        times, shard = self._times(batch, features), Shard(workers.share.index, workers.size)
        keys = [track.keys_in(batch) for track in tracks if batch]
        own = [
            track.record(features, batch, ids, times)
            for track, ids in zip(tracks, keys, strict=False)
            if batch
        ]
        everyones, latenesses = zip(*workers.gather((own, tracks[0].lateness)), strict=True)
        found, writes = {}, []
        for number, track in enumerate(tracks):
            parts = [each[number] for each in everyones if each]
            for past in self._pasts:
                past.tracks[number].lateness = max(latenesses)
                for part in parts:
                    past.timelines.notice(part.entries)
            if workers.size > 1:
                asked = own[number].keys if own else ()
                parts = [part.where(shard.owns(part.keys) | np.isin(part.keys, asked)) for part in parts]
            events = KeyedEvents.joined(parts)
            for past in reversed(self._pasts):
                extended = past.timelines.extended(past.tracks[number], events, until)
                writes.append(
                    partial(past.timelines.write, past.tracks[number], extended, shard.owns(extended.keys))
                )
            if own:
                start = sum(len(part.keys) for part in parts[: sum(map(bool, everyones[: shard.index]))])
                places = events.numbered[1][start:][: len(own[number].keys)]
                answers = track.read(extended.whole, places, own[number].times)
                found[track] = keys[number], answers[: len(keys[number].ids)], extended.whole.entries
        workers.wait_for_all()  # until each has read the store as it was
        for write in writes:
            write()
        workers.wait_for_all()
        return batch and dataclasses.replace(batch, past=recalled(batch, times, found))

    def _times(self, batch: Batch | None, features: Features) -> np.ndarray:
        if features.timestamp:
            return np.empty(0) if batch is None or batch.timestamps is None else batch.timestamps
        sizes = [size for (size,) in self._workers.gather_numbers([len(batch or ())])]
        first = max(self._pasts[0].timelines.newest, 0) + 1 + sum(sizes[: self._workers.share.index])
        return first + np.arange(len(batch or ()), dtype=np.float64)

    def _doubtful_until(self, progress: TrainProgress) -> float:
        """The time of the newest event from before this run. Events up to it may be stored already."""
        newest = self._pasts[0].timelines.newest
        # A list, since a note cannot hold an infinity.
        noted = progress.notes.setdefault("known before", [newest] if newest > -math.inf else [])
        return max(noted, default=-math.inf)

    def _index(self, data: Dataset, progress: TrainProgress) -> PastIndex:
        source, coverage = lineage_of(data.blocks).source, progress.coverage
        features = data.features.past.recorded

        def known_rows() -> int:
            rows = data.source()
            are_known = coverage.has_taken_in(rows) | (
                coverage.inherited(rows) if coverage.inherited else False
            )
            return int(np.flatnonzero(are_known).max(initial=-1)) + 1

        if source not in self._indexes or self._indexes[source][0].to_json() != features.to_json():
            self._indexes[source] = features, self._pasts[0].index(data, known_rows)
        return self._indexes[source][1]
