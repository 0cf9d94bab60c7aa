"""The delta log as it lies in `run_dir/sync`. docs/serving.md describes the format.

A base is a snapshot of weights alone. A delta has the same form, and holds what changed since the number
before its own. Manifests lie apart from their files, so that polling lists little.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from monolith_torch.checkpoint.manifests import last_number, number_of, remove_numbered, write_manifest
from monolith_torch.checkpoint.snapshots import FORMAT, Snapshot, manifest_of
from monolith_torch.io import Location
from monolith_torch.table.archive import RowFile, write_file


class DeltaLog:
    """`bases` and `deltas` are the two folders of manifests, and `files` has all that they name."""

    def __init__(self, run_dir: Location) -> None:
        folder = f"{os.fspath(run_dir).rstrip('/')}/sync"
        self.bases, self.deltas, self.files = f"{folder}/bases", f"{folder}/deltas", f"{folder}/files"

    def last_number(self) -> int:
        return max(last_number(self.bases), last_number(self.deltas))

    def read(self, folder: str, name: str) -> Snapshot:
        return dataclasses.replace(Snapshot.named(folder, name), folder=self.files)

    def commit(
        self,
        folder: str,
        stem: str,
        rows: Sequence[RowFile],
        parts: Mapping[str, bytes],
        summary: Mapping[str, Any],
    ) -> int:
        """Add a base or delta whose rows are uploaded, and return its size. `stem` has its number."""
        files = {part: write_file(self.files, f"{stem}.{part}.safetensors", parts[part]) for part in parts}
        write_manifest(folder, number_of(stem), FORMAT, manifest_of(rows, files, summary))
        return sum(file.size for file in (*rows, *files.values()))

    def remove(self, is_unwanted: Callable[[str], bool]) -> None:
        """Remove files by name. Manifests go first, so that none names what is gone."""
        for folder in (self.bases, self.deltas, self.files):
            remove_numbered(folder, is_unwanted)
