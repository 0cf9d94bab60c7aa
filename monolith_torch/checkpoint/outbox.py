"""Writing a run's small files in the background."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from monolith_torch.errors import InputError

logger = logging.getLogger(__name__)


class Outbox:
    """Keeps the latest content of each file until `store` has written it."""

    def __init__(
        self, store: Callable[[str, bytes], None], sender: ThreadPoolExecutor, rest_seconds: float
    ) -> None:
        self._store, self._sender, self._rest_seconds = store, sender, rest_seconds
        self._waiting: dict[str, bytes] = {}
        self._lock = threading.Lock()
        self._is_queued = self._is_failing = False
        self._hurried = threading.Event()

    def put(self, name: str, content: bytes) -> None:
        with self._lock:
            self._waiting[name] = content
            if not self._is_queued:
                self._is_queued = True
                self._sender.submit(self._try_to_send)

    def hurry(self) -> None:
        self._hurried.set()

    def send(self) -> None:
        with self._lock:
            waiting, self._is_queued = dict(self._waiting), False
        for name, content in waiting.items():
            self._store(name, content)
            with self._lock:
                if self._waiting[name] is content:
                    del self._waiting[name]

    def _try_to_send(self) -> None:
        try:
            self.send()
        except (InputError, OSError) as error:
            if not self._is_failing:
                logger.warning("%s. Training continues, and it will be written later.", str(error))
            self._is_failing = True
        else:
            self._is_failing = False
        self._hurried.wait(self._rest_seconds)
