"""A run's folder: claiming it, replacing the run in it, and writing reports such as `metrics.json`.

A run that is going to replace another keeps its files in `replacement/`, which readers ignore. It replaces
the other atomically, by committing a snapshot among the other's. The rest is cleanup, which the next trainer
finishes if this one is killed.
"""

import functools
import json
import logging
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from monolith_torch.checkpoint.manifests import number_of
from monolith_torch.checkpoint.outbox import Outbox
from monolith_torch.checkpoint.snapshots import DeltaLog, latest_snapshot, snapshot_log
from monolith_torch.checkpoint.tickets import Tickets
from monolith_torch.checkpoint.versions.holds import Holds
from monolith_torch.errors import CorruptFileError, InputError, TakenOverError
from monolith_torch.io import Location, StoragePath, is_draft

logger = logging.getLogger(__name__)

# Overwriting removes these, the snapshots and the deltas, and nothing else that the folder may hold.
_FOR_PEOPLE = (
    *("metrics.json", "settings.yaml", "tensorboard"),
    *("replay.csv", "replay.png", "learning_curve.csv", "learning_curve.png"),
)
_REMOTE_REST_SECONDS = 5  # between uploads, each of which a store may charge for


class RunFolder:
    """The folder of one run. `settings` is written once this trainer has claimed the folder."""

    def __init__(self, url: Location) -> None:
        self.root = StoragePath(url)
        self.url, self.holds = self.root.url, Holds(self.root.url)
        self.is_replacing = False
        self.settings: bytes | None = None
        self._replacement = self.root / "replacement"
        self._switch = self._replacement / "switch"  # has the least number of the new run's snapshots
        self._is_claimed = self._keeps_replacement = False
        self._untidy_below = 0
        self._outbox: Outbox | None = None
        self._moving = threading.Lock()

    @functools.cached_property
    def tickets(self) -> Tickets:
        return Tickets(self.url)

    @property
    def home(self) -> StoragePath:
        """Where this trainer's files go."""
        return self._replacement if self.is_replacing else self.root

    @property
    def last_snapshot(self) -> int:
        """The number of the snapshot that `resume` would take, or 0."""
        return max(self._last_snapshots())

    def open(self, *, resume: bool, overwrite: bool) -> None:
        """Decide whether the run is new, resumed or a replacement, or raise. Nothing is written."""
        was_saved, names = self.tickets.was_saved, self.root.entries()
        if self.root.is_file():
            raise InputError(f"{self.root} is a file, not a folder for a run")
        standing, waiting = self._last_snapshots()
        if overwrite:
            self.is_replacing = any(name in names for name in ("snapshots", "sync", *_FOR_PEOPLE))
        elif resume and waiting > standing:
            self.is_replacing = self._keeps_replacement = True
        elif not standing and (self._has_traces() if was_saved is None else was_saved):
            raise CorruptFileError(
                f"{self.root} holds a damaged run: the manifests of its snapshots, snapshots/*.json, are "
                "gone. Put them back, set overwrite=true to replace the run, or name another folder"
            )
        elif not resume and (standing or waiting or "metrics.json" in names):
            raise InputError(
                f"{self.root} holds a run already: set resume=true to continue it, overwrite=true to "
                "replace it, or name another folder"
            )
        else:
            # A run that was killed before its first snapshot may still be served from its deltas.
            self.is_replacing = not standing and bool(DeltaLog(self.url).last_number())

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Lock the folder. Within the block `write` is asynchronous, and its errors are raised on exit."""
        # On a local disk a second trainer is refused at once, and so the first goes on.
        lock = self.root.locked(f"another trainer is writing to {self.root}")
        with lock, ThreadPoolExecutor(1, thread_name_prefix="run-folder") as sender:
            self.tickets.take(self.tickets.issued + 1)
            if not self._is_claimed:
                self._claim()
            rest_seconds = 0 if self.root.is_local else _REMOTE_REST_SECONDS
            outbox = self._outbox = Outbox(self._store, sender, rest_seconds)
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
            return
        try:
            self._store(name, content)
        except TakenOverError:
            logger.warning("Another trainer has taken over %s, so %s is not written.", self.root, name)

    def read_metrics(self) -> dict[str, Any]:
        """The contents of `metrics.json`, or an empty dict if it is missing or damaged."""
        with suppress(FileNotFoundError, ValueError, TypeError):
            return dict(json.loads((self.root / "metrics.json").read_bytes()))
        return {}

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        self.write("metrics.json", json.dumps(metrics, indent=2).encode() + b"\n")

    @contextmanager
    def switching(self) -> Iterator[None]:
        """Wrap the commit of the snapshot that makes the replacement the run. Call `tidy` afterwards."""
        first = self.tickets.issued + 1
        self.tickets.take(first)
        self._switch.write_bytes(str(first).encode())
        yield
        with self._moving:
            self.is_replacing, self._untidy_below = False, first

    def tidy(self) -> None:
        """Remove what is left of a run that has been replaced. It is safe to repeat from any point."""
        if not (first := self._untidy_below):
            return
        self.holds.release(first, "another run has taken the folder")
        DeltaLog(self.url).remove(lambda name: number_of(name) < first)
        snapshot_log(self.url).remove(lambda name: number_of(name) < first)
        with self._moving:
            for name in _FOR_PEOPLE:
                (self.root / name).remove_tree()
            for name in self._replacement.walk():
                if name.partition("/")[0] in _FOR_PEOPLE:
                    (self.root / name).write_bytes((self._replacement / name).read_bytes())
            self._switch.remove()
            self._untidy_below = 0
        self._remove_replacement()

    def _claim(self) -> None:
        if self._switch.exists():
            first = int(self._switch.read_bytes())
            # Not by its manifest alone: the old run goes only for a new one that is whole.
            with suppress(CorruptFileError):
                if (newest := latest_snapshot(self.url)) and newest.number >= first:
                    self._untidy_below = first
            self.tidy()
        if not self._keeps_replacement:
            self._remove_replacement()
        if self.settings is not None:
            self._store("settings.yaml", self.settings)
        self._is_claimed = True

    def _remove_replacement(self) -> None:
        """Remove only the files that a run writes, since the user may have a folder of the same name."""
        if not self._replacement.exists():
            return
        snapshot_log(self._replacement.url).remove(lambda _: True)
        names = self._replacement.entries()
        ours = [name for name in names if name in ("switch", "snapshots", *_FOR_PEOPLE) or is_draft(name)]
        for name in ours:
            (self._replacement / name).remove_tree()
        if len(ours) == len(names):
            self._replacement.remove_tree()

    def _store(self, name: str, content: bytes) -> None:
        self.tickets.check()
        with self._moving:
            (self.home / name).write_bytes(content)

    def _last_snapshots(self) -> list[int]:
        return [snapshot_log(each.url).last_number() for each in (self.root, self._replacement)]

    def _has_traces(self) -> bool:
        """Whether a run that has no tickets had a snapshot."""
        if self.read_metrics().get("examples"):
            return True
        return any(name[:10].isdecimal() for name in StoragePath(snapshot_log(self.url).files).entries())
