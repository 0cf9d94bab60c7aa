"""Removing the rows that have not been used for `expire_after`, in event time."""

import math
from typing import TYPE_CHECKING

from monolith_torch.training.callbacks.callback import Callback, Step
from monolith_torch.training.clock import NO_TIME
from monolith_torch.training.run_state import RunState

if TYPE_CHECKING:
    from monolith_torch.training.trainer import Trainer


class Expiry(Callback):
    def __init__(self, state: RunState) -> None:
        self._state = state

    def on_step(self, trainer: "Trainer", step: Step) -> None:
        self._sweep(self._state.clock.stale)

    def on_end(self, trainer: "Trainer") -> None:
        if not trainer.stopped:
            self._sweep(list(self._state.clock.lifetimes))

    def _sweep(self, tables: list[str]) -> None:
        state = self._state
        if tables and state.clock.now != NO_TIME:
            state.workers.wait_for_all()  # until every worker has pushed
            times = {table: math.floor(1000 * state.clock.sweep_time(table)) for table in tables}
            state.workers.on_leader(lambda: [state.store.expire([table], times[table]) for table in tables])
