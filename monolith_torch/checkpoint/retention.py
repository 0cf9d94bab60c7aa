"""What is kept of a run's snapshots, and of its deltas. Each policy is applied after a commit."""

from contextlib import suppress

from monolith_torch.checkpoint.manifests import number_of
from monolith_torch.checkpoint.snapshots import DeltaLog, Snapshot, SnapshotLog
from monolith_torch.errors import CorruptFileError


def keep_last_snapshots(log: SnapshotLog, newest: Snapshot, count: int) -> None:
    """Keep the last few, and one that shares no file with the newest: any one file may then be lost.

    So is any that one of them pins: the best epoch's, which a resumed run may have to go back to.
    """
    kept: list[Snapshot] = []
    for name in reversed(log.names()):
        with suppress(CorruptFileError):
            snapshot = log.read(name)
            has_spare = any(other.rows[0] != newest.rows[0] for other in kept)
            is_spare = count > 1 and not has_spare and snapshot.rows[0] != newest.rows[0]
            if len(kept) < count or is_spare:
                kept.append(snapshot)
    steps = {snapshot.summary.get("pinned_step") for snapshot in kept}
    kept += filter(None, (log.of_step(step) for step in steps if step is not None))
    needed = {name for snapshot in kept for name in (snapshot.name, *(file.name for file in snapshot.files))}
    # Higher numbers are those of a trainer that has taken over.
    log.remove(lambda name: name not in needed and number_of(name) <= newest.number)


def keep_from_base(log: DeltaLog, base_number: int) -> None:
    """Keep this base, and all that follows it."""
    log.remove(lambda name: number_of(name) < base_number)
