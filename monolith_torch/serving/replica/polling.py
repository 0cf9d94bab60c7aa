"""Polling for new versions on a background thread."""

import logging
import threading
import time
from collections.abc import Callable

from monolith_torch.errors import CorruptFileError, InputError, TransientError
from monolith_torch.io import retrying_until

logger = logging.getLogger(__name__)

_REST_AFTER_FAILURE = 5  # times the length of the attempt, which may have read a whole model


class Poller:
    """Calls `refresh` every `seconds`, even after errors. Each new error is logged once."""

    def __init__(self, refresh: Callable[[], None], seconds: float) -> None:
        if not seconds > 0:
            raise InputError("poll_every must be above 0")
        self._refresh, self._seconds = refresh, seconds
        self._turn, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._poll, name="follower", daemon=True)
        self._last_fault: str | None = None
        self.failures = 0

    def start(self) -> None:
        """Refresh once on this thread, and start polling. Transient errors are logged, and others raised."""
        try:
            self.refresh()
        except (CorruptFileError, ConnectionError, TransientError) as fault:
            self._report(fault)
        self._thread.start()

    def refresh(self) -> None:
        with self._turn:
            self._refresh()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _poll(self) -> None:
        rest = self._seconds
        while not self._closed.wait(rest):
            started = time.monotonic()
            try:
                with retrying_until(self._closed):
                    self.refresh()
                rest, self._last_fault = self._seconds, None
            except Exception as error:
                is_outage = isinstance(error, ConnectionError | TransientError)
                wasted = 0 if is_outage else time.monotonic() - started
                rest = max(self._seconds, _REST_AFTER_FAILURE * wasted)
                self._report(error)

    def _report(self, error: Exception) -> None:
        self.failures += 1
        if str(error) != self._last_fault:
            is_bug = not isinstance(error, InputError | OSError)
            logger.warning("The newest version cannot be loaded yet: %s", str(error), exc_info=is_bug)
        self._last_fault = str(error)
