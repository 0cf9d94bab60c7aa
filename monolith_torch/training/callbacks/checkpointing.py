"""When a run is saved and published."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from monolith_torch.data.source import Position, Source
from monolith_torch.features.subclasses import check_storable
from monolith_torch.table.local_store import LocalStore
from monolith_torch.training.callbacks.callback import Callback, Stage
from monolith_torch.training.callbacks.checkpoint_manager import CheckpointManager
from monolith_torch.training.callbacks.online_metrics import OnlineMetrics
from monolith_torch.training.run_state import RunState

if TYPE_CHECKING:
    from monolith_torch.training.trainer import Trainer


class Publishing(Callback):
    """Publishes a delta when a call starts, and whenever one is due."""

    def __init__(self, state: RunState, checkpoints: CheckpointManager) -> None:
        self._state, self._checkpoints = state, checkpoints

    def on_start(self, trainer: "Trainer", stage: Stage) -> None:
        if self._checkpoints.syncs:
            self._checkpoints.sync()

    def is_due(self, step: int) -> bool:
        return self._checkpoints.wants_delta(step)

    def on_due(self, trainer: "Trainer") -> None:
        if self._state.label_check.has_passed:
            self._checkpoints.sync()


class Snapshots(Callback):
    """Takes snapshots, acknowledges their offsets to the stream, and keeps `metrics.json` current."""

    def __init__(self, state: RunState, checkpoints: CheckpointManager, online: OnlineMetrics) -> None:
        self._state, self._checkpoints, self._online = state, checkpoints, online
        self._stream: Source | None = None

    def on_start(self, trainer: "Trainer", stage: Stage) -> None:
        self._stream = stage.stream
        # What cannot be stored is refused now, and not at the first snapshot.
        check_storable(self._state.features.to_json())
        self._state.callbacks.state_dict()
        state, checkpoints = self._state, self._checkpoints
        is_warm = (
            state.progress.earlier and not state.progress.step and not isinstance(state.store, LocalStore)
        )
        # A lost server returns to its last snapshot. Without one, it would lose the old run's rows too.
        if is_warm and not state.workers.on_leader(lambda: checkpoints.folder.is_replacing):
            checkpoints.snapshot(wait=True, always=True)

    def is_due(self, step: int) -> bool:
        return self._checkpoints.wants_snapshot(step)

    def on_due(self, trainer: "Trainer") -> None:
        if not self._state.label_check.has_passed:
            return
        if self._stream is None:
            self._snapshot(wait=False)
            return
        self._online.report()
        self._state.settle()
        self._snapshot(wait=False)
        self._checkpoints.write_metrics(lambda: trainer.metrics)

    def on_end(self, trainer: "Trainer") -> None:
        self._snapshot(wait=True)
        self._checkpoints.write_metrics(lambda: trainer.metrics)

    def _snapshot(self, *, wait: bool) -> None:
        stream = self._stream

        def committed(offsets: Mapping[str, Position]) -> None:
            if stream is not None:
                stream.acknowledge(offsets[stream.fingerprint])

        self._checkpoints.snapshot(wait=wait, ends=wait, then=committed)
