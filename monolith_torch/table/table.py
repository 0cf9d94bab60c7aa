"""One table, or one shard of it: everything that happens to rows outside a pull and a push."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from monolith_torch.errors import InputError
from monolith_torch.kernels import rows
from monolith_torch.kernels.layout import COUNT_BITS, ID, MAX_COUNT, META_COLUMNS, NO_CLOCK, SEEN, USAGE
from monolith_torch.table.change import STATE_DROPPED, Change, Shard, ShardState
from monolith_torch.table.config import TableConfig
from monolith_torch.table.eviction import EvictionQueue
from monolith_torch.table.journal import Journal
from monolith_torch.table.memory.blobs import BlobHeap, Blobs
from monolith_torch.table.memory.storage import STATE_SIZES, Storage

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 4 << 20


class Table(Storage):
    """Rows with their policies and their journal. The store that holds it does the locking."""

    def __init__(self, config: TableConfig, shard: Shard) -> None:
        self.shard = shard
        super().__init__(config)
        self.journal = Journal(self.header)
        self._expired = self._evicted = 0
        self._blobs: BlobHeap | None = None

    def configure(self, config: TableConfig) -> None:
        super().configure(config)
        self.cap = None if config.max_rows is None else config.max_rows // self.shard.count
        if self.cap == 0:
            raise InputError(
                f"table {config.name!r}: max_rows={config.max_rows} is less than one for each shard"
            )
        self._queue = EvictionQueue(config.eviction)

    def prepare(self, incoming: int, rules: Sequence[int]) -> None:
        """Get ready for a push of `incoming` ids."""
        if STATE_DROPPED in self.rules:
            raise InputError(
                f"the rows of table {self.config.name!r} come from mt.load, which leaves out the optimizer's "
                "state and the admission counts. To train on from a run, use "
                "mt.Trainer(model, warm_start=RUN_DIR)"
            )
        self.reserve(incoming)
        self.journal.reserve(incoming, len(self))
        if not self.header["sketch_alone"]:
            self.counts.reserve(incoming)
        self.set_rules(
            [old if new == rows.ANY_RULE else new for old, new in zip(self.rules, rules, strict=True)]
        )

    def assign(
        self, ids: np.ndarray, weights: np.ndarray, clock: int | np.ndarray, blobs: Blobs | None = None
    ) -> None:
        """Set weights and any `blobs`, past the admission filter. It counts as a use of the rows."""
        self._check_fit(Change(self.config.name, ids, weights, blobs=blobs))
        before = len(self)
        numbers = self._claim(ids, weights, blobs)
        self.header["step"] += 1
        meta = self.meta
        meta[numbers, USAGE] = self.header["step"] << COUNT_BITS | meta[numbers, USAGE] & MAX_COUNT
        meta[numbers, SEEN] = np.maximum(meta[numbers, SEEN], clock)
        self.keep_cap(new_from=before)

    def blobs(self, ids: np.ndarray) -> Blobs | None:
        return self._blobs.get(ids) if self._blobs else None

    def remove(self, ids: np.ndarray) -> int:
        before = len(self)
        self.held_bytes()
        present = ids[self.index.find(ids) >= 0]
        rows.remove(self.address, present)
        if self._blobs:
            self._blobs.erase(present)
        self.journal.note(present, len(self))
        return before - len(self)

    def expire(self, clock: int) -> int:
        if not isinstance(self.config.expire_after, float) or clock == NO_CLOCK:
            return 0
        oldest = clock - round(1000 * self.config.expire_after)
        meta = self.meta
        stale = np.flatnonzero(meta[:, SEEN] < oldest)
        # Rows from before there was a clock have no age, and start to age now.
        undated = meta[stale, SEEN] == NO_CLOCK
        meta[stale[undated], SEEN] = clock
        self.journal.note(meta[stale[undated], ID], len(self))
        expired = self.remove(meta[stale[~undated], ID])
        self._expired += expired
        return expired

    def keep_cap(self, new_from: int) -> None:
        """Evict down to the cap. Rows from number `new_from` on were added since the last call."""
        if self.cap is None:
            return
        self._queue.note(self.meta[new_from:])
        while len(self) > self.cap:
            self._evicted += self.remove(
                self._queue.victims(len(self) - self.cap, self.meta, self.index.find)
            )

    def stats(self) -> dict[str, float]:
        size = self.held_bytes() + (self._blobs.nbytes if self._blobs else 0)
        return {"rows": len(self), "bytes": size, "load": self.index.load, **self._totals()}

    def export(self, name: str, changed: np.ndarray | None, *, weights_only: bool) -> Iterator[Change]:
        """The `changed` ids, or all rows for None, in chunks of bounded size."""
        blob_bytes = self._blobs.nbytes // max(len(self), 1) if self._blobs else 0
        row_bytes = 4 * (self.config.dim + int(self.header["state_dim"])) + 32 + blob_bytes
        chunk = max(_CHUNK_BYTES // row_bytes, 1)
        for start in range(0, max(len(self), 1) if changed is None else len(changed), chunk):
            if changed is None:
                numbers, removed = np.arange(start, min(start + chunk, len(self))), np.empty(0, np.int64)
            else:
                found = self.index.find(changed[start : start + chunk])
                numbers, removed = found[found >= 0], changed[start : start + chunk][found < 0]
            meta = self.meta.take(numbers, axis=0)
            yield Change(
                name,
                meta[:, ID].copy(),
                self.weights.take(numbers, axis=0),
                removed,
                state=None if weights_only else self.state.take(numbers, axis=0),
                rules=None if weights_only else self.rules,
                history=None if weights_only else meta[:, SEEN:],
                replaces=self.shard if changed is None and start == 0 else None,
                blobs=self.blobs(meta[:, ID]),
            )

    def apply(self, change: Change) -> None:
        """Take in rows as they were exported. The cap is left to the next sweep or push."""
        self._check_fit(change)
        if change.replaces is not None:
            ids = self.meta[:, ID].copy()
            self.journal.note_everything()
            self.remove(ids[change.replaces.owns(ids)])
        self.remove(change.removed)
        if change.rules is not None:
            self.set_rules(change.rules)
        numbers = self._claim(change.ids, change.weights, change.blobs)
        if change.state is not None and change.history is not None:
            self.state[numbers], self.meta[numbers, SEEN:] = change.state, change.history
            # The journal relies on no row being ahead of its table.
            self.header["step"] = max(self.header["step"], change.history[:, -1].max(initial=0) >> COUNT_BITS)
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
            "weights": (count, self.config.dim),
            "state": (count, sum(self.state_sizes(rules))),
            "history": (count, META_COLUMNS - SEEN),
        }
        for part, shape in shapes.items():
            array = getattr(change, part)
            if array is not None and array.shape != shape:
                raise InputError(f"{misfit} {part} of shape {list(array.shape)}: expected {list(shape)}")
        if change.blobs and not change.blobs.fits(count):
            raise InputError(f"table {change.table!r} is given blobs that do not fit its {count:,} rows")

    def _claim(self, ids: np.ndarray, weights: np.ndarray, blobs: Blobs | None) -> np.ndarray:
        if blobs:
            self._blobs = self._blobs or BlobHeap()
            self._blobs.put(ids, blobs)
        self.reserve(len(ids))
        numbers = np.empty(len(ids), np.int64)
        rows.claim(self.address, ids, numbers)
        self.weights[numbers] = weights
        self.journal.note(ids, len(self))
        return numbers
