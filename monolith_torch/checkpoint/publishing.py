"""Writing the delta log: a short pause while changed rows go to the local disk, and the upload behind."""

import logging
import secrets
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from monolith_torch.checkpoint.deltas import DeltaLog
from monolith_torch.checkpoint.manifests import number_of
from monolith_torch.checkpoint.tickets import Tickets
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
    """Publishes a base and then deltas. A failure is logged, and mended by starting a new lineage."""

    def __init__(
        self, store: Store, run_dir: str, recipe: bytes, data_kind: str, precision: str, tickets: Tickets
    ) -> None:
        self._store, self._log, self._tickets = store, DeltaLog(run_dir), tickets
        self._model, self._data_kind, self._precision = {"recipe": recipe}, data_kind, precision
        self._number = 0
        self._lineage: _Lineage | None = None
        # Later bases have a thread of their own, so that deltas keep flowing during their long upload.
        self._uploaders = ThreadPoolExecutor(2, thread_name_prefix="sync")
        self._upload: Future[None] = _done()
        self._base_upload: Future[None] = _done()
        self._rest_seconds = self._rest_until = 0.0
        self._failure: Exception | None = None

    @property
    def is_busy(self) -> bool:
        """Whether to put the next delta off: the last is still on its way, or has just failed."""
        return not self._upload.done() or time.monotonic() < self._rest_until

    def publish(self, dense: bytes | None, step: int, is_settled: bool = True) -> None:
        """Call it at a step boundary, the first time with `dense`. It returns once training may go on."""
        self._upload.result()
        version = self._tickets.issue()
        # Snapshots take versions too, and the numbers within a lineage have no gaps.
        self._number = self._number + 1 if self._lineage else version
        parts = {} if dense is None else {"dense": dense}
        self._model = self._model | parts
        lineage = self._lineage or _Lineage(secrets.token_hex(8), self._number)
        is_first, self._lineage = self._lineage is None, lineage
        needs_base = lineage.needs_base and self._base_upload.done()
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        summary = {"lineage": lineage.name, "version": version, "step": step, "time": now}
        summary |= {"data": self._data_kind, "settled": is_settled}
        stem = self._stem()
        try:
            self._store.stage(self._log.deltas, stem, is_first, self._precision)
        except Exception as error:
            self._fail(stem, error)
            return
        if needs_base:
            lineage.deltas = lineage.delta_bytes = 0
        self._upload = self._uploaders.submit(
            self._commit, lineage, stem, is_first, self._model if is_first else parts, summary
        )
        if needs_base:
            self._begin_base(lineage, summary)

    def finish(self) -> None:
        """Wait until all that was published is committed. Raises what kept the last delta from it."""
        wait([self._upload, self._base_upload])
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        self._uploaders.shutdown()
        with suppress(OSError):
            self._store.forget(self._log.deltas)

    def _stem(self) -> str:
        # The random part keeps clear of whatever a killed run left under this number.
        return f"{self._number:010}-{secrets.token_hex(3)}"

    def _commit(
        self,
        lineage: _Lineage,
        stem: str,
        is_first: bool,
        parts: Mapping[str, bytes],
        summary: Mapping[str, Any],
    ) -> None:
        log = self._log
        try:
            rows = self._store.upload(log.deltas, log.files)
            self._tickets.take(summary["version"])
            size = log.commit(log.bases if is_first else log.deltas, stem, rows, parts, summary)
        except Exception as error:
            self._fail(stem, error)
            return
        self._failure, self._rest_seconds, self._rest_until = None, 0.0, 0.0
        if is_first:
            self._adopt_base(lineage, number_of(stem), size)
        else:
            lineage.deltas += 1
            lineage.delta_bytes += size

    def _begin_base(self, lineage: _Lineage, summary: Mapping[str, Any]) -> None:
        """A base of the same number and weights as the delta just staged."""
        log, stem, delta, model = self._log, self._stem(), self._upload, self._model

        def commit() -> None:
            try:
                rows = self._store.upload(log.bases, log.files)
                self._store.forget(log.bases)
                # A replica that saw the base before its delta would think that it had fallen behind.
                delta.result()
                self._tickets.take(summary["version"])
                self._adopt_base(lineage, number_of(stem), log.commit(log.bases, stem, rows, model, summary))
            except Exception as error:
                self._discard(stem, error)

        try:
            self._store.stage(log.bases, stem, True, self._precision)
        except Exception as error:
            self._discard(stem, error)
        else:
            self._base_upload = self._uploaders.submit(commit)

    def _adopt_base(self, lineage: _Lineage, number: int, size: int) -> None:
        """The base before stays, with its deltas, for replicas that are still reading them."""
        kept_from, lineage.base_number, lineage.base_bytes = lineage.base_number, number, size
        try:
            self._log.remove(lambda name: number_of(name) < kept_from)
        except OSError as error:
            logger.warning("Old deltas in %s could not be removed: %s", self._log.files, error)

    def _fail(self, stem: str, error: Exception) -> None:
        """The store has handed these changes over, so only a new base can make up for them."""
        self._lineage, self._failure = None, error
        self._rest_seconds = min(2 * self._rest_seconds or 1.0, _LONGEST_REST_SECONDS)
        self._rest_until = time.monotonic() + self._rest_seconds
        self._discard(stem, error)

    def _discard(self, stem: str, error: Exception) -> None:
        if not self._tickets.loss:
            logger.error("Publishing to %s failed, and will be tried again: %s", self._log.files, error)
        with suppress(OSError):
            self._log.remove(lambda name: name.startswith(stem))


def _done() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future
