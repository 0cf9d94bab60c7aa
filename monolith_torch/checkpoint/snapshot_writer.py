"""Taking snapshots: a short pause while rows go to the local disk, and the upload behind training."""

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from monolith_torch.checkpoint.manifests import list_manifests, number_of, remove_numbered, write_manifest
from monolith_torch.checkpoint.snapshots import FORMAT, Snapshot, manifest_of, snapshot_folder
from monolith_torch.checkpoint.tickets import Tickets
from monolith_torch.errors import CorruptFileError
from monolith_torch.table.archive import write_file
from monolith_torch.table.store import Store

logger = logging.getLogger(__name__)

_LONGEST_CHAIN = 8  # a full snapshot and seven increments


class SnapshotWriter:
    """Writes one snapshot at a time. The first is full, and so is the one after a failure."""

    def __init__(self, store: Store, run_dir: str, keep: int, tickets: Tickets) -> None:
        self._store, self._folder, self._keep = store, snapshot_folder(run_dir), keep
        self.run_dir, self._tickets = run_dir, tickets
        self._previous: Snapshot | None = None
        self._chain = 0
        self._uploader = ThreadPoolExecutor(1, thread_name_prefix="snapshots")
        self._upload: Future[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._upload is not None and not self._upload.done()

    def begin(self, parts: Mapping[str, bytes], summary: Mapping[str, Any], then: Callable[[], None]) -> None:
        """Return once training may go on; `then` follows the commit. `finish` raises any failure."""
        with suppress(Exception):
            self.finish()
        base, self._previous = (self._previous if self._chain < _LONGEST_CHAIN else None), None
        # The random part keeps clear of whatever a killed run left under this number.
        stem, started = f"{self._tickets.issue():010}-{secrets.token_hex(3)}", time.perf_counter()
        try:
            self._store.stage(self._folder, stem, base is None, None)
        except OSError as error:
            self._upload = Future()
            self._upload.set_exception(self._failed(stem, error))
            return
        summary = {**summary, "full": base is None, "pause_seconds": round(time.perf_counter() - started, 4)}

        def upload() -> None:
            self._commit(stem, base, parts, summary)
            then()

        self._upload = self._uploader.submit(upload)

    def finish(self) -> None:
        """Wait until the last snapshot is committed."""
        upload, self._upload = self._upload, None
        if upload is not None:
            upload.result()

    def close(self) -> None:
        self._store.forget(self._folder)
        self._uploader.shutdown()

    def _commit(
        self, stem: str, base: Snapshot | None, parts: Mapping[str, bytes], summary: Mapping[str, Any]
    ) -> None:
        folder = self._folder
        try:
            rows = [*(base.rows if base else ()), *self._store.upload(folder, folder)]
            files = {part: write_file(folder, f"{stem}.{part}.safetensors", parts[part]) for part in parts}
            self._tickets.take(number_of(stem))
            name = write_manifest(folder, number_of(stem), FORMAT, manifest_of(rows, files, summary))
        except Exception as error:
            raise self._failed(stem, error) from None
        self._previous = Snapshot(folder, name, rows, files, summary)
        self._chain = self._chain + 1 if base else 1
        kind = "Full" if summary["full"] else "Incremental"
        message = "%s snapshot of step %d saved; training paused for %.3f s."
        logger.info(message, kind, summary["step"], summary["pause_seconds"])
        try:
            self._tickets.note_snapshot()
            self._prune(self._previous)
        except OSError as error:
            logger.warning("Old snapshots in %s could not be removed: %s", folder, error)

    def _failed(self, stem: str, error: Exception) -> Exception:
        logger.error("A snapshot to %s failed, and the earlier ones stand: %s", self._folder, error)
        with suppress(OSError):
            remove_numbered(self._folder, lambda name: name.startswith(stem))
        return error

    def _prune(self, newest: Snapshot) -> None:
        """Keep the last few, and one that shares no file with the newest: any one file may then be lost."""
        kept: list[Snapshot] = []
        for name in reversed(list_manifests(self._folder)):
            with suppress(CorruptFileError):
                snapshot = Snapshot.named(self._folder, name)
                has_spare = any(other.rows[0] != newest.rows[0] for other in kept)
                is_spare = self._keep > 1 and not has_spare and snapshot.rows[0] != newest.rows[0]
                if len(kept) < self._keep or is_spare:
                    kept.append(snapshot)
        needed = {name for snapshot in kept for name in (snapshot.name, *(f.name for f in snapshot.files))}
        # Higher numbers are those of a trainer that has taken over.
        remove_numbered(self._folder, lambda name: name not in needed and number_of(name) <= newest.number)
