"""Keeping a replica at a run's current state: its delta log if it has one, or else its last snapshot.

While the run is held, that is the version which the hold names.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from monolith_torch.checkpoint.manifests import number_of
from monolith_torch.checkpoint.snapshots import DeltaLog, Snapshot, SnapshotLog, snapshot_log
from monolith_torch.checkpoint.versions.holds import Hold, Holds
from monolith_torch.checkpoint.versions.rows import ReplicaStore, read_changes
from monolith_torch.checkpoint.versions.stored import Versions
from monolith_torch.errors import CorruptFileError
from monolith_torch.io import Location
from monolith_torch.serving.replica.disk_spill import DiskSpill
from monolith_torch.serving.replica.version import Version
from monolith_torch.table.change import Change, Shard

logger = logging.getLogger(__name__)


class FollowerTarget(Protocol):
    """What a `Follower` updates. It receives only data that is complete and has passed its checksums."""

    def replace(self, version: Version, store: ReplicaStore) -> None: ...

    def advance(self, version: Version, changes: Sequence[Change]) -> None: ...


class Follower:
    """Applies a run's new versions to a replica. With a `version`, it loads that one and stays there."""

    def __init__(
        self, run_dir: Location, replica: FollowerTarget, shard: Shard, version: int | None = None
    ) -> None:
        self._versions, self._pinned = Versions(run_dir), version
        self._holds, self._hold = Holds(run_dir), Hold()
        self._log, self._snapshots = DeltaLog(run_dir), snapshot_log(run_dir)
        self._replica, self._shard = replica, shard
        self._loaded: Version | None = None
        self._store: ReplicaStore | None = None
        self._spill = DiskSpill(None)
        self._abandoned_base: str | None = None  # its deltas are damaged, and a snapshot has overtaken them

    def refresh(self) -> None:
        """Apply all intact new versions, and then raise `CorruptFileError` if any file was damaged."""
        served = self._store
        self._spill = DiskSpill(served)
        try:
            self._catch_up()
        finally:
            if self._store is served:
                self._spill.undo()
            self._spill = DiskSpill(None)

    def _catch_up(self) -> None:
        if self._pinned is not None:
            if not self._loaded:
                stored = self._versions.find(self._pinned)
                self._replace(Version.at(stored), stored.rows(self._shard), "run")
            return
        self._hold = self._holds.current()
        if self._hold.is_on:
            self._go_back(self._hold)
            return
        bases = self._servable(self._log.bases)
        if not bases or bases[-1] == self._abandoned_base:
            _newest_whole(self._servable(self._snapshots), self._take_snapshot)
            return
        try:
            _newest_whole(bases, lambda name: self._follow_base(name, is_newest=name == bases[-1]))
        except CorruptFileError:
            for name in self._servable(self._snapshots)[-1:]:
                if not self._loaded or self._snapshots.read(name).step > self._loaded.step:
                    self._take_snapshot(name)
                    self._abandoned_base = bases[-1]
            raise

    def _servable(self, log: SnapshotLog) -> list[str]:
        return [name for name in log.names() if number_of(name) >= self._hold.first]

    def _go_back(self, hold: Hold) -> None:
        """Serve the held version. A hold counts as its own lineage, so its end causes a full reload."""
        loaded, lineage = self._loaded, f"hold {hold.number} of {hold.time}"
        if loaded and loaded.lineage == lineage:
            return
        if loaded and loaded.number == hold.version:
            self._loaded = dataclasses.replace(loaded, lineage=lineage, hold=hold.reason)
            self._replica.advance(self._loaded, [])
        else:
            stored = self._versions.held(hold)
            version = dataclasses.replace(Version.at(stored), lineage=lineage, hold=hold.reason)
            self._replace(version, stored.rows(self._shard, self._spill.make_room), "run's past")
        logger.warning("The run is held at version %s: %s.", hold.version, hold.reason)

    def _take_snapshot(self, name: str) -> None:
        if not self._loaded or self._loaded.lineage != name:
            snapshot = self._snapshots.read(name)
            if snapshot.is_settled or not self._is_loaded_settled:
                self._replace(*self._load(snapshot), "snapshot")

    @property
    def _is_loaded_settled(self) -> bool:
        """Whether the loaded model has finished a pass. A run that starts over must too, to replace it."""
        return self._loaded is not None and self._loaded.is_settled

    def _has_settled(self, base: Snapshot) -> bool:
        deltas = self._log.deltas
        later = [name for name in deltas.names() if number_of(name) > base.number]
        return base.is_settled or any(deltas.read(name).is_settled for name in later[-1:])

    def _follow_base(self, name: str, is_newest: bool) -> None:
        base = self._log.bases.read(name)
        if self._loaded and self._loaded.lineage == base.summary["lineage"]:
            try:
                self._advance(self._loaded)
            except CorruptFileError as fault:
                if self._loaded.place >= base.number:
                    raise
                logger.warning("%s. Reloading from the newest base.", fault)
            if self._loaded.place < base.number:
                self._reload(base)
        elif (is_newest or not self._loaded) and (not self._is_loaded_settled or self._has_settled(base)):
            self._reload(base)

    def _advance(self, loaded: Version) -> None:
        for version, changes in self._deltas_after(loaded):
            self._loaded = None  # if applying fails half way, only a reload can mend it
            self._replica.advance(version, changes)
            self._loaded = version

    def _reload(self, base: Snapshot) -> None:
        """Load a base and its deltas into a new store, while the old one continues to serve."""
        version, store = self._load(base)
        try:
            for later, changes in self._deltas_after(version):
                store.load(changes)
                version = later
        except CorruptFileError:
            self._replace(version, store, "damaged delta log")
            raise
        self._replace(version, store, "delta log")

    def _load(self, whole: Snapshot) -> tuple[Version, ReplicaStore]:
        return Version.of(whole), ReplicaStore.of(whole, self._shard, self._spill.make_room)

    def _replace(self, version: Version, store: ReplicaStore, source: str) -> None:
        if not version.step and store.tables and not any(map(len, store.tables.values())):
            return  # it is untrained
        if self._pinned is None and not version.hold and self._holds.current() != self._hold:
            return  # it may have been written since a hold began
        self._replica.replace(version, store)
        self._loaded, self._store = version, store
        logger.info("Loaded version %d, of step %d, from the %s.", version.number, version.step, source)

    def _deltas_after(self, version: Version) -> Iterator[tuple[Version, list[Change]]]:
        deltas = self._log.deltas
        for name in deltas.names():
            if number_of(name) <= version.place:
                continue
            delta = deltas.read(name)
            if delta.summary["lineage"] != version.lineage:
                continue
            if delta.number != version.place + 1:
                raise CorruptFileError(f"{deltas.manifests} lacks delta {version.place + 1}")
            version = Version.of(delta, version)
            yield version, list(read_changes(delta, self._shard))


def _newest_whole(names: Sequence[str], take: Callable[[str], None]) -> None:
    """Take the newest that is not damaged, and then raise the first fault that was met."""
    faults = []
    for name in reversed(names):
        try:
            take(name)
            break
        except CorruptFileError as fault:
            # Only the message: the traceback would keep half-loaded rows alive.
            faults.append(str(fault))
    if faults:
        raise CorruptFileError(faults[0])
