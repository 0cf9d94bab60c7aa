"""A CUSUM test of one instrument's metrics against their own recent baseline."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from monolith_torch.data.source import Position
from monolith_torch.kernels.dense import watching
from monolith_torch.kernels.dense.watching import ALARM, COUNT, EVIDENCE, LEAST_READINGS, RECORDS, USUAL
from monolith_torch.training.guard.instruments import Instrument

_PAST_READINGS = 256


class Mark(NamedTuple):
    """A boundary between two steps, and the stream's position there."""

    step: int
    position: Position


class Alarm(NamedTuple):
    """`good` is the last step before the trouble began, and `place` indexes the step that raised it."""

    place: int
    good: int
    reason: str


class Watch:
    """Sums steps into readings, each with enough examples to judge, and tests each reading.

    `stretches` are the runs of bad readings, without the first and last of each, which may be partly good.
    """

    def __init__(self, instrument: Instrument) -> None:
        self.instrument = instrument
        self.stretches: list[tuple[Mark, Mark]] = []
        self._run: Mark | None = None  # the end of the first in a run of bad readings
        self.forget()

    @property
    def is_ready(self) -> bool:
        return bool(self._state[COUNT].max(initial=0) >= LEAST_READINGS)

    @property
    def suspects(self) -> list[int]:
        return np.flatnonzero(self._state[EVIDENCE]).tolist()

    def take_usual(self, stored: dict[str, Any], figures: slice) -> None:
        self._state[:EVIDENCE, figures] = stored["state"].numpy()[:EVIDENCE, figures]
        # A figure with too few readings is not judged, so its evidence would never fall. It is dropped if
        # another figure shows the break, and so can tell when that is over.
        is_young = self._state[COUNT] < LEAST_READINGS
        if self._state[EVIDENCE, ~is_young].any():
            self._state[EVIDENCE, is_young] = 0

    def forget(self, figures: Sequence[int] | None = None) -> None:
        """Reset the baseline of these metrics, or of all, so that whatever comes next counts as normal."""
        if figures is None:
            self._state = np.zeros((4, len(self.instrument.names)))
            self._past = np.zeros(self.instrument.width)
            self._open, self.is_broken, self._run = np.zeros(self.instrument.width), False, None
            self._began, self._good = Mark(0, {}), [0, 0]
        else:
            self._state[:, figures] = 0
            self.is_broken &= bool(self.suspects)

    def begin(self, mark: Mark, *, afresh: bool = False) -> None:
        """Continue from `mark`. With `afresh`, everything before it counts as good."""
        if afresh:
            self._state[EVIDENCE], self._open, self.is_broken = 0, 0 * self._open, False
        if not self.suspects:
            self._began, self._run, self._good = mark, None, [mark.step] * 2

    def add(self, sums: np.ndarray, marks: Sequence[Mark]) -> Alarm | None:
        """Add each step's sums, with the mark after it. Returns the first new alarm among them."""
        size, ends, records = self.instrument.reading_size(self._past), [], self._open[RECORDS]
        for place, more in enumerate(sums[:, RECORDS].tolist()):
            if (records := records + more) >= size:
                ends.append(place + 1)
                records = 0
        if not ends:
            self._open += sums.sum(axis=0)
            return None
        readings = np.add.reduceat(sums[: ends[-1]], [0, *ends[:-1]])
        readings[0] += self._open
        self._open, usual = sums[ends[-1] :].sum(axis=0), self._state[USUAL].copy()
        with np.errstate(all="ignore"):
            values, noises = self.instrument.figures(readings, self._past)
        beyond, evidence = np.empty_like(values), np.empty_like(values)
        limits = np.array(self.instrument.directions, float), self.instrument.tolerances(usual)
        watching.judge(values, noises, *limits, self._state, self.is_broken, beyond, evidence)
        alarm, are_calm = None, evidence.max(axis=1) == 0
        for at, (end, most, is_bad) in enumerate(
            zip(ends, evidence.max(axis=1).tolist(), (beyond.max(axis=1) > 0).tolist(), strict=True)
        ):
            if most >= ALARM and not self.is_broken and alarm is None:
                figure = int(evidence[at].argmax())
                reason = self.instrument.in_words(figure, values[at, figure], self._state[USUAL, figure])
                alarm = Alarm(end - 1, self._good[0], reason)
            self._note(marks[end - 1], most, is_bad)
        kept = (1 - 1 / _PAST_READINGS) ** np.count_nonzero(are_calm)
        self._past = kept * self._past + are_calm @ readings
        return alarm

    def state_dict(self) -> dict[str, Any]:
        arrays = {"state": self._state, "past": self._past, "open": self._open}
        places = [self._good, self._began, self._run] if self.suspects else None  # or `begin` gives them
        plain = {"places": places, "is_broken": self.is_broken}
        return {name: torch.from_numpy(each.copy()) for name, each in arrays.items()} | plain

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["state"].shape == self._state.shape and state["past"].shape == self._past.shape:
            self._state, self._past, self._open = (
                state[name].numpy().copy() for name in ("state", "past", "open")
            )
            self.is_broken = state["is_broken"]
            if places := state["places"]:
                self._good, began, run = places
                self._began, self._run = Mark(*began), run and Mark(*run)

    def _note(self, mark: Mark, evidence: float, is_bad: bool) -> None:
        self.is_broken = evidence >= ALARM or (self.is_broken and evidence > 0)
        if not evidence:  # the last calm reading may end with bad examples, so it is not trusted
            self._good = [self._good[1], mark.step]
        if is_bad and self.is_broken and self._run is not None and self._run.step < self._began.step:
            self.stretches.append((self._run, self._began))
            self._run = self._began
        self._run = (self._run or mark) if is_bad else None
        self._began = mark
