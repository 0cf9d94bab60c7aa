"""A run's folder: claiming it, and the small files in it that are for people."""

import fcntl
import glob
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from monolith_torch.data.outputs import whole_file
from monolith_torch.errors import InputError
from monolith_torch.files import Location, locate
from monolith_torch.training.manifests import list_folder, list_manifests

# Overwriting removes these, and nothing else that the folder may hold.
_OURS = ("metrics.json", "replay.csv", "replay.png", "settings.yaml", "sync", "snapshots", "tensorboard")


class RunFolder:
    def __init__(self, url: Location) -> None:
        self.filesystem, self.path = locate(url)
        self.is_local = isinstance(self.filesystem, LocalFileSystem)
        self.url = self.path if self.is_local else os.fspath(url).rstrip("/")

    @property
    def has_snapshots(self) -> bool:
        return bool(list_manifests(f"{self.url}/snapshots"))

    def claim(self, *, overwrite: bool, clear: bool = True) -> None:
        """Make sure that a new run can begin here. What a run leaves before it has a result is no loss."""
        try:
            names = list_folder(self.url)
            if not overwrite and (self.has_snapshots or "metrics.json" in names):
                raise InputError(
                    f"{self.url} holds a run already: say resume=true to go on with it, overwrite=true to "
                    "replace it, or name another folder"
                )
            if self.filesystem.isfile(self.path):
                raise InputError(f"{self.url} is a file, not a folder for a run")
            for name in [name for name in _OURS if name in names] if overwrite and clear else ():
                with self.locked():
                    self.filesystem.rm(f"{glob.escape(self.path)}/{name}", recursive=True)
        except OSError as error:
            raise InputError(f"{self.url} cannot be used for a run: {error}") from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second trainer out. Only a local folder can be locked."""
        self.filesystem.makedirs(self.path, exist_ok=True)
        if not self.is_local:
            yield
            return
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another trainer is writing to {self.url}") from None
            yield
        finally:
            os.close(descriptor)

    def write(self, name: str, content: bytes) -> None:
        with whole_file(f"{self.url}/{name}") as file:
            file.write(content)

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        self.write("metrics.json", json.dumps(metrics, indent=2).encode() + b"\n")
