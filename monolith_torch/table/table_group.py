"""The hot path: a pull or a push on many tables, in a few kernel calls however many they are."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from monolith_torch.errors import InputError
from monolith_torch.kernels import rows, updates
from monolith_torch.table.memory import buffers
from monolith_torch.table.store import Pulled, Push, TableIds
from monolith_torch.table.table import Table
from monolith_torch.table.threads import spread


class TableGroup:
    """Tables whose rows have the same segments. Kernels check no bounds, so every call is checked here."""

    def __init__(self, tables: Sequence[Table]) -> None:
        shapes = {tuple(segment.dim for segment in table.config.segments) for table in tables}
        if len(shapes) != 1 or len(set(tables)) != len(tables):
            raise InputError("the tables of one batch must be distinct, and have rows of one shape")
        self._tables = tables
        self._addresses = np.array([table.address for table in tables], np.int64)
        self._capped = [table for table in tables if table.cap is not None]
        self._dims = shapes.pop()
        self._dim = sum(self._dims)
        self._no_first_values = np.empty((0, self._dim), np.float32)
        # The row numbers of the latest pulls, of which one may be a step ahead, for their pushes to try.
        self._pulled: deque[tuple[TableIds, np.ndarray]] = deque(maxlen=2)

    def pull(self, batch: TableIds, training: bool) -> Pulled:
        size = self._checked_size(batch)
        numbers, out = buffers.empty((size,), np.int64), buffers.empty((size, self._dim), np.float32)
        spread(rows.pull, batch.offsets, self._addresses, batch.offsets, batch.ids, training, numbers, out)
        if training:
            self._pulled.append((batch, numbers))
        return Pulled(out, numbers >= 0)

    def push(self, push: Push) -> None:
        size = self._checked_push_size(push)
        offsets, tables = push.batch.offsets, self._addresses
        self._prepare(push)
        sizes_before = [len(table) for table in self._capped]
        first_values = self._no_first_values if push.first_values is None else push.first_values
        guesses = next((numbers for batch, numbers in self._pulled if batch is push.batch), None)
        numbers = buffers.empty((size,), np.int64) if guesses is None else guesses
        arguments = push.batch.ids, push.counts, push.missed, first_values, push.clock, guesses is not None
        spread(rows.begin_push, offsets, tables, offsets, *arguments, numbers)
        for update in push.updates:
            settings = np.array([update.settings.get(name, 0) for name in updates.NAMES], np.float64)
            change = update.gradients, update.segment, sum(self._dims[: update.segment]), settings
            spread(updates.kernel_for(update.rule), offsets, tables, offsets, numbers, push.missed, *change)
        for table, before in zip(self._capped, sizes_before, strict=True):
            table.keep_cap(new_from=before)

    def _prepare(self, push: Push) -> None:
        rules = np.full(len(self._dims), rows.ANY_RULE)
        for update in push.updates:
            rules[update.segment] = update.rule
        offsets, unprepared = push.batch.offsets, np.empty(len(self._tables), np.int64)
        for number in unprepared[: rows.find_unprepared(self._addresses, offsets, rules, unprepared)]:
            self._tables[number].prepare(int(offsets[number + 1] - offsets[number]), rules.tolist())

    def _checked_size(self, batch: TableIds) -> int:
        size, offsets = len(batch.ids), batch.offsets
        _check(batch.ids, (size,), np.int64)
        _check(offsets, (len(self._tables) + 1,), np.int64)
        if offsets[0] != 0 or offsets[-1] != size or (offsets[1:] < offsets[:-1]).any():
            raise InputError("a batch's offsets must rise from 0 to its number of ids")
        return size

    def _checked_push_size(self, push: Push) -> int:
        size = self._checked_size(push.batch)
        _check(push.counts, (size,), np.int32)
        _check(push.missed, (size,), np.bool_)
        if push.first_values is not None:
            _check(push.first_values, (size, self._dim), np.float32)
        for update in push.updates:
            if not 0 <= update.segment < len(self._dims) or update.rule not in updates.STATE_SIZES:
                raise InputError(f"there is no segment {update.segment} or no rule {update.rule}")
            _check(update.gradients, (size, self._dims[update.segment]), np.float32)
        return size


def _check(array: np.ndarray, shape: tuple[int, ...], dtype: type) -> None:
    if array.shape != shape or array.dtype != dtype:
        raise InputError(f"expected {np.dtype(dtype)}{list(shape)}, not {array.dtype}{list(array.shape)}")
