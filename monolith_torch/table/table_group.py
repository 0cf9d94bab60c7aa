"""The hot path: a pull or a push on many tables, in a few kernel calls however many they are."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from monolith_torch.errors import InputError
from monolith_torch.kernels import updates
from monolith_torch.kernels.rows import lookup
from monolith_torch.table.memory import buffers
from monolith_torch.table.memory.precision import PRECISIONS
from monolith_torch.table.store import Pulled, Push, TableIds, Update
from monolith_torch.table.table import Table
from monolith_torch.table.threads import spread, spread_evenly

_NO_COUNTS = np.empty(0, np.int32)
_KINDS: dict[int, np.ndarray] = {each.number: np.empty(0, each.lanes) for each in PRECISIONS.values()}


class TableGroup:
    """Tables whose rows have the same segments. Kernels check no bounds, so every call is checked here."""

    def __init__(self, tables: Sequence[Table]) -> None:
        shapes = {tuple(segment.dim for segment in table.config.segments) for table in tables}
        if len(shapes) != 1 or len(set(tables)) != len(tables):
            raise InputError("the tables of one batch must be distinct, and have rows of one shape")
        self._tables = tables
        self._addresses = np.array([table.address for table in tables], np.int64)
        self._capped = [table for table in tables if table.config.max_rows is not None]
        self._dims = shapes.pop()
        self._dim = sum(self._dims)
        self._no_first_values = np.empty((0, self._dim), np.float32)
        self._scratch = np.empty((len(tables), self._dim), np.float32)
        # Only the precision of rows that are served can change.
        self._served = [table for table in tables if table.is_served]
        self._precisions = {table.layout.precision.number for table in tables if not table.is_served}
        # What the latest pulls found, of which one may be a step ahead, to spare their pushes the search.
        self._pulled: deque[tuple[TableIds, np.ndarray, np.ndarray]] = deque(maxlen=2)

    def pull(self, batch: TableIds, training: bool) -> Pulled:
        size, offsets, removals = self._checked_size(batch), batch.offsets, np.full(len(self._tables), -1)
        numbers, out = buffers.empty((size,), np.int64), buffers.empty((size, self._dim), np.float32)
        for tables in self._by_precision(offsets):
            spread_evenly(lookup.pull, offsets, *tables, batch.ids, training, removals, numbers, out)
        if training:
            self._pulled.append((batch, removals, numbers))
        return Pulled(out, numbers >= 0)

    def push(self, push: Push) -> None:
        size, offsets = self._checked_push_size(push), push.batch.offsets
        self._prepare(push)
        sizes_before = [len(table) for table in self._capped]
        first_values = self._no_first_values if push.first_values is None else push.first_values
        found = next((own for batch, *own in self._pulled if batch is push.batch), None)
        removals, numbers = found or (np.full(len(self._tables), -1), buffers.empty((size,), np.int64))
        arguments = push.batch.ids, push.counts, push.missed, first_values, self._scratch, removals, numbers
        kinds = self._by_precision(offsets)
        for tables in kinds:
            spread(lookup.begin_push, offsets, *tables, *arguments)
        for number, table in enumerate(self._tables):
            if table.captures:
                table.preserve(numbers[offsets[number] : offsets[number + 1]])
        # The first update notes the rows' use too, while it has them at hand.
        counts = push.counts
        for update in push.updates or [Update(0, np.empty((size, 0), np.float32), updates.SGD, {})]:
            settings = np.array([update.settings.get(name, 0) for name in updates.NAMES], np.float64)
            change = update.gradients, update.segment, sum(self._dims[: update.segment]), settings
            for tables in kinds:
                use = numbers, counts, push.clock, push.missed
                spread_evenly(updates.kernel_for(update.rule), offsets, *tables, *use, *change)
            counts = _NO_COUNTS
        for table, before in zip(self._capped, sizes_before, strict=True):
            table.keep_cap(new_from=before)

    def _by_precision(self, offsets: np.ndarray) -> list[tuple[np.ndarray, np.ndarray, int, np.ndarray]]:
        """The first arguments of each call of a kernel."""
        numbers = self._precisions.union([table.layout.precision.number for table in self._served])
        return [(self._addresses, offsets, number, _KINDS[number]) for number in numbers]

    def _prepare(self, push: Push) -> None:
        rules = np.full(len(self._dims), lookup.ANY_RULE)
        for update in push.updates:
            rules[update.segment] = update.rule
        offsets, unprepared = push.batch.offsets, np.empty(len(self._tables), np.int64)
        for number in unprepared[: lookup.find_unprepared(self._addresses, offsets, rules, unprepared)]:
            self._tables[number].prepare(int(offsets[number + 1] - offsets[number]), rules.tolist())

    def _checked_size(self, batch: TableIds) -> int:
        size, offsets = len(batch.ids), batch.offsets
        _check(batch.ids, (size,), np.int64)
        _check(offsets, (len(self._tables) + 1,), np.int64)
        if offsets[0] != 0 or offsets[-1] != size or (offsets[1:] < offsets[:-1]).any():
            raise InputError("a batch's offsets must increase from 0 to its number of ids")
        return size

    def _checked_push_size(self, push: Push) -> int:
        size = self._checked_size(push.batch)
        _check(push.counts, (size,), np.int32)
        _check(push.missed, (size,), np.bool_)
        if push.first_values is not None:
            _check(push.first_values, (size, self._dim), np.float32)
        for update in push.updates:
            if not 0 <= update.segment < len(self._dims) or update.rule not in updates.RULES:
                raise InputError(f"there is no segment {update.segment} or no rule {update.rule}")
            _check(update.gradients, (size, self._dims[update.segment]), np.float32)
        return size


def _check(array: np.ndarray, shape: tuple[int, ...], dtype: type) -> None:
    if array.shape != shape or array.dtype != dtype:
        raise InputError(f"expected {np.dtype(dtype)}{list(shape)}, not {array.dtype}{list(array.shape)}")
