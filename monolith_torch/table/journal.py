"""Which ids of a table have changed, for each consumer of its changes."""

import numpy as np

from monolith_torch.table.ids import distinct_ids

_LEAST_ROOM = 4096


class Journal:
    """Without a consumer it records nothing.

    Pushes append to `log` from inside their kernel, once for each row between two reads. All other changes
    come through `note`. A backlog that outgrows the table is dropped for None, which means "everything".
    """

    def __init__(self, header: np.void) -> None:
        self._header = header
        self._log = np.empty(0, np.int64)
        self._backlogs: dict[str, _Backlog | None] = {}

    def note(self, ids: np.ndarray, rows: int) -> None:
        for consumer, backlog in self._backlogs.items():
            if backlog is not None and not backlog.add(ids, limit=rows):
                self._backlogs[consumer] = None

    def note_everything(self) -> None:
        self._backlogs = dict.fromkeys(self._backlogs)

    def reserve(self, incoming: int, rows: int) -> None:
        """Empty the log into the backlogs, and leave room in it for `incoming` more ids."""
        if not self._backlogs:
            return
        self.note(self._log[: self._header["log_size"]], rows)
        if len(self._log) < max(2 * incoming, _LEAST_ROOM):
            self._log = np.empty(max(8 * incoming, _LEAST_ROOM), np.int64)
        self._header["log_at"], self._header["log_room"] = self._log.ctypes.data, len(self._log)
        self._header["log_size"] = 0

    def take(self, consumer: str, rows: int) -> np.ndarray | None:
        """The ids changed since `consumer` last asked. None means all, as it does the first time."""
        self.reserve(0, rows)
        backlog = self._backlogs.get(consumer)
        self._backlogs[consumer] = _Backlog()
        self._header["log_before"] = self._header["step"] + 1
        changed = None if backlog is None else backlog.distinct()
        return None if changed is None or len(changed) > rows else changed

    def forget(self, consumer: str) -> None:
        self._backlogs.pop(consumer, None)
        if not self._backlogs:
            self._header["log_before"] = self._header["log_size"] = 0


class _Backlog:
    def __init__(self) -> None:
        self._parts = [np.empty(0, np.int64)]
        self._size = 0

    def add(self, ids: np.ndarray, limit: int) -> bool:
        """Add ids, and say whether the backlog is still worth keeping."""
        if len(ids):
            self._parts.append(ids.copy())
            self._size += len(ids)
        # Repeats are cleared out only when they have doubled the size, which keeps that work linear.
        if self._size > 2 * len(self._parts[0]) + _LEAST_ROOM:
            self._parts = [self.distinct()]
            self._size = len(self._parts[0])
        return len(self._parts[0]) <= limit

    def distinct(self) -> np.ndarray:
        return distinct_ids(self._parts)
