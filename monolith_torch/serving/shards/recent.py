"""One shard's rows, readable at any recent version, so shards that update apart can answer consistently."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from monolith_torch.checkpoint.versions.rows import ReplicaStore
from monolith_torch.serving.replica.version import Key, Version
from monolith_torch.table.change import Change
from monolith_torch.table.memory.blobs import Blobs
from monolith_torch.table.store import Pulled, TableIds

_KEPT_SECONDS = 10.0  # after a version was last current, or asked for
_LEAST_UNDO_BYTES = 64 << 20  # undoing may take this much memory, or as much as the rows do


class _Undo:
    """The rows that some changes are about to overwrite."""

    def __init__(self, store: ReplicaStore, changes: Sequence[Change]) -> None:
        touched: dict[str, list[np.ndarray]] = {}
        for change in changes:
            replaced = [] if change.replaces is None else [store.ids(change.table)]
            touched.setdefault(change.table, []).extend([change.ids, change.removed, *replaced])
        self._before: dict[str, tuple[np.ndarray, Pulled]] = {}
        self._blobs: dict[str, Blobs | None] = {}
        for table, parts in touched.items():
            if len(ids := np.sort(np.concatenate(parts))):
                (pulled,) = store.pull([TableIds.of(table, ids)], False)
                self._before[table] = ids, pulled
                self._blobs[table] = store.blobs(table, ids)
        self.bytes = sum(ids.nbytes + pulled.rows.nbytes for ids, pulled in self._before.values())
        self.bytes += sum(blobs.data.nbytes for blobs in self._blobs.values() if blobs)

    def apply(self, batch: TableIds, pulled: Pulled) -> None:
        for table, start, end in zip(batch.tables, batch.offsets, batch.offsets[1:], strict=False):
            if table in self._before:
                before, (hits, places) = self._before[table][1], self._find(table, batch.ids[start:end])
                pulled.rows[start + hits] = before.rows[places]
                pulled.found[start + hits] = before.found[places]

    def applied_to(self, table: str, ids: np.ndarray, blobs: Blobs | None) -> Blobs | None:
        if table not in self._before:
            return blobs
        (hits, places), rows, before = self._find(table, ids), np.arange(len(ids)), self._blobs[table]
        rows[hits] = len(ids) + np.arange(len(hits))
        both = Blobs.joined([blobs, before and before.take(places)], [len(ids), len(hits)])
        return both and both.take(rows)

    def _find(self, table: str, asked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these ids were overwritten, and their places among all that were."""
        ids = self._before[table][0]
        places = ids.searchsorted(asked).clip(max=len(ids) - 1)
        hits = np.flatnonzero(ids[places] == asked)
        return hits, places[hits]


@dataclass
class _State:
    """`undo` leads back here from the next version, unless that has a store of its own."""

    version: Version
    store: ReplicaStore
    undo: _Undo | None = None
    needed_at: float = field(default_factory=time.monotonic)


class RecentVersions:
    """A `Follower` keeps it current. Any thread may read it."""

    def __init__(self) -> None:
        self._states: list[_State] = []  # oldest first
        self._lock = threading.Lock()

    def replace(self, version: Version, store: ReplicaStore) -> None:
        with self._lock:
            self._add(_State(version, store))

    def advance(self, version: Version, changes: Sequence[Change]) -> None:
        current = self._states[-1]
        undo = _Undo(current.store, changes)
        with self._lock:
            current.undo = undo
            current.store.load(changes)
            self._add(_State(version, current.store))

    def keys(self, in_use: Key | None) -> list[Key]:
        """The available versions, oldest first. Naming one as `in_use` keeps it for longer."""
        with self._lock:
            for state in self._states:
                if state.version.key == in_use:
                    state.needed_at = time.monotonic()
            return [state.version.key for state in self._states]

    def get(self, key: Key) -> tuple[Version, dict[str, int]]:
        """A version, and the width of each of its tables."""
        with self._lock:
            state = self._since(key)[0]
            return state.version, state.store.dims

    def pull(self, key: Key, batches: Sequence[TableIds]) -> Sequence[Pulled]:
        with self._lock:
            store, undos = self._way_back(key)
            pulls = store.pull(batches, False)
        for undo in undos:
            for batch, pulled in zip(batches, pulls, strict=True):
                undo.apply(batch, pulled)
        return pulls

    def blobs(self, key: Key, table: str, ids: np.ndarray) -> Blobs | None:
        with self._lock:
            store, undos = self._way_back(key)
            blobs = store.blobs(table, ids)
        for undo in undos:
            blobs = undo.applied_to(table, ids, blobs)
        return blobs

    def forget_unneeded(self) -> None:
        with self._lock:
            if not (states := self._states):
                return
            newest = states[-1].store
            room = max(_LEAST_UNDO_BYTES, newest.nbytes)
            while len(states) > 1 and (
                states[0].needed_at < time.monotonic() - _KEPT_SECONDS
                or sum(state.undo.bytes for state in states[:-2] if state.undo) > room
                or len({id(state.store) for state in states}) > 2
            ):
                del states[0]

    def _add(self, state: _State) -> None:
        for last in self._states[-1:]:
            last.needed_at = time.monotonic()
        self._states.append(state)

    def _way_back(self, key: Key) -> tuple[ReplicaStore, list[_Undo]]:
        states = self._since(key)
        states[0].needed_at, store = time.monotonic(), states[0].store
        return store, [each.undo for each in reversed(states[:-1]) if each.undo and each.store is store]

    def _since(self, key: Key) -> list[_State]:
        for place in reversed(range(len(self._states))):
            if self._states[place].version.key == key:
                return self._states[place:]
        raise ConnectionError(f"version {key[1]} is not loaded")
