"""The snapshots that a run resumes from: a full one, and then increments."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from monolith_torch.checkpoint.retention import thin_snapshots
from monolith_torch.checkpoint.snapshots import Snapshot, snapshot_log
from monolith_torch.checkpoint.tickets import Tickets
from monolith_torch.checkpoint.versions.holds import Holds
from monolith_torch.checkpoint.writer import CheckpointWriter
from monolith_torch.errors import CorruptFileError
from monolith_torch.table.store import Store

logger = logging.getLogger(__name__)

_LONGEST_CHAIN = 8  # a full snapshot and seven increments


class Snapshotter:
    """Takes one snapshot at a time. The first is full, and so is the one after a failure."""

    def __init__(self, store: Store, run_dir: str, keep: int, tickets: Tickets) -> None:
        self.run_dir, self._log, self._keep, self._tickets = run_dir, snapshot_log(run_dir), keep, tickets
        self._writer = CheckpointWriter(store, self._log.manifests, tickets, self._report)
        self._previous: Snapshot | None = None
        self._chain = 0
        self._is_awaited = True

    @property
    def is_busy(self) -> bool:
        return self._writer.is_busy

    def begin(self, parts: Mapping[str, bytes], summary: Mapping[str, Any], then: Callable[[], None]) -> None:
        """Start a snapshot, and return once training may continue.

        `then` is called after the commit, and `finish` raises any failure.
        """
        self._writer.wait()
        base, self._previous = (self._previous if self._chain < _LONGEST_CHAIN else None), None

        def committed(snapshot: Snapshot) -> None:
            self._previous, self._chain = snapshot, self._chain + 1 if base else 1
            message = "%s snapshot of step %d saved; training paused for %.3f s."
            logger.info(
                message, "Incremental" if base else "Full", snapshot.step, snapshot.summary["pause_seconds"]
            )
            try:
                self._tickets.note_snapshot()
                thin_snapshots(self._log, snapshot, self._keep, Holds(self.run_dir).current())
            except (OSError, CorruptFileError) as error:
                logger.warning("Old snapshots in %s could not be removed: %s", self._log.files, error)
            then()

        number, rows = self._tickets.issue(), base.rows if base else ()
        self._writer.write(
            self._log, number, parts, summary, full=base is None, earlier_rows=rows, on_commit=committed
        )
        self._is_awaited = False

    def finish(self) -> None:
        """Wait until the last snapshot is committed. Its failure is raised once."""
        if not self._is_awaited:
            self._is_awaited = True
            self._writer.upload.result()

    def close(self) -> None:
        self._writer.close()

    def _report(self, error: Exception) -> None:
        logger.error("A snapshot to %s failed, but the earlier ones are intact: %s", self._log.files, error)
