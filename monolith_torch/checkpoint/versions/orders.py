"""What an operator does with a run's versions. None of it needs the trainer to be running."""

import os
import time
from typing import TYPE_CHECKING, Any

from monolith_torch.checkpoint.snapshots import Snapshot, require_snapshot
from monolith_torch.checkpoint.versions.holds import FOLLOWING, HELD, PROMOTE, ROLLBACK, Hold, Holds
from monolith_torch.checkpoint.versions.stored import Versions
from monolith_torch.errors import InputError
from monolith_torch.io import Location

if TYPE_CHECKING:
    import pandas as pd

_SECONDS_FOR_A_TRAINER = 10


def versions(run_dir: Location) -> "pd.DataFrame":
    """List the versions of a run that can be loaded: its snapshots and its deltas.

    Args:
        run_dir: The run's folder or URL.

    Returns:
        One row for each version, oldest first. The columns are `version` (int), `kind` (`snapshot` or
            `delta`), `time` (ISO 8601 text), `step`, `examples`, `pause_seconds` (how long training
            paused to save it), the guard's metrics at that time, `bytes` and `note`. The note is `served`
            for the version that a held run serves, `held back` for one saved during a hold, or empty.

    Raises:
        InputError: The folder holds no saved model.
    """
    import pandas as pd

    hold, found = Holds(run_dir).current(), list(Versions(run_dir).newest_first())[::-1]
    if not found:
        raise InputError(f"{os.fspath(run_dir)} holds no saved model: it has no snapshots")

    def row(each: Snapshot) -> dict[str, Any]:
        note = "held back" if each.summary.get("held") and each.version != hold.first else ""
        return {
            "version": each.version,
            "kind": "delta" if "lineage" in each.summary else "snapshot",
            "time": each.summary["time"],
            "step": each.step,
            "examples": each.summary.get("examples"),
            "pause_seconds": each.summary.get("pause_seconds"),
            **each.summary.get("figures", {}),
            "bytes": each.size,
            "note": "served" if hold.is_on and each.version == hold.version else note,
        }

    frame = pd.DataFrame(map(row, found))
    return frame[[*frame.columns.drop(["bytes", "note"]), "bytes", "note"]]


def rollback(run_dir: Location, to: int | None = None, *, skip: bool | int = False) -> int:
    """Return a run's servers and its trainer to an earlier version.

    The servers switch at once. The trainer returns to its last snapshot up to that version, immediately if
    it is running and otherwise when it is resumed. An online trainer reads its topic again from there.

    Args:
        run_dir: The run's folder or URL.
        to: The version to return to, as `inspect` lists it. If the run is held, the default is the version
            being served.
        skip: Whether the trainer skips the bad examples when it reads its topic again. True skips the
            ranges that the guard found bad or, if it found none, everything read since `to`. A later
            version's number skips what was read between the two versions.

    Returns:
        The number of the version that is now served.

    Raises:
        InputError: `to` is omitted and the run is not held, the version is missing or damaged, no snapshot
            is as old as it, or `skip` is invalid.
    """
    holds, stored, name = Holds(run_dir), Versions(run_dir), os.fspath(run_dir)
    while True:
        hold = holds.current()
        if (number := hold.version if to is None and hold.is_on else to) is None:
            raise InputError(f"{name} is not held, so name the version to roll back to: `inspect` lists them")
        stored.find(number).verify()
        is_held_there = hold.is_on and number == hold.version and hold.snapshot is not None
        if (snapshot := stored.snapshot_for((hold.snapshot or 0) if is_held_there else number)) is None:
            raise InputError(
                f"{name} has no snapshot as old as version {number} for its trainer to go back to. `serve "
                f"version={number}` can still serve it"
            )
        stored.find(snapshot.number).verify()
        reason = f"it was rolled back to version {number}"
        order = {"version": number, "snapshot": snapshot.number, "skip": _skipped(stored, hold, number, skip)}
        if placed := holds.change(hold, ROLLBACK, reason, **order):
            break
    try:
        stored.find(number), stored.find(snapshot.number)
    except InputError:  # the trainer removed it before it had heard
        holds.change(placed, hold.state, hold.reason, version=hold.version, snapshot=hold.snapshot)
        raise
    return number


def promote(run_dir: Location) -> None:
    """End a run's hold, so that its newest model is served.

    The guard accepts the current data as normal and learns new baselines for it. The call waits up to 10
    seconds for a running trainer to publish its model, and otherwise promotes the newest snapshot.

    Args:
        run_dir: The run's folder or URL.

    Raises:
        InputError: The run is not held, or its hold changed during the call.
    """
    holds = Holds(run_dir)
    if not (hold := holds.current()).is_on:
        raise InputError(f"{os.fspath(run_dir)} is not held, so its newest model is served already")
    newest = next(Versions(run_dir).newest_first(), None)
    # A trainer that is running has a newer model than any that is stored.
    if not (newest and newest.summary.get("ended")):
        hold = _changed(holds, hold, PROMOTE, hold.reason)
        deadline = time.monotonic() + _SECONDS_FOR_A_TRAINER
        while holds.current() == hold and time.monotonic() < deadline:
            time.sleep(0.1)
        if holds.current() != hold:
            return
    first = require_snapshot(run_dir).number
    _changed(holds, hold, FOLLOWING, "it was promoted", first=first, is_promoted=True)


def _changed(holds: Holds, hold: Hold, state: str, reason: str, **fields: Any) -> Hold:
    changed = holds.change(hold, state, reason, **fields) or holds.current()
    if changed.state not in (state, FOLLOWING):
        raise InputError(
            f"the hold was changed in the meantime: {changed.reason}. Check it with `inspect` first"
        )
    return changed


def _skipped(stored: Versions, hold: Hold, number: int, skip: bool | int) -> str | dict[str, Any] | None:
    if isinstance(skip, bool):
        is_guards = (hold.state == HELD and not hold.until) or hold.skip == "found"
        return None if not skip else "found" if is_guards else "any"
    if type(skip) is not int or skip <= number:
        raise InputError(f"skip={skip} must be true, false, or a later version than {number}")
    if not (offsets := stored.offsets_of(skip)):
        raise InputError(f"version {skip} has not read from a topic, so there is nothing to skip")
    return offsets
