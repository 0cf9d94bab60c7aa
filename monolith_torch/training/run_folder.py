"""A run's folder: claiming it, and the small files in it that are for people."""

import fcntl
import json
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from monolith_torch.errors import InputError
from monolith_torch.io import Location, StoragePath
from monolith_torch.training.manifests import list_manifests

logger = logging.getLogger(__name__)

# Overwriting removes these, and nothing else that the folder may hold.
_OURS = ("metrics.json", "replay.csv", "replay.png", "settings.yaml", "sync", "snapshots", "tensorboard")
_REMOTE_REST_SECONDS = 5  # between uploads, each of which a store may charge for


class RunFolder:
    def __init__(self, url: Location) -> None:
        self.root = StoragePath(url)
        self.url = self.root.url
        self._outbox: _Outbox | None = None

    @property
    def has_snapshots(self) -> bool:
        return bool(list_manifests(f"{self.url}/snapshots"))

    def claim(self, *, overwrite: bool, clear: bool = True) -> None:
        """Make sure that a new run can begin here. What a run leaves before it has a result is no loss."""
        names = self.root.entries()
        if not overwrite and (self.has_snapshots or "metrics.json" in names):
            raise InputError(
                f"{self.root} holds a run already: say resume=true to go on with it, overwrite=true to "
                "replace it, or name another folder"
            )
        if self.root.is_file():
            raise InputError(f"{self.root} is a file, not a folder for a run")
        for name in [name for name in _OURS if name in names] if overwrite and clear else ():
            with self._locked():
                (self.root / name).remove_tree()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder. Within the block `write` neither waits nor fails; the block's end does both."""
        with self._locked(), ThreadPoolExecutor(1, thread_name_prefix="run-folder") as sender:
            outbox = self._outbox = _Outbox(self.root, sender)
            try:
                yield
            finally:
                self._outbox = None
                outbox.hurry()
            sender.shutdown()
            outbox.send()

    def write(self, name: str, content: bytes) -> None:
        if self._outbox:
            self._outbox.put(name, content)
        else:
            (self.root / name).write_bytes(content)

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        self.write("metrics.json", json.dumps(metrics, indent=2).encode() + b"\n")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep a second trainer out. Only a local folder can be locked."""
        self.root.make_folder()
        if not self.root.is_local:
            yield
            return
        descriptor = os.open(self.root.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another trainer is writing to {self.root}") from None
            yield
        finally:
            os.close(descriptor)


class _Outbox:
    """Files that are written behind training. Each waits here, in its latest form, until it is stored."""

    def __init__(self, root: StoragePath, sender: ThreadPoolExecutor) -> None:
        self._root, self._sender = root, sender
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
            (self._root / name).write_bytes(content)
            with self._lock:
                if self._waiting[name] is content:
                    del self._waiting[name]

    def _try_to_send(self) -> None:
        try:
            self.send()
        except (InputError, OSError) as error:
            if not self._is_failing:
                logger.warning("%s. Training goes on, and it will be written later.", str(error))
            self._is_failing = True
        else:
            self._is_failing = False
        if not self._root.is_local:
            self._hurried.wait(_REMOTE_REST_SECONDS)
