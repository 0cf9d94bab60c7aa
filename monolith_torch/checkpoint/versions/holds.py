"""Whether a run's servers follow it, or are held at one version. docs/formats.md describes the files.

The trainer and the commands both write here. Each change creates the next numbered file, which only one
writer can do. So of two concurrent changes one wins, and the other writer reads again.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from monolith_torch.checkpoint.manifests import numbered_names
from monolith_torch.errors import CorruptFileError, InputError
from monolith_torch.io import Location, StoragePath

FOLLOWING, HELD, ROLLBACK, PROMOTE = "following", "held", "rollback", "promote"
_FORMAT = 1
_KEPT = 100  # to be read by people, and so that a slow writer does not find its number free again


@dataclass(frozen=True)
class Hold:
    """Unless `state` is "following", servers serve `version`. "rollback" and "promote" await the trainer.

    snapshot   the snapshot that a trainer returns to for that version
    first      nothing with a lower number is served unless it is named
    skip       for a rollback: "found", "any", the offsets up to which to skip, or nothing
    until      how far a trainer that has gone back must read its topics before the hold may lift
    """

    number: int = 0
    state: str = FOLLOWING
    reason: str = ""
    time: str = ""
    version: int | None = None
    snapshot: int | None = None
    first: int = 0
    is_promoted: bool = False
    skip: str | dict[str, Any] | None = None
    until: dict[str, dict[str, int]] = field(default_factory=dict)

    @property
    def is_on(self) -> bool:
        return self.state != FOLLOWING


class Holds:
    def __init__(self, run_dir: Location) -> None:
        self._folder = StoragePath(f"{os.fspath(run_dir).rstrip('/')}/holds")

    def current(self) -> Hold:
        names = numbered_names(self._folder)
        return self._read(int(names[-1])) if names else Hold()

    def change(self, hold: Hold, state: str, reason: str, **fields: Any) -> Hold | None:
        """Write the state after `hold`, keeping its versions. None if another writer was first."""
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        kept = Hold(hold.number + 1, state, reason, now, hold.version, hold.snapshot, hold.first)
        changed = replace(kept, **fields)
        with self._path(changed.number).create(replace=False) as file:
            file.write(json.dumps({"format": _FORMAT, **asdict(changed)}, indent=1).encode())
        with suppress(OSError):
            for name in numbered_names(self._folder)[:-_KEPT]:
                (self._folder / name).remove()
        return changed if self._read(changed.number) == changed else None

    def release(self, first: int, reason: str) -> None:
        """End any hold and serve only versions from `first` on, when a new run has replaced the old."""
        while (hold := self.current()).number and (hold.is_on or hold.first < first):
            self.change(hold, FOLLOWING, reason, first=first, version=None, snapshot=None)

    def _path(self, number: int) -> StoragePath:
        return self._folder / f"{number:010}"

    def _read(self, number: int) -> Hold:
        try:
            fields = json.loads(self._path(number).read_bytes())
            if (found := fields.pop("format")) == _FORMAT:
                return Hold(**fields)
        except (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
            raise CorruptFileError(
                f"{self._path(number)} is damaged, so it is not known whether the run is held: remove it"
            ) from None
        raise InputError(
            f"{self._path(number)} has format {found}, and this version reads {_FORMAT}: upgrade"
        )
