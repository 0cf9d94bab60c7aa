"""What is kept of a run's snapshots, and of its deltas. Each policy is applied after a commit."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from monolith_torch.checkpoint.manifests import number_of
from monolith_torch.checkpoint.snapshots import DeltaLog, Snapshot, SnapshotLog
from monolith_torch.checkpoint.versions.holds import Hold
from monolith_torch.errors import CorruptFileError

_PERIODS = (600, 3600, 86_400)  # in seconds
_PAST_PERIODS = 2  # of each length


def thin_snapshots(log: SnapshotLog, newest: Snapshot, count: int, hold: Hold) -> None:
    """Keep the last `count` snapshots and, if `count` is above 1, a few older ones spaced by age.

    With a `count` above 1, one kept snapshot shares no file with the newest, so that losing any one file is
    survivable. Also kept are the last good snapshot of a hold, the one that a batch run resumed from, and the
    best epoch's.
    """
    stored: list[Snapshot] = []
    for name in reversed(log.names()):
        with suppress(CorruptFileError):
            stored.append(log.read(name))
    kept = stored[:count]
    if count > 1:
        kept += [each for each in stored if each.rows[0] != newest.rows[0]][:1]
    steps = {snapshot.summary.get("pinned_step") for snapshot in kept}
    kept += filter(None, (log.of_step(step) for step in steps if step is not None))
    kept += [
        each
        for each in stored
        if each.number in (hold.version, hold.snapshot, newest.summary.get("resumed_from"))
    ]
    if count > 1:
        kept += _thinned([each for each in stored if not each.summary.get("held")], newest)
    needed = {name for snapshot in kept for name in (snapshot.name, *(file.name for file in snapshot.files))}
    # Higher numbers are those of a trainer that has taken over.
    log.remove(lambda name: name not in needed and number_of(name) <= newest.number)


def keep_from_base(log: DeltaLog, base_number: int) -> None:
    """Keep this base, and all that follows it."""
    log.remove(lambda name: number_of(name) < base_number)


def _thinned(stored: Sequence[Snapshot], newest: Snapshot) -> Iterator[Snapshot]:
    """One snapshot from each of the latest periods that have any."""
    began = newest.summary.get("began", 0.0)
    for period in _PERIODS:
        by_period: dict[float, list[Snapshot]] = {}
        for each in stored:
            by_period.setdefault((each.time - began) // period, []).append(each)
        for own in list(by_period.values())[: 1 + _PAST_PERIODS]:
            # A full one needs no other's files.
            yield next((each for each in own if each.summary.get("ended") or each.summary["full"]), own[0])
