"""The delta log that servers follow: a base, then deltas, and a new base once those are larger than it."""

import functools
import logging
import secrets
import time
from collections.abc import Mapping
from concurrent.futures import wait
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from monolith_torch.checkpoint.retention import keep_from_base
from monolith_torch.checkpoint.snapshots import DeltaLog, Snapshot
from monolith_torch.checkpoint.tickets import Tickets
from monolith_torch.checkpoint.versions.holds import Holds
from monolith_torch.checkpoint.writer import CheckpointWriter
from monolith_torch.errors import CorruptFileError
from monolith_torch.table.store import Store

logger = logging.getLogger(__name__)

_FEWEST_DELTAS, _MOST_DELTAS = 10, 1000  # between two bases
_DELTA_OVERHEAD_BYTES = 1 << 20  # opening a delta takes a replica about as long as reading this much
_LONGEST_REST_SECONDS = 60.0


@dataclass
class _Lineage:
    """An unbroken history of weights: its newest committed base, and the deltas since one was last begun."""

    name: str
    base_number: int
    base_bytes: int = 0
    deltas: int = 0
    delta_bytes: int = 0

    @property
    def needs_base(self) -> bool:
        """Once the deltas outweigh the base, so that bases at most double the work."""
        outweighed = self.delta_bytes + self.deltas * _DELTA_OVERHEAD_BYTES >= self.base_bytes
        return self.deltas >= (_FEWEST_DELTAS if outweighed else _MOST_DELTAS)


class Publisher:
    """Publishes a base and then deltas. After a failure, which is logged, it starts a new lineage."""

    def __init__(
        self, store: Store, run_dir: str, recipe: bytes, data_kind: str, precision: str, tickets: Tickets
    ) -> None:
        self._log, self._holds, self._tickets = DeltaLog(run_dir), Holds(run_dir), tickets
        self._model, self._data_kind = {"recipe": recipe}, data_kind
        self._number = 0
        self._lineage: _Lineage | None = None
        self._writer = CheckpointWriter(store, self._log.deltas.manifests, tickets, self._break, precision)
        # Later bases have a writer of their own, so that deltas keep flowing during their long upload.
        self._base_writer = CheckpointWriter(
            store, self._log.bases.manifests, tickets, self._report, precision
        )
        self._rest_seconds = self._rest_until = 0.0

    @property
    def is_busy(self) -> bool:
        """Whether to postpone the next delta, because the last is still uploading or has just failed."""
        return self._writer.is_busy or time.monotonic() < self._rest_until

    @property
    def needs_dense(self) -> bool:
        """Whether the next delta must include the dense weights, because none has yet."""
        return "dense" not in self._model

    def publish(self, dense: bytes | None, step: int, facts: Mapping[str, Any] | None = None) -> None:
        """Call it at a step boundary, with `facts` for the summary. It returns once training may go on."""
        self._writer.wait()
        version = self._tickets.issue()
        # Snapshots take versions too, and the numbers within a lineage have no gaps.
        self._number = self._number + 1 if self._lineage else version
        parts = {} if dense is None else {"dense": dense}
        self._model = self._model | parts
        lineage = self._lineage or _Lineage(secrets.token_hex(8), self._number)
        is_first, self._lineage = self._lineage is None, lineage
        needs_base = lineage.needs_base and not self._base_writer.is_busy
        if needs_base:
            lineage.deltas = lineage.delta_bytes = 0
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        summary = {"lineage": lineage.name, "version": version, "step": step, "time": now}
        summary |= {"data": self._data_kind, **(facts or {})}

        def committed(snapshot: Snapshot) -> None:
            self._rest_seconds = self._rest_until = 0.0
            if is_first:
                self._adopt_base(lineage, snapshot)
            else:
                lineage.deltas += 1
                lineage.delta_bytes += snapshot.size

        log, parts = (self._log.bases, self._model) if is_first else (self._log.deltas, parts)
        is_staged = self._writer.write(log, self._number, parts, summary, full=is_first, on_commit=committed)
        if is_staged and needs_base:
            self._begin_base(lineage, summary)

    def finish(self) -> None:
        """Wait until everything published is committed. Raises the last delta's error, if it failed."""
        self._base_writer.wait()
        self._writer.upload.result()

    def close(self) -> None:
        self._base_writer.close()
        self._writer.close()

    def _begin_base(self, lineage: _Lineage, summary: Mapping[str, Any]) -> None:
        """A base of the same number and weights as the delta just staged."""
        delta = self._writer.upload

        def before_commit() -> None:
            self._base_writer.forget()
            # A replica that saw the base before its delta would think that it had fallen behind.
            wait([delta])

        self._base_writer.write(
            self._log.bases,
            self._number,
            self._model,
            summary,
            full=True,
            before_commit=before_commit,
            on_commit=functools.partial(self._adopt_base, lineage),
        )

    def _adopt_base(self, lineage: _Lineage, base: Snapshot) -> None:
        """Record a committed base and prune the log.

        The previous base and its deltas stay, for replicas that are still reading them.
        """
        earlier, lineage.base_number, lineage.base_bytes = lineage.base_number, base.number, base.size
        try:
            if not self._holds.current().is_on:
                keep_from_base(self._log, earlier)
        except (OSError, CorruptFileError) as error:
            logger.warning("Old deltas in %s could not be removed: %s", self._log.files, error)

    def _break(self, error: Exception) -> None:
        """End the lineage after a failed delta.

        The store no longer tracks its changes, so only a new base can restore them.
        """
        self._lineage = None
        self._rest_seconds = min(2 * self._rest_seconds or 1.0, _LONGEST_REST_SECONDS)
        self._rest_until = time.monotonic() + self._rest_seconds
        self._report(error)

    def _report(self, error: Exception) -> None:
        if not self._tickets.loss:
            logger.error("Publishing to %s failed, and will be tried again: %s", self._log.files, error)
