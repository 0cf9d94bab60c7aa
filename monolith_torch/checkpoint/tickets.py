"""Tickets, the fencing tokens of a run: they number its versions, and stop all trainers but one.

No snapshot or delta is committed before its number has been taken, by creating a file that only one trainer
can create. So no number is used twice, and a trainer that finds another's ticket after its own stops. All
that it may still write or remove has a lower number than the other's files. No clock is involved, and a
trainer that is killed leaves nothing to wait for.
"""

import json
import threading
import uuid
from contextlib import suppress
from typing import Any

from monolith_torch.checkpoint.manifests import numbered_names
from monolith_torch.checkpoint.snapshots import DeltaLog, snapshot_log
from monolith_torch.errors import TakenOverError
from monolith_torch.io import StoragePath


class Tickets:
    """Create it before loading the run: any other trainer's write after that moment is detected.

    `was_saved` is whether the run has ever had a snapshot, or None if no ticket records that.
    """

    def __init__(self, run_dir: str) -> None:
        self._root = StoragePath(run_dir)
        self._folder, self._token = self._root / "tickets", uuid.uuid4().hex
        self._found = number, ticket = self._newest()
        saved = snapshot_log(run_dir).last_number()
        self.was_saved: bool | None = True if saved else ticket.get("saved")
        self.issued = self.taken = max(number, saved, DeltaLog(run_dir).last_number())
        self._lock = threading.RLock()
        self.loss: TakenOverError | None = None

    def issue(self) -> int:
        """The next number. This does not wait for the file system: `take` it before it is committed."""
        self.issued += 1
        return self.issued

    def take(self, number: int) -> None:
        """Take all tickets up to `number`, or raise if the folder has become another trainer's."""
        with self._lock:
            if number <= self.taken:
                self.check()
            while self.taken < number:
                self.raise_if_lost()
                content = json.dumps({"token": self._token, "saved": bool(self.was_saved)}).encode()
                # Not `claim`: a trainer that has taken over may have removed the ticket again.
                with (self._folder / f"{self.taken + 1:010}").create(replace=False) as file:
                    file.write(content)
                self.check()
                self.taken += 1

    def note_snapshot(self) -> None:
        """Take one more ticket after a snapshot, which fences any trainer that loaded an earlier one."""
        with self._lock:
            self.was_saved = True
            self.take(self.taken + 1)

    def check(self) -> None:
        """Raise if another trainer has taken a ticket."""
        with self._lock:
            number, ticket = newest = self._newest(tidy=True)
        if number and newest != self._found and ticket.get("token") != self._token:
            self.loss = TakenOverError(
                f"another trainer has written to {self._root}, so this one has stopped writing there: "
                "resume from the other trainer's snapshot, or name another folder"
            )
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        if self.loss:
            raise self.loss

    def _newest(self, tidy: bool = False) -> tuple[int, dict[str, Any]]:
        """Only the newest ticket counts, so `tidy` removes those before it."""
        names = numbered_names(self._folder)
        if not names:
            return 0, {}
        ticket = {}
        with suppress(FileNotFoundError, ValueError):
            ticket = json.loads((self._folder / names[-1]).read_bytes())
        if tidy:
            for name in names[:-1]:
                with suppress(OSError):
                    (self._folder / name).remove()
        return int(names[-1]), ticket
