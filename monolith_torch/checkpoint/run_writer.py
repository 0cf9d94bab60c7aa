"""Writing one run's snapshots and deltas, so that a reader of either finds the newest complete model."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

from monolith_torch.checkpoint.manifests import number_of
from monolith_torch.checkpoint.publishing import Publisher
from monolith_torch.checkpoint.run_folder import RunFolder
from monolith_torch.checkpoint.snapshots import DeltaLog
from monolith_torch.checkpoint.snapshotting import Snapshotter
from monolith_torch.errors import InputError, check_count
from monolith_torch.table.memory.precision import PRECISIONS
from monolith_torch.table.store import Store

logger = logging.getLogger(__name__)

Contents = Callable[[], tuple[Mapping[str, bytes], Mapping[str, Any]]]  # a snapshot's parts and its summary


class RunWriter:
    """Coordinates the snapshot and delta writers.

    `store` returns the model's current store, which changes when the model moves to parameter servers.
    """

    def __init__(self, folder: RunFolder, store: Callable[[], Store], kept: int, precision: str) -> None:
        check_count("snapshots_kept", kept)
        if precision not in PRECISIONS:
            raise InputError(f"sync_precision={precision} must be one of {', '.join(PRECISIONS)}")
        self._folder, self._current_store, self._kept, self._precision = folder, store, kept, precision
        self._store: Store | None = None
        self.snapshotter: Snapshotter | None = None
        self.publisher: Publisher | None = None
        self._has_no_log = self._is_writing = False

    @property
    def is_saving(self) -> bool:
        return self.snapshotter is not None and self.snapshotter.is_busy

    @property
    def is_publishing(self) -> bool:
        return self.publisher is not None and self.publisher.is_busy

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Lock the folder for the block, unless it is locked already. All uploads end before the release."""
        if self._is_writing:
            yield
            return
        with self._folder.writing():
            self._bound_snapshotter()  # now, so that no step has to wait for the file system
            self._has_no_log, self._is_writing = False, True
            try:
                yield
            finally:
                self._is_writing = False
                self.wait()

    def save(
        self, contents: Contents, on_commit: Callable[[], None], *, wait: bool, is_new: Callable[[], bool]
    ) -> None:
        """Wait for the previous snapshot, and take another if `is_new`. Failures raise only with `wait`."""
        snapshotter = self._bound_snapshotter()
        _succeeds(snapshotter.finish)
        is_log_behind = self.publisher is None or (wait and not _succeeds(self.publisher.finish))
        self._folder.tickets.raise_if_lost()
        with suppress(OSError):  # the snapshot matters more
            self._tidy(is_log_behind)
        if is_new():
            snapshotter.begin(*contents(), on_commit)
        elif wait:
            on_commit()  # the run that took the last snapshot may have died before it could tell
        if wait:
            self._finish(snapshotter, contents, on_commit)
            self._tidy(is_log_behind)

    def switch(self, contents: Contents) -> None:
        """Replace the old run by committing a snapshot in its folder. Returns after the commit."""
        folder = self._folder
        _succeeds(self._bound_snapshotter().finish)
        snapshotter = Snapshotter(self._current_store(), folder.url, self._kept, folder.tickets)
        with closing(snapshotter), folder.switching():
            snapshotter.begin(*contents(), lambda: None)
            self._finish(snapshotter, contents, lambda: None)
        logger.info("This run has replaced the one in %s.", folder.root)
        folder.tidy()

    def open_delta_log(self, recipe: Callable[[], bytes], data_kind: str) -> Publisher:
        """The publisher for the next delta."""
        store, folder = self._rebind(), self._folder
        self._has_no_log = False
        if self.publisher is None:
            self.publisher = Publisher(
                store, folder.url, recipe(), data_kind, self._precision, folder.tickets
            )
        return self.publisher

    def wait(self) -> None:
        """Wait until every pending write is committed or has failed."""
        for part in self._uploaders():
            _succeeds(part.finish)

    def end_lineage(self) -> None:
        """Make the next delta a base, which has all the weights."""
        if self.publisher:
            self.publisher.close()
        self.publisher = None

    def close(self) -> None:
        for part in self._uploaders():
            part.close()
        self.snapshotter = self.publisher = None

    def _uploaders(self) -> list[Snapshotter | Publisher]:
        return [part for part in (self.snapshotter, self.publisher) if part is not None]

    def _finish(self, snapshotter: Snapshotter, contents: Contents, on_commit: Callable[[], None]) -> None:
        if not _succeeds(snapshotter.finish):
            self._folder.tickets.raise_if_lost()
            # The cause may have passed, as when a server was being replaced.
            snapshotter.begin(*contents(), on_commit)
            snapshotter.finish()

    def _tidy(self, is_log_behind: bool) -> None:
        """Replicas prefer a delta log to snapshots, so one that has fallen behind must go."""
        folder = self._folder
        folder.tidy()
        if is_log_behind and not (self._has_no_log or folder.is_replacing or folder.holds.current().is_on):
            DeltaLog(folder.url).remove(lambda name: number_of(name) <= folder.tickets.taken)
            self._has_no_log = True

    def _bound_snapshotter(self) -> Snapshotter:
        store, home = self._rebind(), self._folder.home.url
        if self.snapshotter and self.snapshotter.run_dir != home:
            self.snapshotter.close()
            self.snapshotter = None
        self.snapshotter = self.snapshotter or Snapshotter(store, home, self._kept, self._folder.tickets)
        return self.snapshotter

    def _rebind(self) -> Store:
        """Changes are tracked by a store, so another store means starting from a full export."""
        if (store := self._current_store()) is not self._store:
            self._store, self.snapshotter, self.publisher = store, None, None
        return store


def _succeeds(finish: Callable[[], None]) -> bool:
    """Whether `finish` returns without an error. The writers log their own failures."""
    try:
        finish()
    except Exception:
        return False
    return True
