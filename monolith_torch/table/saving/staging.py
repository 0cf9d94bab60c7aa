"""One shard's file for a snapshot or a delta. It is of one moment, and is written while training goes on."""

import dataclasses
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from monolith_torch.table.archive import RowFile, StagedFile
from monolith_torch.table.change import Change, Shard, ShardState
from monolith_torch.table.config import EXACT
from monolith_torch.table.memory.precision import PRECISIONS, Precision, precision_of
from monolith_torch.table.saving.capture import Capture
from monolith_torch.table.table import Table

_AT_ONCE_BYTES = 16 << 20  # copied immediately; most deltas fit, and so cost later steps nothing
_MOST_WAITING_BYTES = 32 << 20  # past this, a step writes what it has had to copy


class StagedRows:
    """Made under the store's `lock`. With a `precision` it has only weights, in at most that."""

    def __init__(
        self,
        name: str,
        shard: Shard,
        tables: Mapping[str, Table],
        lock: AbstractContextManager[Any],
        consumer: str,
        full: bool,
        precision: str | None,
    ) -> None:
        self._file, self._lock = StagedFile(name, shard), lock
        self._waiting: deque[tuple[int, Change | ShardState, Precision | None]] = deque()
        self._added = self._written = 0  # bytes: the first under the store's lock, and the second under this
        self._writing = threading.Lock()
        self._error: Exception | None = None
        self._captures: list[Capture] = []
        self._states: list[ShardState] = []
        try:
            for key, table in tables.items():
                self._begin(key, table, consumer, full, PRECISIONS[precision] if precision else None)
        except BaseException:
            self.cancel()
            raise

    def upload(self, folder: str) -> RowFile:
        """Write what is left, and copy the file into `folder`. Steps get their turns meanwhile."""
        try:
            for capture in self._captures:
                while not capture.is_done:
                    with self._lock:
                        capture.advance()
                    self._write_down_to(0)
            with self._lock:  # a step may still be adding the last rows
                self._waiting += [(0, state, None) for state in self._states]
            self._write_down_to(0)
            if self._error:
                raise self._error
            return self._file.upload(folder)
        finally:
            self.cancel()

    def cancel(self) -> None:
        self.fail(InterruptedError(f"{self._file.name} was given up"))
        self._write_down_to(0)
        self._file.close()
        self._captures, self._states = [], []  # or they would wait for the cycle collector

    def keep_up(self) -> None:
        if self._added - self._written > _MOST_WAITING_BYTES:
            self._write_down_to(_MOST_WAITING_BYTES)

    def fail(self, error: BaseException) -> None:
        """`upload` will raise it."""
        self._error = self._error or (
            error if isinstance(error, Exception) else InterruptedError("it was interrupted")
        )
        for capture in self._captures:
            capture.cancel()

    def _begin(self, key: str, table: Table, consumer: str, full: bool, precision: Precision | None) -> None:
        pending, removed = table.journal.take(consumer, full)
        # What the table's first record says besides its rows.
        opening: dict[str, Any] = {"replaces": table.shard} if removed is None else {"removed": removed}

        def copy(numbers: np.ndarray) -> None:
            change = table.copy_out(key, numbers, weights_only=precision is not None)
            change = dataclasses.replace(change, **opening)
            opening.clear()
            self._waiting.append((change.nbytes, change, None if table.config.group == EXACT else precision))
            self._added += change.nbytes

        capture = table.capture(pending, copy, self, has_state=precision is None)
        self._captures.append(capture)
        while not capture.is_done and self._added < _AT_ONCE_BYTES:
            capture.advance()
        if opening and (removed is None or len(removed)):
            copy(np.empty(0, np.int64))
        if precision is None:
            self._states.append(table.shard_state(key, *table.counts.take(consumer, full)))

    def _write_down_to(self, most_bytes: int) -> None:
        """A full disk fails the file, and not the step that found it so."""
        while True:
            with self._writing:
                if not self._waiting or (most_bytes and self._added - self._written <= most_bytes):
                    return
                try:
                    size, item, precision = self._waiting.popleft()
                    self._written += size
                    if not self._error:
                        self._file.write(
                            _narrowed(item, precision) if precision and isinstance(item, Change) else item
                        )
                except BaseException as error:
                    self.fail(error)
                    if not isinstance(error, OSError):
                        raise


def _narrowed(change: Change, precision: Precision) -> Change:
    """Where that makes it smaller, and its values fit."""
    own = precision_of(change.weights)
    dim = own.dim(change.weights.shape[1])
    if precision.row_bytes(dim) >= own.row_bytes(dim) or not precision.holds(change.weights):
        return change
    return dataclasses.replace(change, weights=precision.convert(change.weights))
