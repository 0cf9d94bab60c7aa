"""The histories and statistics of every row of a data set, computed once and readable in any order."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from monolith_torch.cores import map_ahead
from monolith_torch.data.blocks import BLOCK_ROWS
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.lineage import SOURCE_ROW
from monolith_torch.features import Features
from monolith_torch.features.batch import Batch
from monolith_torch.nn.past import scratch
from monolith_torch.nn.past.recall import recalled
from monolith_torch.nn.past.spill import Dealt, Spill
from monolith_torch.nn.past.timeline_store import TimelineStore
from monolith_torch.nn.past.tracks import HistoryTrack, Track


class Placement(NamedTuple):
    """Places a data set in a model's time. `newest` is the model's latest event when it first saw the data.

    Rows with no timestamp are numbered from there. The model may already have seen any of the first
    `known_rows`, so those are placed before everything that it knew.
    """

    newest: float
    known_rows: int

    def times(self, batch: Batch, rows: np.ndarray) -> np.ndarray:
        if batch.timestamps is not None:
            return batch.timestamps
        return rows - self.known_rows + np.where(rows < self.known_rows, 0.0, max(self.newest, 0) + 1)


def spilled(
    data: Dataset,
    tracks: Sequence[Track],
    times_of: Callable[[Batch, np.ndarray], np.ndarray],
    firsts: Sequence[np.ndarray] = (),
) -> list[Spill]:
    """Writes each track's entries for the rows to disk. `firsts` get the index of each row's first entry."""
    spills = [Spill(len(data) if track.keys else 1, track.width) for track in tracks]

    def recorded(examples: pa.Table) -> tuple[np.ndarray, list[np.ndarray], list[Dealt]]:
        batch, rows = Batch.from_arrow(data.features, examples), examples[SOURCE_ROW].to_numpy()
        times, keys = times_of(batch, rows), [track.keys_in(batch) for track in tracks]
        events = [
            track.record(data.features, batch, own, times) for track, own in zip(tracks, keys, strict=True)
        ]
        return rows, [own.offsets[:-1] for own in keys], list(map(Spill.dealt, spills, events))

    chunks = (chunk.examples for chunk in data.with_source_rows().read(BLOCK_ROWS) if len(chunk.examples))
    for rows, offsets, events in map_ahead(recorded, chunks):
        for own, spill, places in zip(firsts, spills, offsets, strict=False):
            own[rows] = spill.count + places
        for spill, part in zip(spills, events, strict=True):
            spill.add(part)
    return spills


class PastIndex:
    """Gives each example what the store held when this was built, plus the data set's earlier rows.

    It is kept in temporary files. A history's events are stored once, by key, and a row has only their span.
    """

    def __init__(
        self, tracks: Sequence[Track], store: TimelineStore, data: Dataset, placement: Placement
    ) -> None:
        source, self.placement = data.source().narrowed(), placement
        firsts = [scratch.empty((len(source),), np.int64) for _ in tracks]
        spills = spilled(source, tracks, placement.times, firsts)
        self._parts = {
            track: (own, *_answered(track, store, spills.pop(0)))
            for track, own in zip(tracks, firsts, strict=True)
        }

    def batches(self, data: Dataset, batch_size: int) -> Iterator[Batch]:
        """Of the data that it was made for, or of any other part of the same rows."""
        for chunk in data.with_source_rows().read(batch_size):
            yield self.batch(data.features, chunk.examples)

    def batch(self, features: Features, examples: pa.Table) -> Batch:
        """For examples that were read `with_source_rows`."""
        batch, rows, found = Batch.from_arrow(features, examples), examples[SOURCE_ROW].to_numpy(), {}
        for track, (firsts, answers, entries) in self._parts.items():
            keys = track.keys_in(batch)
            places = np.repeat(firsts[rows] - keys.offsets[:-1], keys.lengths) + np.arange(len(keys.ids))
            found[track] = keys, answers.take(places, axis=0), entries
        return dataclasses.replace(batch, past=recalled(batch, batch.timestamps, found))


def _answered(track: Track, store: TimelineStore, spill: Spill) -> tuple[np.ndarray, np.ndarray]:
    """What the track reads for each entry of the spill and, for a history, the events that this refers to."""

    def answer(pile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        events, places = spill.pile(pile)
        keys, numbers = events.numbered
        timelines = track.settled(track.united(store.read(track, keys), events.timelines()))
        return places, track.read(timelines, numbers, events.times), timelines.entries

    answers, written = scratch.empty((spill.count, track.answer[0]), track.answer[1]), 0
    whole = np.dtype((np.void, answers.itemsize * answers.shape[1]))  # so that a row moves as one item
    with tempfile.TemporaryFile() as file:
        for places, own, entries in map_ahead(answer, spill):
            if isinstance(track, HistoryTrack):
                own += written
                written += len(entries)
                file.write(entries.reshape(-1).data)
            answers.view(whole)[:, 0].put(places, own.view(whole)[:, 0])
        return answers, scratch.mapped(file, np.float64).reshape(-1, track.width)
