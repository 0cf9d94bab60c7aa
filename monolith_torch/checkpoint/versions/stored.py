"""Finding a run's versions among its snapshots and its deltas."""

import heapq
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from monolith_torch.checkpoint.manifests import number_of
from monolith_torch.checkpoint.snapshots import (
    DeltaLog,
    Snapshot,
    SnapshotLog,
    require_snapshot,
    snapshot_log,
)
from monolith_torch.checkpoint.versions.holds import Hold, Holds
from monolith_torch.checkpoint.versions.rows import ReplicaStore, read_changes
from monolith_torch.errors import CorruptFileError, InputError
from monolith_torch.io import Location
from monolith_torch.table.archive import verify_files
from monolith_torch.table.change import Shard

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredVersion:
    """A snapshot or a base, and then any deltas."""

    chain: Sequence[Snapshot]

    @property
    def last(self) -> Snapshot:
        return self.chain[-1]

    def read(self, part: str) -> bytes:
        return next(each for each in reversed(self.chain) if part in each.parts).read(part)

    def rows(self, shard: Shard, make_room: Callable[[], None] = lambda: None) -> ReplicaStore:
        store = ReplicaStore.of(self.chain[0], shard, make_room)
        for delta in self.chain[1:]:
            store.load(read_changes(delta, shard))
        return store

    def verify(self) -> None:
        verify_files(self.last.folder, [file for each in self.chain for file in each.files])


class Versions:
    def __init__(self, run_dir: Location) -> None:
        self._run_dir = os.fspath(run_dir)
        self._snapshots, self._log = snapshot_log(run_dir), DeltaLog(run_dir)

    def newest_first(self) -> Iterator[Snapshot]:
        """The manifest of each version, read lazily."""
        logs, last = (self._snapshots, self._log.deltas, self._log.bases), None
        for each in heapq.merge(*map(_readable, logs), key=lambda each: -each.version):
            if each.version != last:  # a later base repeats a delta
                yield each
            last = each.version

    def find(self, number: int) -> StoredVersion:
        if type(number) is not int:
            raise InputError(f"a version is a whole number, as `inspect` lists them, not {number!r}")
        for name in self._snapshots.names():
            if number_of(name) == number:
                return StoredVersion([self._snapshots.read(name)])
        for base in (each for each in _readable(self._log.bases) if each.version <= number):
            chain = [base]
            for name in self._log.deltas.names():
                if chain[-1].version < number and number_of(name) == chain[-1].number + 1:
                    delta = self._log.deltas.read(name)
                    chain += [delta] * (delta.summary["lineage"] == base.summary["lineage"])
            if chain[-1].version == number:
                return StoredVersion(chain)
        kept = ", ".join(str(number_of(name)) for name in self._snapshots.names()) or "none"
        raise InputError(
            f"{self._run_dir} has no version {number}, or has it no longer. Its snapshots are {kept}, and "
            "`inspect` lists its deltas too"
        )

    def snapshot_for(self, number: int) -> Snapshot | None:
        """The newest snapshot whose number is at most `number`."""
        return next((each for each in _readable(self._snapshots) if each.number <= number), None)

    def offsets_of(self, number: int) -> dict[str, dict[str, int]]:
        """How far the run had read each topic at this version."""
        last = self.find(number).last
        if "trainer" in last.parts:
            # Imported here because it needs PyTorch, which a serving shard does not load.
            from monolith_torch.checkpoint import tensor_file

            return tensor_file.from_bytes(last.read("trainer"))["ledger"]["offsets"]
        return last.summary.get("offsets", {})

    def held(self, hold: Hold) -> StoredVersion:
        """The version that the hold names or, if that is damaged, the hold's snapshot."""
        assert hold.version is not None
        try:
            (stored := self.find(hold.version)).verify()
        except InputError as error:
            if hold.snapshot in (None, hold.version):
                raise CorruptFileError(f"the run is held, but {error}") from None
            logger.warning("%s. Using the snapshot before it.", error)
            return self.find(hold.snapshot or 0)
        return stored

    def chosen(self, number: int | None = None, *, to_train: bool = False) -> StoredVersion:
        """The version `number`.

        The default is the last intact snapshot or, of a held run, the held version.
        """
        if number is not None:
            return self.find(number)
        if not (hold := Holds(self._run_dir).current()).is_on:
            return StoredVersion([require_snapshot(self._run_dir)])
        if to_train and hold.snapshot is None:
            raise InputError(f"{self._run_dir} is held, and has no snapshot from before that: {hold.reason}")
        stored = self.find(hold.snapshot or 0) if to_train else self.held(hold)
        message = "%s is held, so this is its version %d and not its newest: %s."
        logger.warning(message, self._run_dir, stored.last.version, hold.reason)
        return stored


def _readable(log: SnapshotLog) -> Iterator[Snapshot]:
    for name in reversed(log.names()):
        with suppress(CorruptFileError):
            yield log.read(name)
