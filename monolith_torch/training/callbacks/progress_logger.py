"""Showing a run as it goes: a progress bar or, with no terminal, log lines; and TensorBoard events."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from tqdm.auto import tqdm

from monolith_torch.checkpoint.run_folder import RunFolder
from monolith_torch.training.callbacks.event_log import EventLog
from monolith_torch.training.metrics import Metrics, Scores

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 1.0
_LOG_SECONDS = 10.0
_RUNNING_EXAMPLES = 20_000


class ProgressLogger:
    """Its running figures are of the leader's latest examples, each scored before it was trained on."""

    def __init__(self, bar: tqdm, board: EventLog | None, labels: Sequence[str], title: str) -> None:
        self._bar, self._board, self._labels, self._title = bar, board, labels, title
        self._running, self._examples = Scores(labels), 0
        self._figures: dict[str, float] = {}
        self._reported = self._logged = time.monotonic()

    @classmethod
    @contextmanager
    def open(
        cls, title: str, total: int | None, labels: Sequence[str], folder: RunFolder | None, progress: bool
    ) -> Iterator["ProgressLogger"]:
        board = None if folder is None else EventLog(folder)
        hidden = None if progress else True
        with tqdm(desc=title, total=total, unit=" examples", unit_scale=True, disable=hidden) as bar:
            yield cls(bar, board, labels, title)

    def skip(self, examples: int) -> None:
        self._bar.update(examples)

    def add(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        self._running.add(logits, labels, weights)

    def advance(self, examples: int, step: int, lag: int | None) -> None:
        self._bar.update(examples)
        self._examples += examples
        if time.monotonic() - self._reported >= _REPORT_SECONDS:
            self.report(step, lag)

    def report(self, step: int, lag: int | None = None) -> None:
        self._reported = now = time.monotonic()
        self._figures |= self.record("train", self._running.metrics(), step)
        figures = self._figures
        if lag is not None:
            figures |= self.record("train", {"": {"lag": lag}}, step)
        shown = ", ".join(
            f"{name} {value:{'.4f' if name != 'lag' else ',.0f'}}" for name, value in figures.items()
        )
        self._bar.set_postfix_str(shown)
        if self._bar.disable and now - self._logged >= _LOG_SECONDS:
            self._logged = now
            logger.info("%s: %s examples, %s", self._title, f"{self._examples:,}", shown)
        if self._running.examples >= _RUNNING_EXAMPLES:
            self._running = Scores(self._labels)

    def record(self, group: str, metrics: Metrics, step: int) -> dict[str, float]:
        """Write the figures that exist to TensorBoard, and return them by name."""
        figures = {
            f"{name}_{label}" if len(metrics) > 1 else name: value
            for label, by_name in metrics.items()
            for name, value in by_name.items()
            if value is not None
        }
        if self._board:
            self._board.add({f"{group}/{name}": value for name, value in figures.items()}, step)
        return figures
