"""The histories and statistics that were looked up for a batch, as of each example's time."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from monolith_torch.features.past.history import MISSING, EventLayout
from monolith_torch.features.ragged import Ragged, offsets_of

# A number's bucket is its sign, its exponent and three more bits: eight steps for each doubling.
_NUMBER_SHIFT = 49


@dataclass(frozen=True)
class Events:
    """One history. Example `i`, at `times[i]`, has the rows `spans[i, 0] : spans[i, 1]` of `entries`."""

    layout: EventLayout
    entries: np.ndarray
    spans: np.ndarray
    times: np.ndarray

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.spans[:, 1] - self.spans[:, 0]

    @property
    def mask(self) -> torch.Tensor:
        """A boolean `[batch, length]` that is true where there is an event. The newest event is last."""
        length = self.layout.spec.length
        return torch.from_numpy(np.arange(length, 0, -1) <= self.lengths[:, None])

    @property
    def seconds(self) -> torch.Tensor:
        """The seconds since each event, as float32 `[batch, length]`, with NaN where there is no event."""
        return self._padded(self.times.repeat(self.lengths) - self.entries[self._places, 1])

    def numbers(self, name: str) -> torch.Tensor:
        """Return a numeric or label field as float32 `[batch, length]`, with NaN where it is missing."""
        own = {each.source: each for each in self.layout.fields if each.is_number or each.table == each.name}
        words = self.entries[self._places, own[name].words.start].view(np.int64)
        return self._padded(
            np.where(words == MISSING, np.nan, words.view(float) if own[name].is_number else words)
        )

    def ids(self) -> dict[str, Ragged]:
        """Each field as a sequence."""
        from monolith_torch.kernels.timelines.events import gather

        layout = self.layout
        # The time comes first here, so each word is one place earlier than in an event.
        places = {each.name: slice(each.words.start - 1, each.words.stop - 1) for each in layout.fields}
        shifts, missing = np.zeros((2, layout.width - 1), np.int64)
        shifts[[places[each.name].start for each in layout.fields if each.is_number]] = _NUMBER_SHIFT
        ids = np.empty((layout.width - 1, self._offsets[-1]), np.int64)
        gather(self.entries.view(np.int64), self.spans, self.times, shifts, ids, missing)
        places |= {layout.since: slice(1)} if layout.since else {}
        return {name: self._sequence(ids[own], missing[own].sum()) for name, own in places.items()}

    def take(self, rows: np.ndarray) -> "Events":
        return replace(self, spans=self.spans[rows], times=self.times[rows])

    def each_event(self) -> "Events":
        """Return one example for each event, with an infinite time since it."""
        places = self._places
        return replace(self, spans=np.column_stack([places, places + 1]), times=np.full(len(places), np.inf))

    def unless(self, given: Ragged | None) -> "Events":
        """Use the supplied history instead, in each row that has one. See `given_name` for the format."""
        if given is None or not len(given.ids):
            return self
        has, width = given.lengths > 0, self.layout.width
        own = np.delete(given.ids, given.offsets[:-1][has]).view(np.float64).reshape(-1, width)
        stops, others = (given.lengths // width).cumsum(), self.take(np.flatnonzero(~has))
        spans = np.column_stack([stops - given.lengths // width, stops])
        spans[~has] = len(own) + np.column_stack([others._offsets[:-1], others._offsets[1:]])
        return replace(self, entries=np.concatenate([own, self.entries[others._places]]), spans=spans)

    @cached_property
    def _offsets(self) -> np.ndarray:
        return offsets_of(self.lengths)

    @property
    def _places(self) -> np.ndarray:
        return np.repeat(self.spans[:, 0] - self._offsets[:-1], self.lengths) + np.arange(self._offsets[-1])

    def _sequence(self, ids: np.ndarray, missing: int) -> Ragged:
        """Convert `[words, events]` to a sequence. With one id for each event, positions are implicit."""
        if len(ids) == 1 and not missing:
            return Ragged(ids[0], self._offsets)
        has = ids.T != MISSING
        counts, back = has.sum(axis=1), np.repeat(self.spans[:, 1] - 1, self.lengths) - self._places
        return Ragged(ids.T[has], offsets_of(counts)[self._offsets], back.repeat(counts))

    def _padded(self, values: np.ndarray) -> torch.Tensor:
        mask = self.mask
        return torch.full(mask.shape, np.nan).masked_scatter_(mask, torch.from_numpy(values).float())


@dataclass(frozen=True)
class Recalled:
    """The events of each history, and each statistic's bucket for each id of its key."""

    histories: Mapping[str, Events]
    buckets: Mapping[str, Ragged]
    prepared: dict[Any, Any] = field(default_factory=dict, compare=False)  # what a model has made of them

    def ids(self) -> dict[str, Ragged]:
        return {**self.buckets, **{k: v for each in self.histories.values() for k, v in each.ids().items()}}

    def take(self, rows: np.ndarray) -> "Recalled":
        histories = {name: events.take(rows) for name, events in self.histories.items()}
        return Recalled(histories, {name: own.take(rows) for name, own in self.buckets.items()})
