"""The snapshots of a run, as they lie in `run_dir/snapshots`, and how to find the last whole one."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from monolith_torch.checkpoint.manifests import list_manifests, number_of, read_manifest
from monolith_torch.errors import CorruptFileError, InputError
from monolith_torch.io import Location
from monolith_torch.ps.client import ShardedStore
from monolith_torch.ps.server import verify_files
from monolith_torch.table.archive import RowFile, StoredFile
from monolith_torch.table.change import Shard
from monolith_torch.table.names import uncompiled
from monolith_torch.table.store import Store

logger = logging.getLogger(__name__)

FORMAT = 2


@dataclass(frozen=True)
class Snapshot:
    """`rows` are a full export and the increments since, in order. `summary` is for people to read.

    The `parts` are "recipe" and "dense", which make the model, and "trainer", which only resuming needs.
    """

    folder: str
    name: str
    rows: Sequence[RowFile]
    parts: Mapping[str, StoredFile]
    summary: Mapping[str, Any]

    @classmethod
    def named(cls, folder: str, name: str) -> "Snapshot":
        manifest = read_manifest(folder, name, FORMAT)
        rows = [RowFile(**file | {"shard": Shard(**file["shard"])}) for file in manifest["rows"]]
        parts = {part: StoredFile(**file) for part, file in manifest["parts"].items()}
        return cls(folder, name, rows, parts, manifest["summary"])

    @property
    def number(self) -> int:
        return number_of(self.name)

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

    def read(self, part: str) -> bytes:
        return self.parts[part].read_bytes(self.folder)

    def check_tables(self, names: Sequence[str]) -> None:
        if set(names) != set(stored := list(map(uncompiled, self.summary["tables"]))):
            raise InputError(
                f"the saved model has the tables {', '.join(stored)}, and this one has {', '.join(names)}"
            )


def manifest_of(
    rows: Sequence[RowFile], parts: Mapping[str, StoredFile], summary: Mapping[str, Any]
) -> dict[str, Any]:
    return {
        "summary": summary,
        "parts": {part: dataclasses.asdict(file) for part, file in parts.items()},
        "rows": [dataclasses.asdict(file) for file in rows],
    }


def snapshot_folder(run_dir: Location) -> str:
    return f"{os.fspath(run_dir).rstrip('/')}/snapshots"


def latest_snapshot(run_dir: Location, store: Store | None = None) -> Snapshot | None:
    """The newest snapshot whose files all pass their checksums, or None if the run has yet to take one.

    If `store` is on parameter servers, they share the reading.
    """
    verify = store.verify if isinstance(store, ShardedStore) else verify_files
    folder = snapshot_folder(run_dir)
    faults: dict[str, None] = {}
    for name in reversed(list_manifests(folder)):
        try:
            snapshot = Snapshot.named(folder, name)
            verify(folder, snapshot.files)
        except CorruptFileError as error:
            faults[str(error)] = None
            continue
        for fault in faults:
            logger.warning("%s. Using the last whole snapshot, of step %d.", fault, snapshot.step)
        return snapshot
    if faults:
        raise CorruptFileError(f"{'; '.join(faults)}. No whole snapshot is left.")
    return None


def require_snapshot(run_dir: Location) -> Snapshot:
    if (snapshot := latest_snapshot(run_dir)) is None:
        raise InputError(f"{os.fspath(run_dir)} holds no saved model: it has no snapshots")
    return snapshot
