"""What a run has trained on. A resumed program makes the same calls again, and this skips what is done."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import KW_ONLY, InitVar, asdict, dataclass, field
from typing import Any

import numpy as np

from monolith_torch.data.chunking import read_spans
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.source import Position, Source
from monolith_torch.errors import InputError
from monolith_torch.training.progress import earlier_runs, unrecorded
from monolith_torch.training.progress.coverage import Coverage
from monolith_torch.training.workers import WorkerGroup

Offsets = dict[str, dict[str, int]]  # by stream, then by partition

_SAMPLED_ROW = 64
SKIPPED = "skipped"  # the note with the offset ranges that a rollback has skipped
_INTERRUPTED = (
    "the run was stopped partway through other data. Give it that data again, or set resume=model to keep "
    "the model and read from the start"
)


@dataclass
class TrainProgress:
    """Sources are known by their fingerprints, and the rows of data sets by `coverage`.

    passes      how many passes over each data set, or replays of it, have ended
    places      the position in the pass that has not
    offsets     the position in each stream
    notes       plain values that a resumed run must not work out anew
    """

    step: int = 0
    examples: int = 0
    seconds: float = 0.0
    passes: dict[str, int] = field(default_factory=dict)
    places: dict[str, dict[str, int]] = field(default_factory=dict)
    offsets: Offsets = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    workers: InitVar[WorkerGroup]

    def __post_init__(self, workers: WorkerGroup) -> None:
        self._workers = workers
        self.visits: Counter[str] = Counter()  # the passes that this process has made or skipped
        if "coverage" not in self.notes and (self.passes or self.places):
            self.notes["unrecorded"] = copy.deepcopy({"passes": self.passes, "places": self.places})
        self.coverage = Coverage(workers, self.notes.pop("coverage", None))
        self.earlier = earlier_runs.EarlierRuns(self.notes.get(earlier_runs.NOTE, ()), workers)
        self.coverage.inherited = self.earlier.trained_on if self.earlier else None
        self._was_interrupted = bool(self.places) and not self._unrecorded["places"]
        self._open: Dataset | None = None  # the rows of the pass under way
        self._settled: dict[str, int] = {}  # the position in them up to which the coverage is current
        self._are_known = np.empty(0, bool)  # whether a sample of them has been trained on before
        self._began = 0  # the run's examples before them
        self._is_in_doubt = "unrecorded" in self.notes and not len(self.coverage)
        self.storing: Future[None] | None = None  # of a file that the notes name

    def count_step(self, examples: int) -> None:
        self.step, self.examples = self.step + 1, self.examples + examples
        if self.storing and self.storing.done():
            self.storing.result()  # a failure need not wait for the next snapshot

    def is_repeating(self, examples: int) -> bool:
        """Whether most rows of the last step had been trained on before. Approximate with several workers."""
        if self._open is None:
            return False
        stop = self.examples - self._began
        sample = self._are_known[(stop - examples) // _SAMPLED_ROW : (stop - 1) // _SAMPLED_ROW + 1]
        return bool(2 * np.count_nonzero(sample) > len(sample))

    def meet(self, data: Dataset, seed: int) -> None:
        """Register the rows of `data`, before any pass over it or over a part of it."""
        if self._is_in_doubt and not len(self.coverage):
            unrecorded.recover(self.coverage, data, self._unrecorded["passes"], seed)
            self._is_in_doubt = not len(self.coverage)
        if self._was_interrupted and not self.coverage.has_met(data):
            raise InputError(_INTERRUPTED)
        self._was_interrupted = False
        self.coverage.meet(data, by_partition(self.offsets))

    @contextmanager
    def passing(self, data: Dataset, order: Callable[[], Dataset], clock: float) -> Iterator[Dataset | None]:
        """Request a pass, and yield the rows that still need it, in `order`, or None if none does."""
        coverage = self.coverage
        coverage.ask(data)
        try:
            if (rest := self._due(data, order, clock)) is not None:
                self._open, self._settled, self._began = rest, {}, self.examples
                self._are_known = coverage.mask(rest, lambda each: coverage.times(each) > 0)[
                    ::_SAMPLED_ROW
                ].copy()
            self.places.clear()
            yield rest
        except BaseException:
            self._settle()
            coverage.ask(data, -1)
            raise
        else:
            if rest is not None:
                coverage.settle(rest)
                coverage.mark()
            self.places.clear()
            self.end_pass(data.fingerprint)
        finally:
            self._open = None

    def waive(self, data: Dataset, passes: int) -> None:
        """Count these passes as done, so that a run that stopped early does not make them on resume."""
        self.coverage.ask(data, passes)
        self.coverage.settle(data)
        for _ in range(passes):
            self.end_pass(data.fingerprint)

    def end_pass(self, fingerprint: str) -> None:
        self.visits[fingerprint] += 1
        self.passes[fingerprint] = max(self.visits[fingerprint], self.passes.get(fingerprint, 0))

    def position_in(self, source: Source) -> dict[str, int]:
        """The position to read from, which the caller advances."""
        return (self.offsets if source.rows is None else self.places).setdefault(source.fingerprint, {})

    def share(self) -> None:
        """Merge the positions of all workers. All call this at the same step boundary."""
        if self.storing:
            self.storing.result()
        self._share(self.places, self.offsets)
        self._settle()
        self.coverage.mark()

    def share_offsets(self) -> None:
        """As `share`, for streams alone."""
        self._share(self.offsets)

    def _share(self, *positions: dict[str, dict[str, int]]) -> None:
        for other in self._workers.gather(positions):
            for own, theirs in zip(positions, other, strict=True):
                for fingerprint, position in theirs.items():
                    advance(own.setdefault(fingerprint, {}), position)

    def without_places(self) -> "TrainProgress":
        return TrainProgress(self.step, self.examples, self.seconds, workers=self._workers)

    def state_dict(self) -> dict[str, Any]:
        state = asdict(self)
        state["notes"]["coverage"] = self.coverage.state_dict()
        return state

    @property
    def _unrecorded(self) -> dict[str, Any]:
        """The passes and positions of a run that was saved without a `Coverage`."""
        return self.notes.get("unrecorded", {"passes": {}, "places": {}})

    def _due(self, data: Dataset, order: Callable[[], Dataset], clock: float) -> Dataset | None:
        coverage, earlier = self.coverage, self._unrecorded
        if self.visits[data.fingerprint] < earlier["passes"].get(data.fingerprint, 0):
            self._is_in_doubt = False
            coverage.settle(data)
        if not (due := coverage.mask(data, coverage.is_due)).all():
            coverage.settle(data, skipped=True)
        if not due.any():
            return None
        ordered = order()
        if earlier["places"]:
            if (position := earlier["places"].get(ordered.fingerprint)) is None:
                raise InputError(_INTERRUPTED)
            coverage.settle(ordered, read_spans(ordered.windows(), len(ordered), position, {}))
        elif self._is_in_doubt:
            unrecorded.check_is_new(data, clock)
        is_whole = due.all() and not earlier["places"]
        earlier["places"], self._is_in_doubt = {}, False
        return ordered if is_whole else ordered._where(coverage.mask(ordered, coverage.is_due))

    def _settle(self) -> None:
        if (data := self._open) is not None:
            position = dict(self.position_in(data))
            self.coverage.settle(data, read_spans(data.windows(), len(data), position, self._settled))
            self._settled = position


def by_partition(offsets: Offsets) -> dict[str, int]:
    return {key: at for each in offsets.values() for key, at in each.items()}


def advance(position: dict[str, int], other: Position) -> None:
    position.update({key: max(value, position.get(key, value)) for key, value in other.items()})
