"""The trainer's Prometheus metrics."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

from monolith_torch.data.source import Source
from monolith_torch.monitoring import JobMetric, check_port, exporting
from monolith_torch.training.callbacks.callback import Callback, Stage
from monolith_torch.training.clock import NO_TIME
from monolith_torch.training.guard.guard import Guard
from monolith_torch.training.run_state import RunState

if TYPE_CHECKING:
    from monolith_torch.training.trainer import Trainer


class Prometheus(Callback):
    """Serves `/metrics` from the leader during each training call."""

    def __init__(self, state: RunState, guard: Guard | None, host: str, port: int | None) -> None:
        check_port(port)
        self._state, self._guard, self._host, self._port = state, guard, host, port
        self._stack = ExitStack()
        self._stream: Source | None = None

    def on_start(self, trainer: "Trainer", stage: Stage) -> None:
        def listen() -> None:
            self._stack.enter_context(exporting("train", self._metrics, self._host, self._port))

        self._stream = stage.stream
        if self._port is not None:
            self._state.workers.on_leader(listen)

    def teardown(self, trainer: "Trainer") -> None:
        self._stack.close()

    def _metrics(self) -> Iterator[JobMetric]:
        state = self._state
        yield JobMetric("examples_total", "Examples that the run has trained on.", state.progress.examples)
        yield JobMetric("steps_total", "Training steps that the run has taken.", state.progress.step)
        now = math.nan if state.clock.now == NO_TIME else state.clock.now
        yield JobMetric("event_time_seconds", "The median time of the latest examples.", now)
        if self._stream is not None:
            yield JobMetric("lag_records", "Unread records of the topic.", state.lag)
            yield JobMetric(
                "malformed_total",
                "Malformed records that the first worker skipped.",
                getattr(self._stream, "malformed", 0),
            )
        if self._guard is None:
            return
        hold, monitor = self._guard.keeper.hold, self._guard.monitor
        yield JobMetric("snapshot_time_seconds", "When the last snapshot was committed.", state.saved_at)
        yield JobMetric("held", "Whether the servers are held at an earlier version.", hold.is_on)
        yield JobMetric(
            "held_version",
            "The version at which the servers are held.",
            hold.version or 0 if hold.is_on else math.nan,
        )
        yield JobMetric(
            "alarms_total", "The holds that the guard has placed in this process.", self._guard.alarms
        )
        if monitor is not None:
            yield JobMetric(
                "data_broken", "Whether the guard currently finds the data abnormal.", monitor.is_broken
            )
            figures = monitor.figures()
            for name in dict.fromkeys(name for own in figures.values() for name in own):
                by_label = {
                    label: value for label, own in figures.items() if (value := own.get(name)) is not None
                }
                yield JobMetric(
                    name,
                    "This metric on the latest examples, each scored before it was trained on.",
                    by_label,
                    "label",
                )
            yield JobMetric(
                "missing_share",
                "The fraction of the latest examples that lack the feature.",
                monitor.missing(),
                "feature",
            )
