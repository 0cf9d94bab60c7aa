"""One table, or one shard of it: everything that happens to rows outside a pull and a push."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from monolith_torch.errors import InputError
from monolith_torch.kernels.layout import NO_CLOCK
from monolith_torch.kernels.rows import history, lookup
from monolith_torch.table.change import STATE_DROPPED, Change, Shard, ShardState
from monolith_torch.table.config import TableConfig
from monolith_torch.table.eviction import EvictionQueue
from monolith_torch.table.memory.blobs import BlobHeap, Blobs
from monolith_torch.table.memory.precision import FLOAT32, INT8, Precision, precision_of
from monolith_torch.table.memory.row_layout import RowLayout
from monolith_torch.table.memory.storage import STATE_SIZES, Storage
from monolith_torch.table.saving.capture import Capture, RowWriter
from monolith_torch.table.saving.journal import Journal

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 2 << 20
_IDS_AT_ONCE = 1 << 17


class Table(Storage):
    """Rows with their policies and their journal. The store that holds it does the locking."""

    def __init__(self, config: TableConfig, shard: Shard, served: Precision | None = None) -> None:
        self.shard = shard
        self.captures: list[Capture] = []
        super().__init__(config, served)
        self.journal = Journal(self.header, self.index)
        self._expired = self._evicted = 0
        self._blobs: BlobHeap | None = None

    def configure(self, config: TableConfig) -> None:
        super().configure(config)
        self.cap = None if config.max_rows is None or self.is_served else config.max_rows // self.shard.count
        if self.cap == 0:
            raise InputError(
                f"table {config.name!r}: max_rows={config.max_rows} is less than one for each shard"
            )
        self._queue = EvictionQueue(config.eviction)

    def held_bytes(self) -> int:
        """Always counts the journal's byte for each row, so that saving does not change the result."""
        parts = self.index, self.counts, self.sketch, self._blobs
        return (0 if self.is_served else len(self)) + sum(part.nbytes for part in parts if part is not None)

    def reserve(self, incoming: int) -> None:
        """Make sure that kernels can add `incoming` rows."""
        self.index.reserve(incoming)
        self.journal.reserve()

    def prepare(self, incoming: int, rules: Sequence[int]) -> None:
        """Get ready for a push of `incoming` ids."""
        if self.is_served or STATE_DROPPED in self.rules:
            raise InputError(
                f"the rows of table {self.config.name!r} come from mt.load, which leaves out the "
                "optimizer's state and the admission counts. To continue training from a run, use "
                "mt.Trainer(model, warm_start=RUN_DIR)"
            )
        self.reserve(incoming)
        if not self.header["sketch_alone"]:
            self.counts.reserve(incoming)
        self.set_rules(
            [old if new == lookup.ANY_RULE else new for old, new in zip(self.rules, rules, strict=True)]
        )

    def set_rules(self, rules: Sequence[int]) -> None:
        if tuple(rules) != self.rules:
            self.finish_captures(only_of_state=True)
        super().set_rules(rules)

    def assign(
        self, ids: np.ndarray, weights: np.ndarray, clock: int | np.ndarray, blobs: Blobs | None = None
    ) -> None:
        """Set weights and any `blobs`, past the admission filter. It counts as a use of the rows."""
        before = len(self)
        change = Change(self.config.name, ids, weights.astype(np.float32, copy=False), blobs=blobs)
        self._check_fit(change)
        self._check_range(change)
        if self.is_served:  # or the table would be widened to hold them
            change = dataclasses.replace(change, weights=self.layout.precision.convert(change.weights))
        numbers = self._claim(change)
        self.header["step"] += 1
        if not self.is_served:
            history.note_assignments(self.address, numbers, np.broadcast_to(clock, len(ids)).astype(np.int64))
        self.keep_cap(new_from=before)

    def ids(self) -> np.ndarray:
        return self.layout.ids(self.rows).copy()

    def blobs(self, ids: np.ndarray) -> Blobs | None:
        return self._blobs.get(ids) if self._blobs else None

    def remove(self, ids: np.ndarray) -> int:
        if not len(ids):
            return 0
        if self.captures:
            numbers = self.index.numbers(ids)
            self.preserve(numbers)
            # The rows that will fill the gaps.
            self.preserve(np.arange(max(len(self) - int((numbers >= 0).sum()), 0), len(self)))
        gaps = self.index.remove(ids)
        gone = ids[gaps >= 0]
        self.journal.note_removal(gone, gaps)
        if self.config.min_count > 1:
            lookup.forget_counts(self.address, gone)
        if self._blobs:
            self._blobs.erase(gone)
        return len(gone)

    def expire(self, clock: int) -> int:
        if not isinstance(self.config.expire_after, float) or clock == NO_CLOCK or self.is_served:
            return 0
        ages = np.empty(len(self), np.uint8)
        history.judge_ages(self.address, max(clock - round(1000 * self.config.expire_after), NO_CLOCK), ages)
        # Rows from before there was a clock have no age, and start to age now.
        if len(undated := np.flatnonzero(ages == history.UNDATED)):
            logger.info(
                "Table %r: %d rows have no last-seen time, and age from now.", self.config.name, len(undated)
            )
            self.preserve(undated)
            history.date(self.address, undated, clock)
            self.journal.note_changes(undated)
        expired = self.remove(self.layout.ids(self.rows)[ages == history.STALE])
        self._expired += expired
        return expired

    def keep_cap(self, new_from: int) -> None:
        """Evict down to the cap. Rows from number `new_from` on were added since the last call."""
        if self.cap is None:
            return
        self._queue.note(*self._ids_and_usage(slice(new_from, None)))
        while len(self) > self.cap:
            victims = self._queue.victims(
                len(self) - self.cap, *self._ids_and_usage(slice(None)), self.index.numbers
            )
            self._evicted += self.remove(victims)

    def capture(
        self, pending: np.ndarray, copy: Callable[[np.ndarray], None], writer: RowWriter, has_state: bool
    ) -> Capture:
        self.captures = [each for each in self.captures if not each.is_done]
        self.captures.append(Capture(pending, len(self), self._chunk, copy, writer, has_state))
        return self.captures[-1]

    def preserve(self, numbers: np.ndarray) -> None:
        """These rows are about to change."""
        for capture in self.captures:
            capture.preserve(numbers)
        self.captures = [each for each in self.captures if not each.is_done]

    def finish_captures(self, only_of_state: bool = False) -> None:
        for capture in self.captures:
            if capture.has_state or not only_of_state:
                capture.finish()

    def stats(self) -> dict[str, float]:
        return {"rows": len(self), "bytes": self.held_bytes(), "load": self.index.load, **self._totals()}

    def copy_out(self, name: str, numbers: np.ndarray, *, weights_only: bool) -> Change:
        layout, rows = self.layout, self.rows.take(numbers, axis=0)
        ids, weights = layout.ids(rows).copy(), layout.weights(rows)
        change = Change(name, ids, weights, blobs=self.blobs(ids))
        if weights_only:
            return dataclasses.replace(change, weights=weights.copy())
        weights = FLOAT32.convert(weights) if layout.precision is INT8 else weights
        state, histories = layout.state(rows), layout.histories(rows)
        return dataclasses.replace(change, weights=weights, state=state, rules=self.rules, history=histories)

    def export(self, name: str) -> Iterator[Change]:
        """All rows, in chunks of bounded size."""
        for start in range(0, max(len(self), 1), chunk := self._chunk):
            change = self.copy_out(name, np.arange(start, min(start + chunk, len(self))), weights_only=False)
            yield dataclasses.replace(change, replaces=self.shard if start == 0 else None)

    def apply(self, change: Change) -> None:
        """Loads rows as they were exported. The cap is enforced later, by `resume` or the next push."""
        self._check_fit(change)
        if not self.is_served:
            self._check_range(change)
        if change.replaces is not None:
            self.journal.note_everything()
            # From the end, so that the rows which fill the gaps have had their turn.
            for start in reversed(range(0, len(self), _IDS_AT_ONCE)):
                ids = self.layout.ids(self.rows)[start : start + _IDS_AT_ONCE][::-1].copy()
                self.remove(ids[change.replaces.owns(ids)])
        self.remove(change.removed)
        if change.rules is not None:
            if self.is_served:  # a model from `mt.load` is being resumed
                self.lay_out(RowLayout.for_training(self.config))
                self.configure(self.config)
                history.begin_histories(self.address, 0)
            self.set_rules(change.rules)
        numbers = self._claim(change)
        if change.state is not None and change.history is not None:
            self.layout.state(self.rows)[numbers] = change.state
            history.write_histories(self.address, numbers, np.require(change.history, np.int64, ["C", "W"]))
            steps = change.history[:, history.USAGE].max(initial=0) >> history.COUNT_BITS
            self.header["step"] = max(self.header["step"], steps)
        self._queue.reset()

    def shard_state(self, name: str, counts: np.ndarray, has_all_counts: bool) -> ShardState:
        header = self.header
        return ShardState(
            name,
            self.shard,
            step=int(header["step"]),
            **self._totals(),
            sketch_bits=int(header["sketch_bits"]),
            sketch_additions=int(header["sketch_additions"]),
            sketch=self.sketch.copy(),
            counts=counts,
            has_all_counts=has_all_counts,
        )

    def resume(self, records: Sequence[ShardState]) -> None:
        """Carry on from what each shard knew when the rows just applied were exported. Later records win."""
        header, stored = self.header, list({state.shard: state for state in records}.values())
        header["step"] = max(state.step for state in stored)
        # After resharding the totals stay right: each old shard's counters go to one new shard.
        own = [state for state in stored if state.shard.index % self.shard.count == self.shard.index]
        header["admitted"], header["refused"] = sum(p.admitted for p in own), sum(p.refused for p in own)
        self._expired, self._evicted = sum(p.expired for p in own), sum(p.evicted for p in own)
        self.counts.load(records, self.shard)
        self._resume_sketch(stored)
        if self.cap is not None and len(self) > self.cap:
            logger.warning(
                "Table %r: evicting %d stored rows over the cap.", stored[0].table, len(self) - self.cap
            )
            self.keep_cap(new_from=len(self))

    def _resume_sketch(self, stored: Sequence[ShardState]) -> None:
        """The sketches of several shards do not add up to one."""
        own = next((state for state in stored if state.shard in (self.shard, Shard())), None)
        sketch = (own.sketch, own.sketch_bits, own.sketch_additions) if own else (np.empty(0), 0, 0)
        is_lost = not self.set_sketch(*sketch) and any(p.sketch.any() for p in ([own] if own else stored))
        if is_lost and self.config.min_count > 1 and self.shard.index == 0:
            logger.warning(
                "Table %r has other shards or settings: the counts in its stored count-min sketch restart.",
                stored[0].table,
            )

    @property
    def _chunk(self) -> int:
        blob_bytes = self._blobs.nbytes // max(len(self), 1) if self._blobs else 0
        return max(_CHUNK_BYTES // (self.layout.stride + blob_bytes), 1)

    def _ids_and_usage(self, numbers: slice) -> tuple[np.ndarray, np.ndarray]:
        rows = self.rows[numbers]
        return self.layout.ids(rows), self.layout.usage(rows)

    def _totals(self) -> dict[str, int]:
        admission = {name: int(self.header[name]) for name in ("admitted", "refused")}
        return {**admission, "expired": self._expired, "evicted": self._evicted}

    def _check_fit(self, change: Change) -> None:
        rules, count = self.rules if change.rules is None else change.rules, change.ids.size
        dims = [segment.dim for segment in self.config.segments]
        misfit = f"table {change.table!r} has segments of dimensions {dims}, which do not fit the given"
        if len(rules) != len(dims) or not set(rules) <= STATE_SIZES.keys():
            raise InputError(f"{misfit} optimizer rules {list(rules)}")
        shapes = {
            "ids": (count,),
            "removed": (change.removed.size,),
            "weights": (count, precision_of(change.weights).width(self.config.dim)),
            "state": (count, sum(self.state_sizes(rules))),
            "history": (count, 2),
        }
        for part, shape in shapes.items():
            array = getattr(change, part)
            if array is not None and array.shape != shape:
                raise InputError(f"{misfit} {part} of shape {list(array.shape)}: expected {list(shape)}")
        if change.blobs and not change.blobs.fits(count):
            raise InputError(f"table {change.table!r} is given blobs that do not fit its {count:,} rows")

    def _check_range(self, change: Change) -> None:
        if not (precision := self.layout.precision).holds(change.weights):
            raise InputError(
                f"table {change.table!r} is given weights that are not finite, or beyond "
                f"{precision.largest:,}, where {precision.name} ends. bfloat16 has the range of float32"
            )

    def _claim(self, change: Change) -> np.ndarray:
        ids, before = change.ids, len(self)
        if self.captures:
            self.preserve(self.index.numbers(ids))
        if (
            self.is_served
            and len(ids)
            and (sent := precision_of(change.weights)) is not self.layout.precision
        ):
            # Only float32 holds all others exactly.
            self.lay_out(dataclasses.replace(self.layout, precision=FLOAT32 if before else sent))
        if change.blobs:
            self._blobs = self._blobs or BlobHeap()
            self._blobs.put(ids, change.blobs)
        self.reserve(len(ids))
        numbers = self.index.claim(ids)
        self.layout.weights(self.rows)[numbers] = self.layout.precision.convert(change.weights)
        if self.layout.time_bytes:
            history.begin_histories(self.address, before)
        self.journal.note_changes(numbers)
        return numbers
