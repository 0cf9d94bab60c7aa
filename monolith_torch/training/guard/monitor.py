"""The guard's measurements of all labels and features, summed over the workers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from monolith_torch.data.source import Position, Skipped
from monolith_torch.features.batch import Batch
from monolith_torch.kernels.dense.watching import RECORDS
from monolith_torch.metrics.figures import Figures
from monolith_torch.tasks import Tasks
from monolith_torch.training.guard.instruments import PresenceInstrument, Scores, label_instruments
from monolith_torch.training.guard.watch import Alarm, Mark, Watch
from monolith_torch.training.progress.train_progress import advance
from monolith_torch.training.workers import WorkerGroup

_RECENT_RECORDS = 20_000  # for the reported metrics
_MOST_STRETCHES = 10_000


class WorkerStep(NamedTuple):
    """One worker's part of a training step."""

    number: int
    position: Position
    batch: Batch | None
    outputs: torch.Tensor | None


class StepSums(NamedTuple):
    """Several steps, summed over workers.

    `sums` has an array for each label and then one for the features, with a row for each step.
    """

    marks: list[Mark]
    sums: list[np.ndarray]


class Monitor:
    """Every worker makes the same calls, and comes to the same verdicts."""

    def __init__(self, tasks: Tasks, workers: WorkerGroup) -> None:
        self._tasks, self._workers = tasks, workers
        self.labels, self._presence = label_instruments(tasks), PresenceInstrument(tasks)
        self.watches = [Watch(each) for each in (*self.labels, self._presence)]
        self._recent = [np.zeros(each.instrument.width) for each in self.watches]

    @property
    def is_broken(self) -> bool:
        return any(each.is_broken for each in self.watches)

    def tally(self, steps: Sequence[WorkerStep]) -> StepSums:
        sums = [np.zeros((len(steps), each.instrument.width)) for each in self.watches]
        if scores := Scores.of(self._tasks, [(step.batch, step.outputs) for step in steps]):
            for instrument, own in zip(self.labels, sums, strict=False):
                instrument.add(scores, own)
        for step, own in zip(steps, sums[-1], strict=True):
            if step.batch is not None:
                self._presence.add(step.batch, own)
        marks = [Mark(step.number, dict(step.position)) for step in steps]
        if self._workers.size > 1:
            parts, positions = zip(
                *self._workers.gather((sums, [step.position for step in steps])), strict=True
            )
            sums = [np.sum(each, axis=0) for each in zip(*parts, strict=True)]
            for theirs in positions:
                for mark, position in zip(marks, theirs, strict=True):
                    advance(mark.position, position)  # type: ignore[arg-type]
        return StepSums(marks, sums)

    def judge(self, tally: StepSums) -> Alarm | None:
        """The first alarm that these steps raise, with the earliest of the alarms' last good steps."""
        found = [watch.add(sums, tally.marks) for watch, sums in zip(self.watches, tally.sums, strict=True)]
        alarms = [each for each in found if each is not None]
        return min(alarms)._replace(good=min(each.good for each in alarms)) if alarms else None

    def accept(self) -> None:
        """Reset the baselines of the labels, and of the features that are abnormal."""
        if self.is_broken:
            for watch in self.watches[:-1]:
                watch.forget()
            self.watches[-1].forget(self.watches[-1].suspects)

    def take_usual_scores(self, stored: dict[str, Any] | None) -> None:
        """Restore the labels' baselines, except for the label rates, from an earlier `state_dict`."""
        for watch, own in zip(self.watches[:-1], stored["watches"] if stored else (), strict=False):
            watch.take_usual(own, slice(1, None))

    def remember(self, tally: StepSums) -> None:
        """Add the steps to the decaying sums that `figures` and `missing` report."""
        for place, sums in enumerate(tally.sums):
            later = sums[:, RECORDS].sum() - sums[:, RECORDS].cumsum()
            kept = np.exp(-sums[:, RECORDS].sum() / _RECENT_RECORDS)
            self._recent[place] = kept * self._recent[place] + np.exp(-later / _RECENT_RECORDS) @ sums

    def figures(self) -> Figures:
        """The metrics of the latest examples."""
        with np.errstate(all="ignore"):
            shown = {
                each.task.name: each.shown(sums)
                for each, sums in zip(self.labels, self._recent, strict=False)
            }
        return {
            label: {
                name: round(float(value), 6) if np.isfinite(value) else None for name, value in own.items()
            }
            for label, own in shown.items()
        }

    def missing(self) -> dict[str, float]:
        return self._presence.missing(self._recent[-1]) if self._recent[-1][RECORDS] else {}

    def bad_stretches(self, known: Sequence[Skipped]) -> list[Skipped]:
        """The `known` offset ranges of bad data, merged with those found since the last call."""
        found = list(known)
        for watch in self.watches:
            for start, stop in watch.stretches:
                found += [
                    (key, at, stop.position[key])
                    for key, at in start.position.items()
                    if at < stop.position.get(key, 0)
                ]
            watch.stretches.clear()
        return merge_ranges(found)[-_MOST_STRETCHES:]

    def state_dict(self) -> dict[str, Any]:
        recent = [torch.from_numpy(each) for each in self._recent]
        return {"watches": [each.state_dict() for each in self.watches], "recent": recent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if [each.shape for each in state["recent"]] == [each.shape for each in self._recent]:
            self._recent = [each.numpy().copy() for each in state["recent"]]
            for watch, own in zip(self.watches, state["watches"], strict=True):
                watch.load_state_dict(own)


def merge_ranges(stretches: Sequence[Skipped]) -> list[Skipped]:
    whole: list[Skipped] = []
    for key, start, stop in sorted((key, start, stop) for key, start, stop in stretches):
        if whole and whole[-1][0] == key and start <= whole[-1][2]:
            whole[-1] = (key, whole[-1][1], max(stop, whole[-1][2]))
        else:
            whole.append((key, start, stop))
    return whole
