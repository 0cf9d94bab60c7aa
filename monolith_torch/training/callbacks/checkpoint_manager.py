"""When a run takes snapshots and publishes deltas, and what goes into them. `RunWriter` writes them."""

import copy
import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from monolith_torch.checkpoint import tensor_file
from monolith_torch.checkpoint.run_folder import RunFolder
from monolith_torch.checkpoint.run_writer import RunWriter
from monolith_torch.checkpoint.saved_model import dense_to_bytes
from monolith_torch.checkpoint.snapshots import Snapshot, latest_snapshot
from monolith_torch.data.source import Position
from monolith_torch.errors import InputError
from monolith_torch.training.callbacks.interval import Every, Interval
from monolith_torch.training.run_state import RunState

logger = logging.getLogger(__name__)

_GROWTH = 4

_Place = tuple[dict[str, Any], bytes]
OnCommit = Callable[[Mapping[str, Position]], None]  # is given the streams' offsets that were saved


class CheckpointManager:
    """Every worker calls `snapshot` and `sync` and pauses, while the leader does the writing.

    `syncs` is whether the run publishes deltas, which must then keep up with the snapshots. While the run
    `is_held`, nothing is published.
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
        self.folder, self.syncs = folder, sync_every is not None
        self._state = state
        self._writer = RunWriter(folder, lambda: state.store, snapshots_kept, sync_precision)
        self._snapshots = Interval(snapshot_every, "snapshot_every")
        self._deltas = Interval(sync_every, "sync_every")
        self._dense_deltas = Interval(dense_sync_every, "dense_sync_every")
        self._has_tried_to_switch = self._owes_delta = False
        self._has_interval = self.syncs
        self._saved: _Place | None = None
        self._snapshot_again_at = math.inf if snapshot_every is None else 0  # in examples
        self.is_held = False
        self.is_data_broken: Callable[[], bool] = lambda: False
        self.before_storing: Callable[[], None] = lambda: None

    def open(self, *, resume: bool | str, overwrite: bool, loaded: Callable[[], None] = lambda: None) -> bool:
        """Claim the folder for a new run, or load the one that it holds. True if it was loaded."""
        state = self._state
        if resume not in (False, True, "model") or (resume and overwrite):
            raise InputError("resume is true, false or model, and cannot be combined with overwrite")

        def find_snapshot() -> Snapshot | None:
            folder = self.folder
            folder.open(resume=bool(resume), overwrite=overwrite)
            if folder.is_replacing and resume:
                logger.info("Resuming the run that is to replace the one in %s.", folder.root)
            return latest_snapshot(folder.home.url, state.store) if resume else None

        if (snapshot := state.workers.on_leader(find_snapshot)) is None:
            if resume:
                logger.warning(
                    "%s has no snapshot yet, so the run starts from the beginning.", self.folder.root
                )
            return False
        state.restore(snapshot)
        logger.info("Resumed at step %d, after %s examples.", snapshot.step, f"{state.progress.examples:,}")
        self._saved = _place(
            {"ledger": state.progress.state_dict(), "callbacks": state.callbacks.state_dict()}
        )
        if snapshot.summary.get("precisions", {}) != state.precisions:
            self._saved = None  # the rows have been converted, so there is something to save
        self.start_over()
        loaded()
        if resume == "model":
            state.progress = state.progress.without_places()
            with self.writing():
                self.snapshot(wait=True)
        return True

    def writing(self) -> AbstractContextManager[None]:
        """Lock the folder for the block. A callback may save or sync within it."""
        return self._writer.writing() if self._state.workers.is_leader else nullcontext()

    def wants_snapshot(self, step: int) -> bool:
        """Whether the leader wants one after `step`. Neither this nor a delta waits for an upload."""
        if not self._state.workers.is_leader or self._writer.is_saving:
            return False
        is_lost = self.folder.tickets.loss is not None  # by way of a snapshot, all workers learn of it
        must_switch = self._state.is_settled and self._can_switch and not self._has_tried_to_switch
        return is_lost or must_switch or self._snapshots.is_due(step)

    def wants_delta(self, step: int) -> bool:
        is_free = self._state.workers.is_leader and not self._writer.is_publishing
        return is_free and not self.is_held and (self._owes_delta or self._deltas.is_due(step))

    def write_metrics(self, metrics: Callable[[], Mapping[str, Any]]) -> None:
        if self._state.workers.is_leader:
            self.folder.write_metrics(metrics())

    def snapshot(
        self, *, wait: bool, always: bool = False, ends: bool = False, then: OnCommit = lambda _: None
    ) -> None:
        """Take a snapshot if the run has changed, or `always`. Without `wait`, a failure is only logged.

        `ends` marks the last snapshot of a training call, and `then` is called after the commit.
        """
        self.before_storing()
        state, gathered = self._state, self._state.gather()
        self._snapshot_again_at = max(self._snapshot_again_at, _GROWTH * state.progress.examples)

        def contents() -> tuple[dict[str, bytes], dict[str, Any]]:
            return state.parts(gathered), state.summary() | {"held": self.is_held, "ended": ends}

        def committed() -> None:
            self._saved, state.saved_at = _place(gathered), time.time()
            then(gathered["ledger"]["offsets"])

        def on_leader() -> None:
            self.folder.tickets.raise_if_lost()
            self._snapshots.restart(step := state.progress.step)
            if not (step or always):
                return
            if self._can_switch:
                self._has_tried_to_switch = True
                with suppress(*() if wait else (OSError,)):
                    self._writer.switch(contents)
                    committed()
                self._publish_beside_snapshot(wait)
            else:
                self._publish_beside_snapshot(wait)
                self._writer.save(
                    contents, committed, wait=wait, is_new=lambda: always or _place(gathered) != self._saved
                )
            self.folder.tickets.raise_if_lost()

        state.workers.on_leader(on_leader)

    def sync(self, *, dense: bool | None = None, wait: bool = False) -> None:
        """Publish a delta. By default it has the dense weights if their own interval has passed.

        Without `wait`, a failure does not stop training.
        """

        def on_leader() -> None:
            self.folder.tickets.raise_if_lost()
            if wait and not self._state.is_trained:
                logger.warning("The model has not been trained, so nothing is published yet.")
            elif wait and self.is_held:
                logger.warning("The run is held, so nothing is published.")
            self._publish(dense, is_asked=wait)
            if wait and self._writer.publisher:
                self._writer.publisher.finish()

        self.syncs = True
        self.before_storing()
        self._state.prepare_to_store()
        self._state.progress.share_offsets()
        if wait and self._state.workers.on_leader(lambda: self._can_switch):
            self.snapshot(wait=True, always=True)
        self._state.workers.on_leader(on_leader)

    def snapshot_if_grown(self) -> None:
        """Take a snapshot whenever the examples have quadrupled, to keep a recent rollback point."""
        state = self._state
        if self._snapshot_again_at <= state.progress.examples and state.label_check.has_passed:
            if state.workers.on_leader(lambda: self.folder.is_replacing or self._writer.is_saving):
                return
            self.snapshot(wait=False)

    def end_lineage(self) -> None:
        self._writer.end_lineage()

    def wait(self) -> None:
        """On the leader, wait until all pending writes are committed."""
        self._writer.wait()

    def release(self) -> None:
        """End a hold with a snapshot, and a base if the run publishes."""
        self.is_held = False
        self.end_lineage()
        self.snapshot(wait=True, always=True)

    def start_over(self) -> None:
        """After loading a snapshot, make the next snapshot and the next delta full ones."""
        self._writer.close()
        self._snapshot_again_at = max(self._snapshot_again_at, _GROWTH * self._state.progress.examples)
        for interval in (self._snapshots, self._deltas, self._dense_deltas):
            interval.restart(self._state.progress.step)

    def close(self) -> None:
        self._writer.close()

    @property
    def _can_switch(self) -> bool:
        return self.folder.is_replacing and self._state.may_replace and not self.is_data_broken()

    def _publish_beside_snapshot(self, wait: bool) -> None:
        # Without `sync_every`, a delta goes with each snapshot, or as soon as the publisher is free.
        self._owes_delta = self.syncs and not self._has_interval
        if (self.syncs and wait) or (self._owes_delta and not self._writer.is_publishing):
            self._publish(dense=True, is_asked=wait)

    def _publish(self, dense: bool | None, is_asked: bool) -> None:
        """Publish a delta. Before the first step it needs `is_asked`, since the model may be untrained."""
        state, step = self._state, self._state.progress.step
        self._deltas.restart(step)
        dense, self._owes_delta = self._owes_delta or dense, False
        if self.folder.is_replacing or self.is_held or not (step or (is_asked and state.is_trained)):
            return
        publisher = self._writer.open_delta_log(lambda: state.recipe().to_bytes(), state.data_kind)
        with_dense = publisher.needs_dense or (self._dense_deltas.is_due(step) if dense is None else dense)
        if with_dense:
            self._dense_deltas.restart(step)
        facts = state.facts() | {"offsets": copy.deepcopy(state.progress.offsets)}
        publisher.publish(dense_to_bytes(state.model) if with_dense else None, step, facts)


def _place(gathered: Mapping[str, Any]) -> _Place:
    """The values that show whether a run has changed since a snapshot."""
    return gathered["ledger"], tensor_file.to_bytes(gathered["callbacks"])
