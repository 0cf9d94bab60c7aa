"""What a history or a statistic records of a batch, reads from a timeline, and keeps of one."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from monolith_torch.errors import InputError
from monolith_torch.features import Features, Ragged, Statistic
from monolith_torch.features.batch import Batch
from monolith_torch.features.columns.revisions import Revisions
from monolith_torch.features.derived import MAX_CROSSED_IDS, crossed
from monolith_torch.features.past.history import EventLayout
from monolith_torch.features.past.keyed import KeyedSpec
from monolith_torch.kernels.timelines import events, totals
from monolith_torch.kernels.timelines.order import KNOWN, TIME
from monolith_torch.nn.past.scratch import empty
from monolith_torch.nn.past.timelines import KeyedEvents, Timelines
from monolith_torch.nn.sampling import are_counted, sampling_weights
from monolith_torch.table.config import EXACT, RETENTION, TableConfig

_YEAR = 365 * 86_400
_STEPS_A_WINDOW = 48  # fewer than a statistic has pending entries, so that none of those is summed


def latest_date() -> float:
    """Returns the time beyond which a timestamp is taken to be wrong."""
    return time.time() + _YEAR


class Track(ABC):
    """A table whose rows each hold one key's timeline. With no `keys`, all examples share one timeline."""

    width: int  # of an entry
    answer: tuple[int, type]  # the size and the type of what `read` gives for an example

    def __init__(
        self, name: str, dim: int, spec: KeyedSpec, features: Features, options: Mapping[str, Any] | None
    ) -> None:
        policies = {key: value for key, value in (options or {}).items() if key in RETENTION}
        self.config = TableConfig(name, dim, init="zeros", seed=0, group=EXACT, **policies)
        self.name, self.spec, self.features = name, spec, features
        self.keys = () if options is None else spec.keys
        expire_after = self.config.expire_after
        self.lifetime = expire_after if isinstance(expire_after, float) else math.inf
        self.lateness = 0.0  # how long after its time a revision may ask for the past

    def keys_in(self, batch: Batch) -> Ragged:
        if not self.keys:
            return Ragged(np.zeros(len(batch), np.int64), np.arange(len(batch) + 1))
        keys, *others = map(batch.ragged, self.keys)
        for other in others:
            if (keys.lengths * other.lengths).max(initial=0) > MAX_CROSSED_IDS:
                raise InputError(f"feature {self.spec.name!r}: a row has over {MAX_CROSSED_IDS:,} keys")
            keys = crossed(keys, other, keys.lengths * other.lengths)
        return keys

    def record(self, features: Features, batch: Batch, keys: Ragged, times: np.ndarray) -> KeyedEvents:
        """`features` are those of the batch, which may have fewer ids and numbers than the model."""
        parts = [self._dated(features, batch, times)]
        if (revisions := batch.revisions) is not None:
            if not self.features.timestamp:
                raise InputError(f"{self.spec.name!r} needs a `timestamp` on examples from `join emit=early`")
            self.lateness, earlier = max(self.lateness, revisions.windows.max()), batch.replaced()
            nothing = np.full_like(parts[0], np.inf)
            parts = self._revised(
                parts[0], self._dated(features, earlier, times) if earlier else nothing, revisions
            )
        is_plain = len(keys.ids) == len(batch) and keys.lengths.all()
        events = [
            KeyedEvents(keys.ids, each if is_plain else each.repeat(keys.lengths, axis=0)) for each in parts
        ]
        return KeyedEvents.joined(events) if len(events) > 1 else events[0]

    def settled(self, timelines: Timelines) -> Timelines:
        """Removes the entries that revisions have retracted."""
        return timelines

    @abstractmethod
    def united(self, old: Timelines, new: Timelines) -> Timelines:
        """Merges two sets of timelines that may overlap, without counting anything twice."""

    @abstractmethod
    def read(self, timelines: Timelines, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
        """What was known before each time, of the key at each place."""

    @abstractmethod
    def kept(self, timelines: Timelines, cut: float) -> Timelines:
        """Trims to what later examples can need. Entries before `cut` are trimmed separately."""

    @abstractmethod
    def weights(self, timelines: Timelines) -> np.ndarray:
        """The rows that carry these timelines."""

    @abstractmethod
    def _entries(
        self, features: Features, batch: Batch, times: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | bool]:
        """One for each example, and which of them count."""

    @abstractmethod
    def _revised(self, now: np.ndarray, before: np.ndarray, revisions: Revisions) -> list[np.ndarray]:
        """Returns what each example adds, given its entry and that of the example that it replaces."""

    def _dated(self, features: Features, batch: Batch, times: np.ndarray) -> np.ndarray:
        entries, counts = self._entries(features, batch, times)
        if self.spec.given:
            counts = counts & (self._label(batch, self.spec.given) == 1)
        if batch.revisions is not None:
            counts = counts & are_counted(batch, self.features.label_specs).numpy(force=True)
        delay: float | np.ndarray = self.features.delay or 0.0
        if batch.label_delays is not None and self.features.timestamp:
            delay = np.maximum(batch.label_delays, delay)
        entries[:, KNOWN], entries[:, TIME] = np.where(counts, times + delay, np.inf), times
        return entries

    def _label(self, batch: Batch, name: str) -> np.ndarray:
        assert batch.labels is not None
        return batch.labels[:, self.features.labels.index(name)].numpy(force=True)


class HistoryTrack(Track):
    """A row's weight is its number of events, and `read` returns the span of the events."""

    answer = 2, np.int64

    def __init__(self, layout: EventLayout, features: Features, options: Mapping[str, Any]) -> None:
        super().__init__(f"{layout.spec.name}.events", 1, layout.spec, features, options)
        self.layout, self.width = layout, layout.width
        self._keeps_labels = any(
            name in features.labels and name != self.spec.given for name in layout.spec.of
        )

    def settled(self, timelines: Timelines) -> Timelines:
        return (
            Timelines.made(events.retract, [timelines]) if self.lateness and self._keeps_labels else timelines
        )

    def united(self, old: Timelines, new: Timelines) -> Timelines:
        return Timelines.made(events.unite, [old, new]) if len(old.entries) else new

    def read(self, timelines: Timelines, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
        spans = empty((len(keys), 2), np.int64)
        events.find_spans(*timelines, keys, times, self.layout.spec.length, self.lifetime, spans)
        return spans

    def kept(self, timelines: Timelines, cut: float) -> Timelines:
        return Timelines.made(
            events.trim, [timelines], self.layout.spec.length, cut, latest_date(), self.lateness
        )

    def weights(self, timelines: Timelines) -> np.ndarray:
        return np.diff(timelines.offsets)[:, None].astype(np.float32)

    def _entries(self, features: Features, batch: Batch, times: np.ndarray) -> tuple[np.ndarray, bool]:
        def values_of(name: str) -> Ragged | np.ndarray:
            if name in batch.ids:
                return batch.ragged(name)
            if name in self.features.labels:
                return self._label(batch, name)
            return batch.numbers[:, features.number_places[name].start].numpy(force=True)

        return self.layout.pack(len(batch), values_of), True

    def _revised(self, now: np.ndarray, before: np.ndarray, revisions: Revisions) -> list[np.ndarray]:
        """An event with labels becomes known when its window ends. Until then, revisions replace it."""
        if not self._keeps_labels:
            now[before[:, KNOWN] < np.inf, KNOWN] = np.inf
            return [now]
        closing = now[:, TIME] + np.maximum(revisions.windows, self.features.delay or 0.0)
        for entries in (now, before):
            np.copyto(
                entries[:, KNOWN], closing, where=(revisions.requests >= 0) & (entries[:, KNOWN] < np.inf)
            )
        before[:, TIME] *= -1
        return [now, before]


class StatisticTrack(Track):
    """A row's weights are the examples and the total. `read` adds the seconds since the last event."""

    width, answer = totals.WIDTH, (3, np.float64)

    def __init__(self, spec: Statistic, features: Features, options: Mapping[str, Any] | None) -> None:
        """With no `options`, it is the prior of a rate."""
        super().__init__(
            f"{spec.name}.{'prior' if options is None else 'totals'}", 2, spec, features, options
        )
        self._kind, self._of = spec.kind, spec.of
        self._decay = 1 / spec.half_life if isinstance(spec.half_life, float) else 0.0

    def undated(self, rows: np.ndarray, found: np.ndarray, date: float) -> Timelines:
        """Of rows that have their totals and no timeline, as format 1 stored them."""
        entries = np.full((np.count_nonzero(found), self.width), date)
        entries[:, totals.EVENTS :] = rows[found][:, [0, 0, 1]]
        return Timelines(np.append(0, found.cumsum()), entries)

    def united(self, old: Timelines, new: Timelines) -> Timelines:
        if not (len(old.entries) and len(new.entries)):
            return old if len(old.entries) else new
        return Timelines.made(totals.unite, [old, new], self._decay, np.empty((2, self.width)))

    def read(self, timelines: Timelines, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
        figures, running = empty((len(keys), 3)), empty(timelines.entries.shape)
        totals.read(*timelines, keys, times, self._decay, self.lifetime, running, figures)
        return figures

    def kept(self, timelines: Timelines, cut: float) -> Timelines:
        return Timelines.made(
            totals.thin, [timelines], self._decay, self.lifetime, cut, latest_date(), self.lateness
        )

    def weights(self, timelines: Timelines) -> np.ndarray:
        keys = np.arange(len(timelines.offsets) - 1, dtype=np.int32)
        figures, running = np.empty((len(keys), 3)), np.empty_like(timelines.entries)
        totals.read(*timelines, keys, np.full(len(keys), np.inf), 0.0, np.inf, running, figures)
        return figures[:, :2].astype(np.float32)

    def _entries(self, features: Features, batch: Batch, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        entries = np.empty((len(batch), self.width))
        entries[:, totals.FIRST], entries[:, totals.EVENTS] = times, 1
        weights = sampling_weights(batch, self.features.label_specs).numpy(force=True)
        entries[:, totals.EXAMPLES] = entries[:, totals.TOTAL] = weights
        if self._of is not None:
            is_sum = self._kind == "sum"
            values = batch.amounts[self._of].numpy(force=True) if is_sum else self._label(batch, self._of)
            entries[:, totals.TOTAL] *= values
        return entries, ~np.isnan(entries[:, totals.TOTAL])  # a row that lacks the label says nothing of it

    def _revised(self, now: np.ndarray, before: np.ndarray, revisions: Revisions) -> list[np.ndarray]:
        """Rounds the times at which they become known, so a revision reads what its first example did."""
        known, sums = np.minimum(now[:, KNOWN], before[:, KNOWN]), slice(totals.EXAMPLES, totals.TOTAL + 1)
        added, taken = (np.where(each[:, [KNOWN]] < np.inf, each[:, sums], 0) for each in (now, before))
        step = np.where(is_early := revisions.windows > 0, revisions.windows / _STEPS_A_WINDOW, 1)
        known = np.where(is_early, np.maximum(np.ceil(known / step) * step, known), known)
        now[:, KNOWN], now[:, sums] = np.where((added != taken).any(axis=1), known, np.inf), added - taken
        return [now]
