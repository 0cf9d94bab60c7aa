"""Timelines as the blobs of a store's rows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from monolith_torch.cores import map_ahead
from monolith_torch.data.sorting import sort
from monolith_torch.features.columns.kept import from_bytes, to_bytes
from monolith_torch.features.ragged import one_array
from monolith_torch.kernels.layout import NO_CLOCK
from monolith_torch.kernels.timelines.order import KNOWN, TIME
from monolith_torch.nn.past.spill import Spill
from monolith_torch.nn.past.timelines import KeyedEvents, Timelines
from monolith_torch.nn.past.tracks import StatisticTrack, Track, latest_date
from monolith_torch.nn.rows import Rows
from monolith_torch.table.memory.blobs import Blobs
from monolith_torch.table.store import Push, TableIds


class Extended(NamedTuple):
    """Some `keys` with their stored entries and the `new` ones, as `whole`."""

    keys: np.ndarray
    whole: Timelines
    new: Timelines


class TimelineStore:
    """`newest` is when the last event that it has became known.

    `undated` stands in for the times of totals that were stored without any.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows, self.newest, self.undated = rows, -math.inf, -math.inf

    def read(self, track: Track, keys: np.ndarray) -> Timelines:
        store, table = self._rows.store, self._rows.keys[track.name]
        stored = Timelines.from_blobs(store.blobs(table, keys), len(keys), track.width)
        if self.undated > -math.inf and isinstance(track, StatisticTrack):
            [pulled] = store.pull([TableIds.of(table, keys)], False)
            are_bare = pulled.found & (np.diff(stored.offsets) == 0)
            stored = stored.plus(track.undated(pulled.rows, are_bare, self.undated))
        return stored

    def extended(self, track: Track, events: KeyedEvents, doubtful_until: float) -> Extended:
        """Events known by `doubtful_until` may be in the store already, and must not count twice."""
        keys, new = events.numbered[0], events.timelines()
        stored, known = self.read(track, keys), events.entries[:, KNOWN]
        if not (len(stored.entries) and (are_old := known <= doubtful_until).any()):
            return Extended(keys, track.settled(stored.plus(new)), new)
        united = track.united(stored, events.timelines(are_old))
        return Extended(keys, track.settled(united.plus(events.timelines(~are_old))), new)

    def notice(self, entries: np.ndarray) -> None:
        known = entries[:, KNOWN]
        self.newest = float(known.max(initial=self.newest, where=known < latest_date()))

    def write(self, track: Track, extended: Extended, are_own: np.ndarray) -> None:
        """In a step: those of the keys that this worker is to write, if they have something new."""
        kept, counts = track.kept(extended.whole, -math.inf), np.diff(extended.new.offsets)
        blobs, chosen = kept.to_blobs(), np.flatnonzero(are_own & (counts > 0))
        blobs = blobs if len(chosen) == len(counts) else blobs.take(chosen)
        self._assign(track, extended.keys[chosen], counts[chosen], self._rows.binding.clock, blobs)

    def add_all(self, track: Track, spill: Spill, doubtful_until: float, before: float) -> None:
        """Events known by `before` are kept separately, so that a resumed run reads the same past again."""
        keys, cut = 0, math.nextafter(before, math.inf)

        def extend(pile: int) -> tuple[np.ndarray, Timelines, Timelines]:
            ids, whole, new = self.extended(track, spill.pile(pile)[0], doubtful_until)
            return ids, track.kept(whole, cut), new

        def piles() -> Iterator[tuple[pa.Table, np.ndarray]]:
            nonlocal keys
            for ids, kept, new in map_ahead(extend, spill):
                self.notice(new.entries)
                blobs, counts = kept.to_blobs(), np.diff(new.offsets)
                times = np.minimum(new.entries[new.offsets[1:][counts > 0] - 1, TIME], latest_date())
                times = np.abs(times) if track.lateness else times  # the last may take an event back
                table = pa.table({"id": ids, "count": counts, "blob": from_bytes(blobs.data, blobs.offsets)})
                table = table if counts.all() else table.filter(counts > 0)
                keys += len(table)
                yield table.append_column("clock", pa.array(np.floor(1000 * times).astype(np.int64))), times

        is_capped = track.config.max_rows is not None
        for table in sort(piles()) if is_capped else (table for table, _ in piles()):
            while len(table):
                # A cap evicts by the order of the calls, which matters more the nearer a row is to the last.
                part = table.slice(0, keys // 8 + 1 if is_capped else None)
                table, keys = table.slice(len(part)), keys - len(part)
                ids, counts, clocks = (part[name].to_numpy().copy() for name in ("id", "count", "clock"))
                self._assign(track, ids, counts, clocks, Blobs(*to_bytes(one_array(part["blob"]))))

    def _assign(
        self, track: Track, keys: np.ndarray, counts: np.ndarray, clock: int | np.ndarray, blobs: Blobs
    ) -> None:
        store, table = self._rows.store, self._rows.keys[track.name]
        weights = track.weights(Timelines.from_blobs(blobs, len(keys), track.width))
        if track.config.eviction == "lfu":  # only a push counts as a use
            batch = TableIds.of(table, keys)
            store.push([Push(batch, counts.astype(np.int32), counts > 0, None, NO_CLOCK, [])])
            # A key that this push has just evicted must not be assigned again without its count.
            chosen = np.flatnonzero(store.pull([batch], False)[0].found)
            keys, weights, blobs = keys[chosen], weights[chosen], blobs.take(chosen)
            clock = clock if isinstance(clock, int) else clock[chosen]
        store.assign(table, keys, weights, clock, blobs)
