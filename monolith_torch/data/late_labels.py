"""Simulating label delay: a data set's examples as `join` would emit them if actions arrived late."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from monolith_torch.data.blocks import BLOCK_ROWS
from monolith_torch.data.chunking import end_to_end, full_chunks
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.sampling import draws
from monolith_torch.data.source import BatchSize, Chunk, Position, Share
from monolith_torch.durations import Duration, to_seconds
from monolith_torch.errors import InputError
from monolith_torch.features import Features, Label
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.revisions import HASHES, REVISIONS, Revisions, are_sampled, check_emit
from monolith_torch.features.columns.values import LABEL_DELAY, NEGATIVE_RATE
from monolith_torch.features.labels import encode_labels
from monolith_torch.features.past.statistics import amount_name
from monolith_torch.features.pipeline import WEIGHT

_SPLIT_ROWS = 256  # workers alternate in runs of this many rows, so they advance through time together

_Timed = tuple[pa.Table, np.ndarray]


@dataclass(frozen=True)
class JoinTiming:
    """An action comes up to `label_delay` after its request. `window` and `emit` are those of `join`."""

    label_delay: float
    window: float
    emit: str

    @classmethod
    def of(
        cls, label_delay: Duration | None, window: Duration | None, emit: str | None
    ) -> "JoinTiming | None":
        if label_delay is None:
            if window is not None or emit is not None:
                raise InputError("a replay's window and emit need a label_delay, such as 30m")
            return None
        delay = to_seconds(label_delay, "label_delay")
        timing = cls(
            delay, max(delay, 3600) if window is None else to_seconds(window, "window"), emit or "window"
        )
        check_emit(timing.emit)
        if timing.window < delay or not timing.window:
            raise InputError(
                f"window={window} must be above 0, and at least as long as label_delay={label_delay}"
            )
        return timing


@dataclass(frozen=True)
class GeneratedSource:
    """A `Source` whose examples are produced as they are read, like those of a topic."""

    features: Features
    rows: int | None
    fingerprint: str
    read: Callable[[BatchSize, Position, Share], Iterator[Chunk]]

    def acknowledge(self, position: Position) -> None:
        """Do nothing, since there is no broker to notify."""


class LateLabels:
    """Takes a data set's slices in time order, each once. One window's examples are held in memory."""

    def __init__(self, features: Features, timing: JoinTiming, seed: int) -> None:
        if features.timestamp is None:
            raise InputError("label_delay needs data with a timestamp")
        self._features, self._timing, self._seed = features, timing, seed
        self._waiting: list[_Timed] = []
        self._rows = 0

    def during(self, part: Dataset, following: Dataset | None) -> GeneratedSource:
        """Return the examples emitted between the start of `part` and that of `following`, or the end."""
        until = math.inf if following is None else self._times(next(following.read(1)).examples)[0]

        def read(batch_size: BatchSize, position: Position, share: Share) -> Iterator[Chunk]:
            tables = self._leaving(part, until)
            pieces = (
                each.slice(at, _SPLIT_ROWS) for each in tables for at in range(0, len(each), _SPLIT_ROWS)
            )
            named = itertools.islice(enumerate(pieces), share.index, None, share.count)
            splits = ((str(n), done := position.get(str(n), 0), each.slice(done)) for n, each in named)
            return full_chunks(splits, batch_size)

        return GeneratedSource(self._features, None, f"late labels of {part.fingerprint}", read)

    def _leaving(self, part: Dataset, until: float) -> Iterator[pa.Table]:
        for chunk in part.read(BLOCK_ROWS):
            if REVISIONS in chunk.examples.column_names:
                raise InputError(f"{part.name} is from `join emit=early`, so its labels are already delayed")
            if len(times := self._times(chunk.examples)):
                self._waiting += map(_in_order, self._joined(chunk.examples, times))
                yield from self._due(times[-1])
        yield from self._due(until)

    def _due(self, now: float) -> Iterator[pa.Table]:
        cuts = [(table, times, times.searchsorted(now, side="right")) for table, times in self._waiting]
        self._waiting = [(table.slice(cut), times[cut:]) for table, times, cut in cuts if cut < len(times)]
        if due := [(table.slice(0, cut), times[:cut]) for table, times, cut in cuts if cut]:
            tables, times = zip(*due, strict=True)
            yield _in_order((end_to_end(list(tables)), np.concatenate(times)))[0]

    def _joined(self, examples: pa.Table, times: np.ndarray) -> list[_Timed]:
        """Return the examples that the joiner would emit for these rows, with their emission times."""
        features, timing, size = self._features, self._timing, len(examples)
        numbers, self._rows = self._rows + np.arange(size), self._rows + size
        if timing.emit == "window":
            return [(_with(examples, {LABEL_DELAY: np.full(size, timing.window)}), times + timing.window)]
        labels, rates = features.label_specs, examples[NEGATIVE_RATE].to_numpy()
        unknown = {name: np.repeat(target, size) for name, target in _without_actions(labels).items()}
        filled = {label.column for label in labels}
        amounts = {
            amount_name(name): examples[amount_name(name)].to_numpy() * (name not in filled)
            for name in features.amounts
        }
        if features.weight:
            amounts[WEIGHT] = examples[WEIGHT].to_numpy() * (features.weight not in filled)
        before, after = (
            _columns(each, size) for each in (unknown, {n: examples[n].to_numpy() for n in unknown})
        )
        changes = ((before != after) & ~(np.isnan(before) & np.isnan(after))).any(axis=1)
        is_positive = (after[:, [label.is_binary for label in labels]] == 1).any(axis=1)
        # Sampling has kept the negatives that are here, so their hashes must say so.
        hashes = np.floor(draws(numbers, self._seed) * np.where(is_positive, 1, rates.astype(np.float64)))
        delays = timing.label_delay * draws(~numbers, self._seed) / HASHES

        def revised(number: int, delays: np.ndarray) -> dict[str, np.ndarray | pa.Array]:
            windows, sums = (
                np.full(size, timing.window),
                _columns(amounts if features.weight else amounts | {WEIGHT: np.ones(size)}, size),
            )
            revisions = Revisions(hashes, np.full(size, number), windows, before, sums)
            return {LABEL_DELAY: delays, REVISIONS: revisions.to_arrow()}

        firsts, is_kept = (
            _with(examples, unknown | amounts | revised(0, 0 * delays)),
            are_sampled(hashes, rates),
        )
        lasts = _with(examples, revised(1, delays))
        return [(firsts.filter(is_kept), times[is_kept]), (lasts.filter(changes), (times + delays)[changes])]

    def _times(self, examples: pa.Table) -> np.ndarray:
        return examples[self._features.timestamp].to_numpy()


def _without_actions(labels: tuple[Label, ...]) -> dict[str, np.ndarray]:
    """Return the targets of a request that has had no action."""
    raw = {label.column: pa.array([None if label.classes else 0], pa.float64()) for label in labels}
    return encode_labels(labels, RawColumns(pa.table(raw)))


def _columns(named: dict[str, np.ndarray], size: int) -> np.ndarray:
    return np.reshape(list(named.values()), (len(named), size)).T


def _with(examples: pa.Table, columns: dict) -> pa.Table:
    return pa.table(dict(zip(examples.column_names, examples.columns, strict=True)) | columns)


def _in_order(timed: _Timed) -> _Timed:
    order = timed[1].argsort(kind="stable")
    return timed[0].take(order), timed[1][order]
