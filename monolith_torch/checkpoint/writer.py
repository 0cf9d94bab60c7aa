"""The writer of snapshots and deltas. Training pauses while rows are staged, and the upload is async."""

import dataclasses
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from monolith_torch.checkpoint.manifests import write_manifest
from monolith_torch.checkpoint.snapshots import FORMAT, Snapshot, SnapshotLog
from monolith_torch.checkpoint.tickets import Tickets
from monolith_torch.table.archive import RowFile, write_file
from monolith_torch.table.store import Store


class CheckpointWriter:
    """Stages rows, uploads them and the parts, takes the ticket, and commits with a manifest.

    Args:
        consumer: The name under which the store tracks what has changed since this writer last staged.
        on_failure: Called with the error of a failed write, whose files are then removed.
        precision: The precision of weights for serving. None writes whole rows, with optimizer state.
    """

    def __init__(
        self,
        store: Store,
        consumer: str,
        tickets: Tickets,
        on_failure: Callable[[Exception], None],
        precision: str | None = None,
    ) -> None:
        self._store, self._consumer, self._tickets = store, consumer, tickets
        self._on_failure, self._precision = on_failure, precision
        self._uploader = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self.upload: Future[None] = Future()
        self.upload.set_result(None)

    @property
    def is_busy(self) -> bool:
        return not self.upload.done()

    def wait(self) -> None:
        wait([self.upload])

    def write(
        self,
        log: SnapshotLog,
        number: int,
        parts: Mapping[str, bytes],
        summary: Mapping[str, Any],
        *,
        full: bool,
        earlier_rows: Sequence[RowFile] = (),
        before_commit: Callable[[], object] = lambda: None,
        on_commit: Callable[[Snapshot], None],
    ) -> bool:
        """Stage the rows, start the upload, and return whether staging succeeded. `upload` has the result.

        Call it at a step boundary, and not while this `is_busy`. Unless `full`, only changed rows are
        written, and the manifest lists them after `earlier_rows`.
        """
        # The random part keeps clear of whatever a killed run left under this number.
        stem, started = f"{number:010}-{secrets.token_hex(3)}", time.perf_counter()
        try:
            self._store.stage(self._consumer, stem, full, self._precision)
        except Exception as error:
            self._on_failure(error)
            if not isinstance(error, OSError):
                raise  # not a storage error: it may come from the last gradient push
            self.upload = Future()
            self.upload.set_exception(error)
            return False
        summary = {**summary, "full": full, "pause_seconds": round(time.perf_counter() - started, 4)}

        def commit() -> None:
            try:
                rows = [*earlier_rows, *self._store.upload(self._consumer, log.files)]
                files = {
                    part: write_file(log.files, f"{stem}.{part}.safetensors", content)
                    for part, content in parts.items()
                }
                before_commit()
                self._tickets.take(summary.get("version", number))
                manifest = {
                    "summary": summary,
                    "parts": {part: dataclasses.asdict(file) for part, file in files.items()},
                    "rows": [dataclasses.asdict(file) for file in rows],
                }
                name = write_manifest(log.manifests, number, FORMAT, manifest)
            except Exception as error:
                self._on_failure(error)
                with suppress(OSError):
                    log.remove(lambda name: name.startswith(stem))
                raise
            on_commit(Snapshot(log.files, name, rows, files, summary))

        self.upload = self._uploader.submit(commit)
        return True

    def forget(self) -> None:
        """Have the store stop tracking changes. The next write must be full."""
        self._store.forget(self._consumer)

    def close(self) -> None:
        self._uploader.shutdown()
        with suppress(OSError):
            self.forget()
