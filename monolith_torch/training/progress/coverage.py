"""How many times a run has trained on each row, in whichever data set the row appears.

Each pass that the program requests raises a row's `asked` count. The row is trained on when that exceeds its
stored `trained` count. So a new run trains on every pass, and a resumed one only on what is left.
"""

import base64
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from monolith_torch.data.blocks import Blocks
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.kafka.dump_overlap import refuse_streamed
from monolith_torch.data.lineage import lineage_of, read_origins
from monolith_torch.data.source import Position
from monolith_torch.data.stretches import FileRows, Marks, Stretch, files_of, find_repeat, recognise
from monolith_torch.errors import InputError
from monolith_torch.features.ragged import Ragged, offsets_of
from monolith_torch.training.progress.row_counts import Packed, RowCounts
from monolith_torch.training.workers import WorkerGroup

_ROWS_AT_ONCE = 1 << 16

_Found = list[tuple[int | None, Stretch]]
_Numbering = tuple[np.ndarray, np.ndarray]  # where each stretch starts in a source, and what to add there


class Coverage:
    """Numbers the rows in the order in which the run first meets them, and counts passes over each.

    Rows below `known` were met before this process started. Rows from `newest` on came with the last data set
    that had any new rows.
    """

    def __init__(self, workers: WorkerGroup, state: dict[str, Any] | None = None) -> None:
        self._workers, self._trained, self._asked = workers, RowCounts(), RowCounts()
        self._taken_in = RowCounts()  # by histories and statistics, which are ahead of a pass
        self._stretches: list[Stretch] = []
        # A mask of the rows that other runs trained the model on, before a warm start.
        self.inherited: Callable[[Dataset], np.ndarray] | None = None
        self._unmarked: dict[int, FileRows] = {}  # by their places among the stretches
        self._numberings = weakref.WeakKeyDictionary[Blocks, _Numbering]()
        for each in state["stretches"] if state else ():
            marks = tuple(map(base64.b64decode, each["marks"]))
            stretch = Stretch(each["name"], each["rows"], marks, each["stamp"])
            self._add(stretch, each["trained"], each.get("taken_in", each["trained"]))
        self.known, self.newest = len(self), state["newest"] if state else 0

    def __len__(self) -> int:
        return self._trained.starts[-1]

    def state_dict(self) -> dict[str, Any]:
        stretches = [
            vars(each)
            | {
                "marks": [base64.b64encode(end).decode() for end in each.marks],
                "trained": self._trained.packed(place),
                "taken_in": self._taken_in.packed(place),
            }
            for place, each in enumerate(self._stretches)
        ]
        return {"stretches": stretches, "newest": self.newest}

    def meet(self, data: Dataset, streamed: Position | None = None) -> None:
        """Number the new rows among those that `data` was loaded with.

        Known rows that reappear in a rewritten file raise an error. `streamed` is how far the run has read
        its topics.
        """
        if (source := lineage_of(data.blocks).source) in self._numberings:
            return
        found = self._recognised(data)
        starts = offsets_of(np.array([each.rows for _, each in found])).tolist()
        new = [range(*starts[at : at + 2]) for at, (place, _) in enumerate(found) if place is None]
        if new:
            self._workers.on_leader(lambda: self._refuse_repeats(data, new, streamed or {}))
            self.newest = self.known
        files = {file.stamp: file for file in files_of(source, data.features)}
        for at, (place, each) in enumerate(found):
            if place is None:
                found[at] = (place := self._add(each)), each
            elif new:  # with nothing new, the run stays as it was saved
                self._stretches[place] = each
            if not each.marks:
                file = self._unmarked[place] = files[each.stamp]
                source.watchers |= dict.fromkeys([file.blocks[0], file.blocks[-1]], file.notice)
        self._numberings[source] = self._numbering(found)

    def mark(self) -> None:
        """Record the content hashes that identify the files read so far. Every worker calls this."""
        if not self._unmarked:
            return
        for theirs in self._workers.gather(
            {place: dict(file.hashed) for place, file in self._unmarked.items()}
        ):
            for place, hashed in theirs.items():
                self._unmarked[place].hashed.update(hashed)

        def marks() -> dict[int, Marks]:
            taken: dict[int, Marks] = {}
            for place, file in self._unmarked.items():
                if file.hashed or self._trained.packed(place) != 0:
                    taken[place] = ()
                    with suppress(InputError):  # a file that is gone must not cost the snapshot
                        taken[place] = file.marks(file.rows)
            return taken

        for place, taken in self._workers.on_leader(marks).items():
            self._stretches[place].marks = taken
            del self._unmarked[place]

    def number(self, source: Blocks, numbers: np.ndarray) -> None:
        """Assign existing numbers to the rows of `source`, which is a stored copy of known rows."""
        shifts = numbers - np.arange(len(numbers))
        starts = np.flatnonzero(np.append(True, shifts[1:] != shifts[:-1]))
        self._numberings[source] = starts, shifts[starts]

    def has_met(self, data: Dataset) -> bool:
        """Whether any of the rows that `data` was loaded with is known from before this process."""
        starts, shifts = self._numbering_of(data)
        return bool((starts + shifts < self.known).any())

    def spans_of(self, data: Dataset) -> list[list[int]]:
        """Where the numbers of the rows that `data` was loaded with start and stop, in rising order."""
        starts, shifts = self._numbering_of(data)
        stops = np.append(starts[1:], len(lineage_of(data.blocks).source))
        bounds, counts = np.unique([starts + shifts, stops + shifts], return_counts=True)
        return bounds[counts == 1].reshape(-1, 2).tolist()

    def numbers(self, data: Dataset, spans: Iterable[range] | None = None) -> Iterator[Ragged]:
        """The origins of the rows, or of `spans` of their blocks, by the run's numbers."""
        lineage, numbering = lineage_of(data.blocks), self._numbering_of(data)
        for group in _grouped([data.span] if spans is None else spans):
            origins = read_origins(lineage, group)
            yield Ragged(_numbers_of(origins.ids, numbering), origins.offsets)

    def mask(self, data: Dataset, test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """For each row, whether its number passes the test."""
        parts = (test(numbers.ids[numbers.offsets[:-1]]) for numbers in self.numbers(data))
        return np.concatenate([np.empty(0, bool), *parts])

    def is_due(self, numbers: np.ndarray) -> np.ndarray:
        return self._trained[numbers] < self._asked[numbers]

    def times(self, numbers: np.ndarray) -> np.ndarray:
        return self._trained[numbers]

    def has_trained_on(self, data: Dataset) -> np.ndarray:
        """A mask of the rows that were trained on. Only for a finished run, which meets no new rows."""
        self._numberings[lineage_of(data.blocks).source] = self._numbering_of(data)
        return self.mask(data, lambda numbers: self.times(numbers) > 0)

    def unseen(self, data: Dataset) -> Dataset:
        """The data without the rows that an earlier run or process trained on.

        Rows that this process has requested itself are kept.
        """
        if self.inherited:
            data = data._where(~self.inherited(data))
        if not self.known:
            return data
        return data._where(self.mask(data, lambda numbers: self._trained[numbers] <= self._asked[numbers]))

    def has_taken_in(self, data: Dataset) -> np.ndarray:
        return self.mask(data, lambda numbers: self._taken_in[numbers] > 0)

    def take_in(self, data: Dataset) -> np.ndarray:
        """Record that histories and statistics have the rows' events. Returns a mask of the new ones."""
        lineage = lineage_of(data.blocks)
        are_new = np.zeros(len(lineage.source), bool)
        for group in _grouped([data.span]):
            rows = read_origins(lineage, group).ids
            numbers = _numbers_of(rows, self._numbering_of(data))
            are_new[rows] = own = self._taken_in[numbers] == 0
            self._taken_in[numbers[own]] = np.ones(np.count_nonzero(own), np.int32)
        return are_new

    def ask(self, data: Dataset, times: int = 1) -> None:
        for numbers in self.numbers(data):
            self._asked[numbers.ids] = self._asked[numbers.ids] + times

    def ask_unopened(self, spans: Iterable[Sequence[int]], times: int) -> None:
        for span in (span for group in _grouped(range(*each) for each in spans) for span in group):
            numbers = np.arange(span.start, span.stop)
            self._asked[numbers] = self._asked[numbers] + times

    def settle(self, data: Dataset, spans: Iterable[range] | None = None, *, skipped: bool = False) -> None:
        """Record that the rows have had all requested passes. With `skipped`, only rows that are not due."""
        for origins in self.numbers(data, spans):
            numbers = origins.ids
            if skipped:
                numbers = numbers[np.repeat(~self.is_due(numbers[origins.offsets[:-1]]), origins.lengths)]
            numbers = numbers[self.is_due(numbers)]
            self._trained[numbers] = self._asked[numbers]

    def _add(self, stretch: Stretch, trained: Packed = 0, taken_in: Packed = 0) -> int:
        self._taken_in.append(stretch.rows, taken_in)
        self._stretches.append(stretch)
        self._trained.append(stretch.rows, trained)
        self._asked.append(stretch.rows)
        return len(self._stretches) - 1

    def _recognised(self, data: Dataset) -> _Found:
        source = lineage_of(data.blocks).source
        return self._workers.on_leader(lambda: recognise(files_of(source, data.features), self._stretches))

    def _refuse_repeats(self, data: Dataset, spans: list[range], streamed: Position) -> None:
        # What the program has asked for already, it may ask for again in any form.
        unasked = [
            each
            for place, each in enumerate(self._stretches)
            if self._trained.starts[place] < self.known and self._asked.packed(place) == 0
        ]
        source = lineage_of(data.blocks).source
        if repeat := find_repeat(source, spans, data.features, unasked):
            raise InputError(
                f"{repeat[0]} repeats rows that the run has seen in {repeat[1].name}, but in a changed "
                "form, so they cannot be distinguished from new rows. Only add files, or append to them; "
                "pass only the new rows; or set resume=model to train on all of these rows"
            )
        if streamed:
            refuse_streamed(source, spans, streamed)

    def _numbering_of(self, data: Dataset) -> _Numbering:
        return self._numberings.get(lineage_of(data.blocks).source) or self._numbering(self._recognised(data))

    def _numbering(self, found: _Found) -> _Numbering:
        """Rows that the run has not met come after all that it has."""
        starts = offsets_of(np.array([each.rows for _, each in found]))[:-1]
        firsts = [len(self) if place is None else self._trained.starts[place] for place, _ in found]
        return starts, firsts - starts


def _numbers_of(rows: np.ndarray, numbering: _Numbering) -> np.ndarray:
    starts, shifts = numbering
    return rows + shifts[np.searchsorted(starts, rows, side="right") - 1 if len(starts) > 1 else 0]


def _grouped(spans: Iterable[range]) -> Iterator[list[range]]:
    """The spans, cut and gathered into groups of a size that is quick to work on."""
    group, rows = [], 0
    for span in spans:
        for start in range(0, len(span), _ROWS_AT_ONCE):
            group.append(span[start : start + _ROWS_AT_ONCE])
            if (rows := rows + len(group[-1])) >= _ROWS_AT_ONCE:
                yield group
                group, rows = [], 0
    if group:
        yield group
