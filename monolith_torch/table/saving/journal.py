"""Which rows of a table have changed or gone, for each consumer of its changes."""

from dataclasses import dataclass

import numpy as np

from monolith_torch.kernels.rows import marks
from monolith_torch.table.ids import distinct_ids
from monolith_torch.table.memory.cuckoo_map import KeyedRows
from monolith_torch.table.memory.region import Region

_MOST_CONSUMERS = 8  # the bits of a mark
_LEAST_ROOM = 4096


class _Backlog:
    def __init__(self) -> None:
        self._parts = [np.empty(0, np.int64)]
        self._size = 0

    def add(self, ids: np.ndarray, limit: int) -> bool:
        """Add ids, and say whether the backlog is still worth keeping."""
        if len(ids):
            self._parts.append(ids)
            self._size += len(ids)
        # Repeats are cleared out only when they have doubled the size, which keeps that work linear.
        if self._size > 2 * len(self._parts[0]) + _LEAST_ROOM:
            self._parts = [self.distinct()]
            self._size = len(self._parts[0])
        return len(self._parts[0]) <= limit

    def distinct(self) -> np.ndarray:
        return distinct_ids(self._parts)


@dataclass
class _Consumer:
    """Once more ids have gone than the table has rows, `removed` is None: it is to get the whole table."""

    bit: int
    removed: _Backlog | None = None


class Journal:
    """Without a consumer it records nothing. Pushes mark rows from inside their kernel."""

    def __init__(self, header: np.void, index: KeyedRows) -> None:
        self._header, self._index = header, index
        self._consumers: dict[str, _Consumer] = {}  # the last to have asked comes last
        self._region: Region | None = None

    def reserve(self) -> None:
        """Have a mark for each row that there is room for, if anybody follows."""
        if not self._consumers:
            self._header["marks_at"], self._region = 0, None
            return
        self._region = self._region or Region()
        self._header["marks_room"] = 0
        self._region.reserve(self._index.room + 7)
        self._header["marks_at"], self._header["marks_room"] = self._region.address, self._index.room

    def note_changes(self, numbers: np.ndarray) -> None:
        if self._region:
            self._marks[numbers] = marks.CHANGED

    def note_removal(self, ids: np.ndarray, gaps: np.ndarray) -> None:
        """These ids, all distinct, have just left these gaps."""
        rows = len(self._index)
        if self._region:
            marks.follow_removal(self._marks, rows + len(ids), gaps)
        for consumer in self._consumers.values():
            if consumer.removed is not None and not consumer.removed.add(ids, limit=rows):
                consumer.removed = None

    def note_everything(self) -> None:
        for consumer in self._consumers.values():
            consumer.removed = None

    def take(self, name: str, full: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """The rows changed since this consumer last asked, as bits, and the ids that have gone.

        In place of those ids, None says that these are all rows, as they are the first time.
        """
        rows, consumer = len(self._index), self._consumers.pop(name, None) or self._new_consumer()
        backlog, consumer.removed = consumer.removed, _Backlog()
        self._consumers[name] = consumer
        self.reserve()
        pending = np.empty(-(-rows // 8), np.uint8)
        marks.take_marks(self._marks[: 8 * len(pending)].view(np.uint64), consumer.bit, pending)
        if full or backlog is None or len(gone := backlog.distinct()) > rows:
            return np.full_like(pending, 0xFF), None
        return pending, gone[self._index.numbers(gone) < 0]

    def forget(self, name: str) -> None:
        self._consumers.pop(name, None)
        self.reserve()

    @property
    def _marks(self) -> np.ndarray:
        assert self._region
        return self._region.flat(self._index.room + 7, np.uint8)

    def _new_consumer(self) -> _Consumer:
        if len(self._consumers) == _MOST_CONSUMERS:
            del self._consumers[next(iter(self._consumers))]
        return _Consumer(min(set(range(_MOST_CONSUMERS)) - {each.bit for each in self._consumers.values()}))
