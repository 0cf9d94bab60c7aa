"""A trainer's side of a run's holds: placing and lifting them, and obeying `rollback` and `promote`."""

import copy
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from monolith_torch.checkpoint import tensor_file
from monolith_torch.checkpoint.snapshots import Snapshot
from monolith_torch.checkpoint.versions.holds import FOLLOWING, HELD, Hold
from monolith_torch.checkpoint.versions.stored import StoredVersion, Versions
from monolith_torch.data.source import Skipped, Source
from monolith_torch.errors import InputError, RolledBackError
from monolith_torch.io import retrying_until
from monolith_torch.training.callbacks.checkpoint_manager import CheckpointManager
from monolith_torch.training.guard.monitor import merge_ranges
from monolith_torch.training.progress.train_progress import SKIPPED, Offsets, by_partition
from monolith_torch.training.run_state import RunState

logger = logging.getLogger(__name__)

_OBEYED = "rolled back"  # the note with the last order's number, and the offsets that had been reached
_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.25, 2.0


class HoldKeeper:
    """Every worker makes the same calls and has the same `hold`, and the leader reads and writes.

    A run that is going to replace another ignores the other's holds.
    """

    def __init__(self, state: RunState, checkpoints: CheckpointManager) -> None:
        self._state, self._checkpoints, self._folder = state, checkpoints, checkpoints.folder
        self._versions = Versions(self._folder.url)
        self.hold = self._polled = Hold()

    @property
    def has_news(self) -> bool:
        """Whether polling has found a newer hold. Only the leader polls."""
        return self._polled.number > self.hold.number

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Poll the hold on a thread during the block, so that no step waits for the file system."""
        done = threading.Event()
        seconds = _POLL_SECONDS if self._folder.root.is_local else _REMOTE_POLL_SECONDS

        def poll() -> None:
            while not done.wait(seconds):
                with suppress(InputError, OSError), retrying_until(done):
                    self._polled = self._read()

        if self._state.workers.is_leader:
            threading.Thread(target=poll, name="holds", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def refresh(self, *, from_files: bool = False) -> Hold:
        """Update `hold` on all workers: from the leader's last poll, or by reading the files now."""
        if from_files or self._on_leader(lambda: self.has_news):
            self._set(self._on_leader(self._read if from_files else lambda: self._polled))
        return self.hold

    def held(self) -> StoredVersion | None:
        try:
            return self._on_leader(lambda: self._versions.held(self.hold))
        except InputError as error:
            logger.error("There is no model to compare with: %s", error)
            return None

    def stored(self, version: int) -> StoredVersion | None:
        with suppress(InputError):
            return self._on_leader(lambda: self._versions.find(version))
        return None

    def place(self, good_step: int, reason: str) -> None:
        """Hold the servers at the newest version that is no later than that step, if the run has any."""

        def write() -> Hold:
            self._checkpoints.wait()
            while not (hold := self._read()).is_on and (good := self._last_good(hold, good_step)):
                # A batch run goes back to before it met the new files, of which it has held rows out.
                has_holdout = "holdout" in self._state.progress.notes
                resumed_from = max((has_holdout and self._state.resumed_from) or good.version, hold.first)
                numbers = min(resumed_from, good.version), good.version
                snapshot = next(filter(None, map(self._versions.snapshot_for, numbers)), None)
                chosen: dict[str, Any] = {"version": good.version, "snapshot": snapshot and snapshot.number}
                self._folder.tickets.check()
                self._folder.holds.change(hold, HELD, reason, **chosen)
            return hold

        self._set(self._on_leader(write))

    def lift(self, reason: str) -> None:
        """End the hold. The model is stored first, so that a kill in between leaves the hold in place."""
        first = self._on_leader(lambda: self._folder.tickets.issued + 1)
        self._checkpoints.release()
        self._change(FOLLOWING, reason, first=first)

    def go_back(
        self, found: Sequence[Skipped], restored: Callable[[], None], *, is_new: bool, is_watched: bool
    ) -> None:
        """Carry out a rollback.

        `found` are the guard's ranges of bad data, and `is_new` is whether the trainer has yet to make a
        training call.
        """
        state, hold = self._state, self.hold
        before, was_settled = state.progress, state.is_settled
        was_skipped = before.notes.get(SKIPPED, [])
        snapshot = self._on_leader(lambda: self._versions.find(hold.snapshot or 0).last)
        target = self._on_leader(lambda: self._versions.offsets_of(self._versions.held(hold).last.version))
        before.share_offsets()
        reached = copy.deepcopy(before.offsets)
        # A trainer that is killed on its way finds the same order again, and must come to the same.
        number, noted = before.notes.get(_OBEYED, (None, None))
        reached, skipped = (
            (noted, []) if number == hold.number else (reached, self._to_skip(found, target, reached))
        )
        if not is_new:
            ledger = self._on_leader(lambda: tensor_file.from_bytes(snapshot.read("trainer"))["ledger"])
            if ledger["passes"] != before.passes or ledger["places"] or before.places:
                raise self.too_far_back()
        self._checkpoints.wait()
        state.restore(snapshot)
        state.is_settled |= was_settled
        if not is_new:  # the calls that are under way refer to this one
            before.step = snapshot.step
            before.examples, before.offsets = state.progress.examples, state.progress.offsets
            state.progress = before
        since = by_partition(target)  # a rollback with no `skip` takes back the skips after its version
        earlier = [each for each in was_skipped if hold.skip or each[2] <= since.get(each[0], 0)]
        state.progress.notes[SKIPPED] = [list(each) for each in merge_ranges([*earlier, *skipped])]
        state.progress.notes[_OBEYED] = [hold.number, reached]
        restored()
        logger.warning(
            "The trainer has gone back to its snapshot %d, of step %d.", snapshot.number, snapshot.step
        )
        self._checkpoints.start_over()
        # The hold stays while the trainer rereads data that may be bad, or the edges of a skipped range.
        if (until := reached if is_watched else target) == state.progress.offsets or not until:
            self.lift("the trainer has gone back")
        else:
            self._checkpoints.snapshot(wait=True, always=True)
            self._change(HELD, hold.reason, until=until, skip=hold.skip)

    def has_caught_up(self, stream: Source | None) -> bool:
        """Whether, after a rollback, the trainer has read this stream as far as it had before."""
        progress = self._state.progress
        if stream is None or _OBEYED not in progress.notes or stream.fingerprint not in self.hold.until:
            return True
        progress.share_offsets()
        own = progress.offsets.get(stream.fingerprint, {})
        return all(own.get(key, 0) >= at for key, at in self.hold.until[stream.fingerprint].items())

    def too_far_back(self) -> RolledBackError:
        return RolledBackError(
            f"{self._folder.root} was rolled back to before files that this trainer has been given: run the "
            "program again with resume=True, and it continues from there"
        )

    def _to_skip(self, found: Sequence[Skipped], target: Offsets, reached: Offsets) -> list[Skipped]:
        if not (skip := self.hold.skip):
            return []
        since = by_partition(target)
        chosen = [
            (key, max(start, since.get(key, 0)), stop)
            for key, start, stop in found
            if stop > since.get(key, 0)
        ]
        if isinstance(skip, dict) or (skip == "any" and not chosen):
            ends = by_partition(skip if isinstance(skip, dict) else reached)
            chosen = [(key, since.get(key, 0), at) for key, at in ends.items() if at > since.get(key, 0)]
        shown = ", ".join(f"{key} from offset {start} up to {stop}" for key, start, stop in chosen[:20])
        logger.warning(
            "The trainer skips %s offsets: %s.", f"{sum(b - a for _, a, b in chosen):,}", shown or "none"
        )
        return chosen

    def _last_good(self, hold: Hold, step: int) -> Snapshot | None:
        """The newest version up to `step` or, if there is none, the oldest that may be served."""
        last = None
        for each in self._versions.newest_first():
            if each.version < hold.first or (last and last.step <= step):
                break
            last = each
        return last

    def _change(self, state: str, reason: str, **fields: Any) -> None:
        holds = self._folder.holds
        self._set(self._on_leader(lambda: holds.change(self.hold, state, reason, **fields) or self._read()))

    def _read(self) -> Hold:
        return Hold() if self._folder.is_replacing else self._folder.holds.current()

    def _set(self, hold: Hold) -> None:
        if hold.is_promoted and hold != self.hold:  # replicas have left the log for the newest snapshot
            self._checkpoints.end_lineage()
        self.hold, self._checkpoints.is_held = hold, hold.is_on

    def _on_leader(self, action: Callable[[], Any]) -> Any:
        return self._state.workers.on_leader(action)
