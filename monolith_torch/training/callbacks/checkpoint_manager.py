"""Keeping a run in its folder: snapshots to resume from, and deltas to serve from."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

from monolith_torch.checkpoint import tensor_file
from monolith_torch.checkpoint.manifests import number_of
from monolith_torch.checkpoint.publishing import Publisher
from monolith_torch.checkpoint.run_folder import RunFolder
from monolith_torch.checkpoint.saved_model import dense_to_bytes
from monolith_torch.checkpoint.snapshots import DeltaLog, Snapshot, latest_snapshot
from monolith_torch.checkpoint.snapshotting import Snapshotter
from monolith_torch.data.source import Position
from monolith_torch.errors import InputError
from monolith_torch.table.store import Store
from monolith_torch.training.callbacks.interval import Every, Interval
from monolith_torch.training.run_state import RunState

logger = logging.getLogger(__name__)

_Place = tuple[dict[str, Any], bytes]
OnCommit = Callable[[Mapping[str, Position]], None]  # is given the streams' offsets that were saved


class CheckpointManager:
    """The leader does the writing. Every worker calls `snapshot` and `sync`, and waits out the pause.

    `syncs` is whether replicas follow deltas, which must then keep up with the snapshots.
    """

    def __init__(
        self,
        state: RunState,
        folder: RunFolder,
        *,
        snapshot_every: Every = None,
        snapshots_kept: int = 2,
        sync_every: Every = None,
        dense_sync_every: Every = None,
        sync_precision: str = "float32",
    ) -> None:
        if not isinstance(snapshots_kept, int) or snapshots_kept < 1:
            raise InputError(f"snapshots_kept={snapshots_kept} must be a whole number, at least 1")
        if sync_precision not in ("float32", "float16"):
            raise InputError(f"sync_precision={sync_precision} must be float32 or float16")
        self.folder, self.syncs = folder, sync_every is not None
        self._state, self._kept, self._precision = state, snapshots_kept, sync_precision
        self._snapshots = Interval(snapshot_every, "snapshot_every")
        self._deltas = Interval(sync_every, "sync_every")
        self._dense_deltas = Interval(dense_sync_every, "dense_sync_every")
        self._store: Store | None = None
        self._writer: Snapshotter | None = None
        self._publisher: Publisher | None = None
        self._has_no_log = self._has_tried_to_switch = self._is_writing = False
        self._has_interval = self.syncs
        self._saved: _Place | None = None

    def open(self, *, resume: bool | str, overwrite: bool) -> None:
        """Claim the folder for a new run, or load the one that it holds."""
        state = self._state
        if resume not in (False, True, "model") or (resume and overwrite):
            raise InputError("resume is true, false or model, and cannot be combined with overwrite")

        def find_snapshot() -> Snapshot | None:
            folder = self.folder
            folder.open(resume=bool(resume), overwrite=overwrite)
            if folder.is_replacing and resume:
                logger.info("Going on with the run that is to replace the one in %s.", folder.root)
            return latest_snapshot(folder.home.url, state.store) if resume else None

        if (snapshot := state.workers.on_leader(find_snapshot)) is None:
            if resume:
                logger.warning(
                    "%s has no snapshot yet, so the run starts from the beginning.", self.folder.root
                )
            return
        state.restore(snapshot)
        logger.info("Resumed at step %d, after %s examples.", snapshot.step, f"{state.progress.examples:,}")
        self._saved = _place(
            {"ledger": state.progress.state_dict(), "callbacks": state.callbacks.state_dict()}
        )
        for interval in (self._snapshots, self._deltas, self._dense_deltas):
            interval.restart(snapshot.step)
        if resume == "model":
            state.progress = state.progress.without_places()
            with self.writing():
                self.snapshot(wait=True)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder. Uploads end before it is let go, whatever comes of them."""
        if self._is_writing or not self._state.workers.is_leader:  # a callback may save or sync
            yield
            return
        with self.folder.writing():
            # Now, so that no step has to wait for the file system.
            self._bound_writer()
            self._has_no_log, self._is_writing = False, True
            try:
                yield
            finally:
                self._is_writing = False
                for part in self._uploaders():
                    _succeeds(part.finish)

    def wants_snapshot(self, step: int) -> bool:
        """Whether the leader wants one after `step`. Neither this nor a delta waits for an upload."""
        if not self._state.workers.is_leader or (self._writer and self._writer.is_busy):
            return False
        is_lost = self.folder.tickets.loss is not None  # by way of a snapshot, all workers learn of it
        must_switch = self._state.is_settled and self._can_switch and not self._has_tried_to_switch
        return is_lost or must_switch or self._snapshots.is_due(step)

    def wants_delta(self, step: int) -> bool:
        is_busy = self._publisher and self._publisher.is_busy
        return self._state.workers.is_leader and not is_busy and self._deltas.is_due(step)

    def write_metrics(self, metrics: Callable[[], Mapping[str, Any]]) -> None:
        if self._state.workers.is_leader:
            self.folder.write_metrics(metrics())

    def snapshot(self, *, wait: bool, always: bool = False, then: OnCommit = lambda _: None) -> None:
        """Unless `always`, only if the run has moved on. Without `wait`, a failure does not stop training."""
        gathered = self._state.gather()

        def on_leader() -> None:
            self.folder.tickets.raise_if_lost()
            self._snapshots.restart(step := self._state.progress.step)
            if not (step or always):
                return
            if self._can_switch:
                with suppress(*() if wait else (OSError,)):
                    self._switch(gathered, then)
                self._publish_beside_snapshot(wait)
            else:
                self._publish_beside_snapshot(wait)
                self._save(gathered, then, wait=wait, always=always)
            self.folder.tickets.raise_if_lost()

        self._state.workers.on_leader(on_leader)

    def sync(self, *, dense: bool | None = None, wait: bool = False) -> None:
        """Publish a delta. By default it has the dense weights if their own interval has passed.

        Without `wait`, a failure does not stop training.
        """

        def on_leader() -> None:
            self.folder.tickets.raise_if_lost()
            if wait and not self._state.is_trained:
                logger.warning("The model has not been trained, so nothing is published yet.")
            self._publish(dense, is_asked=wait)
            if wait and self._publisher:
                self._publisher.finish()

        self.syncs = True
        self._state.prepare_to_store()
        if wait and self._state.workers.on_leader(lambda: self._can_switch):
            self.snapshot(wait=True, always=True)
        self._state.workers.on_leader(on_leader)

    def close(self) -> None:
        for part in self._uploaders():
            part.close()
        self._writer = self._publisher = None

    @property
    def _can_switch(self) -> bool:
        return self.folder.is_replacing and self._state.may_replace

    def _switch(self, gathered: dict[str, Any], then: OnCommit) -> None:
        """Take the old run's place. Training waits for this one upload."""
        self._has_tried_to_switch = True
        _succeeds(self._bound_writer().finish)
        writer = Snapshotter(self._state.store, self.folder.url, self._kept, self.folder.tickets)
        with closing(writer), self.folder.switching():
            self._begin(writer, gathered, lambda _: None)
            self._finish(writer, gathered, lambda _: None)
        logger.info("This run has replaced the one in %s.", self.folder.root)
        self.folder.tidy()
        then(gathered["ledger"]["offsets"])

    def _save(self, gathered: dict[str, Any], then: OnCommit, *, wait: bool, always: bool) -> None:
        writer = self._bound_writer()
        _succeeds(writer.finish)
        is_behind = self._publisher is None or (wait and not _succeeds(self._publisher.finish))
        self.folder.tickets.raise_if_lost()
        with suppress(OSError):  # the snapshot matters more
            self._tidy(is_behind)
        if always or _place(gathered) != self._saved:
            self._begin(writer, gathered, then)
        elif wait:
            # The run that took the last snapshot may have died before it could tell.
            then(gathered["ledger"]["offsets"])
        if wait:
            self._finish(writer, gathered, then)
            self._tidy(is_behind)

    def _finish(self, writer: Snapshotter, gathered: dict[str, Any], then: OnCommit) -> None:
        if not _succeeds(writer.finish):
            self.folder.tickets.raise_if_lost()
            # The cause may have passed, as when a server was being replaced.
            self._begin(writer, gathered, then)
            writer.finish()

    def _publish_beside_snapshot(self, wait: bool) -> None:
        is_due = not self._has_interval and not (self._publisher and self._publisher.is_busy)
        if self.syncs and (wait or is_due):
            self._publish(dense=True, is_asked=wait)

    def _publish(self, dense: bool | None, is_asked: bool) -> None:
        """Before the first step only if `is_asked`: rows may have been assigned to an untrained network."""
        state, step = self._state, self._state.progress.step
        self._deltas.restart(step)
        if self.folder.is_replacing or not (step or (is_asked and state.is_trained)):
            return
        self._rebind()
        self._has_no_log = False
        with_dense = self._publisher is None or (self._dense_deltas.is_due(step) if dense is None else dense)
        if self._publisher is None:
            recipe = state.recipe().to_bytes()
            self._publisher = Publisher(
                state.store, self.folder.url, recipe, state.data_kind, self._precision, self.folder.tickets
            )
        if with_dense:
            self._dense_deltas.restart(step)
        self._publisher.publish(dense_to_bytes(state.model) if with_dense else None, step, state.may_replace)

    def _tidy(self, is_log_behind: bool) -> None:
        """Replicas prefer a delta log to snapshots, so one that has fallen behind must go."""
        self.folder.tidy()
        if is_log_behind and not (self._has_no_log or self.folder.is_replacing):
            DeltaLog(self.folder.url).remove(lambda name: number_of(name) <= self.folder.tickets.taken)
            self._has_no_log = True

    def _uploaders(self) -> list[Snapshotter | Publisher]:
        return [part for part in (self._writer, self._publisher) if part is not None]

    def _begin(self, writer: Snapshotter, gathered: dict[str, Any], then: OnCommit) -> None:
        def committed() -> None:
            self._saved = _place(gathered)
            then(gathered["ledger"]["offsets"])

        writer.begin(self._state.parts(gathered), self._state.summary(), committed)

    def _bound_writer(self) -> Snapshotter:
        self._rebind()
        folder = self.folder
        if self._writer and self._writer.run_dir != folder.home.url:
            self._writer.close()
            self._writer = None
        self._writer = self._writer or Snapshotter(
            self._state.store, folder.home.url, self._kept, folder.tickets
        )
        return self._writer

    def _rebind(self) -> None:
        """Changes are tracked by a store, so another store means starting from a full export."""
        if self._store is not self._state.store:
            self._store, self._writer, self._publisher = self._state.store, None, None


def _place(gathered: Mapping[str, Any]) -> _Place:
    """What tells whether a run has moved on."""
    return gathered["ledger"], tensor_file.to_bytes(gathered["callbacks"])


def _succeeds(finish: Callable[[], None]) -> bool:
    """The writers log their own failures."""
    try:
        finish()
    except Exception:
        return False
    return True
