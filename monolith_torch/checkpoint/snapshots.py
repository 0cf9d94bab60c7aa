"""The one reader of snapshots and deltas, which have the same form. docs/formats.md describes it."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from monolith_torch.checkpoint.manifests import list_manifests, number_of, read_manifest, remove_numbered
from monolith_torch.checkpoint.versions.holds import Holds
from monolith_torch.errors import CorruptFileError, InputError
from monolith_torch.io import Location
from monolith_torch.table.archive import RowFile, StoredFile, verify_files
from monolith_torch.table.change import Shard
from monolith_torch.table.names import uncompiled
from monolith_torch.table.store import Store

logger = logging.getLogger(__name__)

FORMAT = 2


@dataclass(frozen=True)
class Snapshot:
    """A manifest. `rows` are a full export and the increments since, and `summary` is its metadata.

    The `parts` are "recipe" and "dense", which make the model, and "trainer", which only resuming needs.
    """

    folder: str
    name: str
    rows: Sequence[RowFile]
    parts: Mapping[str, StoredFile]
    summary: Mapping[str, Any]

    @property
    def number(self) -> int:
        return number_of(self.name)

    @property
    def version(self) -> int:
        """The number that clients see."""
        return self.summary.get("version", self.number)

    @property
    def time(self) -> float:
        return datetime.fromisoformat(self.summary["time"]).timestamp()

    @property
    def step(self) -> int:
        return self.summary["step"]

    @property
    def is_settled(self) -> bool:
        """Whether the run had made its first pass, or was otherwise fit to replace another."""
        return self.summary.get("settled", True)

    @property
    def files(self) -> list[StoredFile]:
        return [*self.rows, *self.parts.values()]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def read(self, part: str) -> bytes:
        return self.parts[part].read_bytes(self.folder)

    def check_tables(self, names: Sequence[str]) -> None:
        if set(names) != set(stored := list(map(uncompiled, self.summary["tables"]))):
            raise InputError(
                f"the saved model has the tables {', '.join(stored)}, and this one has {', '.join(names)}"
            )


@dataclass(frozen=True)
class SnapshotLog:
    """Numbered snapshots: the folder of their `manifests`, and that of the `files` which those name."""

    manifests: str
    files: str

    def names(self) -> list[str]:
        """Oldest first."""
        return list_manifests(self.manifests)

    def last_number(self) -> int:
        """0 where there is none."""
        return max(map(number_of, self.names()), default=0)

    def read(self, name: str) -> Snapshot:
        """Only the manifest is read. Each file is checked when it is opened."""
        manifest = read_manifest(self.manifests, name, FORMAT)
        rows = [RowFile(**file | {"shard": Shard(**file["shard"])}) for file in manifest["rows"]]
        parts = {part: StoredFile(**file) for part, file in manifest["parts"].items()}
        return Snapshot(self.files, name, rows, parts, manifest["summary"])

    def of_step(self, step: int) -> Snapshot | None:
        """The newest that was taken at `step`."""
        for name in reversed(self.names()):
            with suppress(CorruptFileError):
                if (snapshot := self.read(name)).step == step:
                    return snapshot
        return None

    def remove(self, is_unwanted: Callable[[str], bool]) -> None:
        remove_numbered([self.manifests, self.files], is_unwanted)


class DeltaLog:
    """The log that servers follow.

    A base is a snapshot of the weights alone, and a delta has the changes since the previous number.
    Manifests are in other folders than their files, so that polling lists few names.
    """

    def __init__(self, run_dir: Location) -> None:
        folder = f"{os.fspath(run_dir).rstrip('/')}/sync"
        self.files = f"{folder}/files"
        self.bases = SnapshotLog(f"{folder}/bases", self.files)
        self.deltas = SnapshotLog(f"{folder}/deltas", self.files)

    def last_number(self) -> int:
        return max(self.bases.last_number(), self.deltas.last_number())

    def remove(self, is_unwanted: Callable[[str], bool]) -> None:
        remove_numbered([self.bases.manifests, self.deltas.manifests, self.files], is_unwanted)


def snapshot_log(run_dir: Location) -> SnapshotLog:
    """The log of the snapshots that a run resumes from."""
    folder = f"{os.fspath(run_dir).rstrip('/')}/snapshots"
    return SnapshotLog(folder, folder)


def latest_snapshot(run_dir: Location, store: Store | None = None) -> Snapshot | None:
    """The newest snapshot whose files all pass their checksums, or None if the run has yet to take one.

    If `store` is on parameter servers, they share the reading.
    """
    verify = verify_files if store is None else store.verify
    log, hold = snapshot_log(run_dir), Holds(run_dir).current()
    faults: dict[str, None] = {}
    for name in reversed(log.names()):
        if faults and number_of(name) < hold.first and number_of(name) != hold.snapshot:
            continue  # it may be one that was held back
        try:
            snapshot = log.read(name)
            verify(log.files, snapshot.files)
        except CorruptFileError as error:
            faults[str(error)] = None
            continue
        for fault in faults:
            logger.warning("%s. Using the last intact snapshot, of step %d.", fault, snapshot.step)
        return snapshot
    if faults:
        raise CorruptFileError(f"{'; '.join(faults)}. No intact snapshot is left.")
    return None


def require_snapshot(run_dir: Location) -> Snapshot:
    if (snapshot := latest_snapshot(run_dir)) is None:
        raise InputError(f"{os.fspath(run_dir)} holds no saved model: it has no snapshots")
    return snapshot
