"""The command line's schedules: the orders in which a trainer goes through its data."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from monolith_torch.data.dataset import Dataset, share_of
from monolith_torch.data.formats.listing import NoFilesError
from monolith_torch.data.kafka.topic import Topic
from monolith_torch.data.kafka_dump import Manifests, pin_dump
from monolith_torch.data.late_labels import JoinTiming, LateLabels
from monolith_torch.data.source import Source
from monolith_torch.durations import Duration, to_seconds
from monolith_torch.errors import InputError
from monolith_torch.training.progress.coverage import Coverage
from monolith_torch.training.progress.holdout import Holdout
from monolith_torch.training.trainer import Trainer

logger = logging.getLogger(__name__)


def batch(
    trainer: Trainer,
    data: Dataset,
    negative_rate: float,
    seed: int,
    *,
    split: str = "time",
    holdout: float = 0.2,
    epochs: int = 1,
    shuffle: bool | None = None,
    validation: float | Dataset = 0,
    patience: int | None = None,
    monitor: str | None = None,
) -> None:
    """Hold out a fraction of the newest rows, train on the others, and evaluate on the holdout.

    A fraction for `validation` is held out too, just before the test rows.
    """
    if split not in ("time", "random", "none"):
        raise InputError(f"schedule.split={split} must be time, random or none")
    if not 0 <= holdout < 1:
        raise InputError(f"schedule.holdout={holdout} must be at least 0 and below 1")
    share = 0 if isinstance(validation, Dataset) else validation
    if not 0 <= share < 1 - holdout or (share and split == "none"):
        raise InputError(
            f"schedule.validation={share} must be a path, or a share of a split that leaves rows to train on"
        )
    state, store = trainer._state, _holdout_of(trainer)
    settings = [split, holdout, seed, *[share] * bool(share)]
    data, coverage = _met(trainer, data), state.progress.coverage
    ordered = data.shuffled(seed) if split == "random" else data.in_time_order()
    # With nothing new, the same rows stay held out, whichever of the old files are named.
    kept = store.held(settings) if len(coverage) == coverage.known else None
    if kept:
        numbers = np.sort(np.concatenate([each.ids for each in coverage.numbers(kept)]))
        is_test = coverage.mask(
            ordered, lambda each: numbers.take(numbers.searchsorted(each), mode="clip") == each
        )
    elif split == "none" or not holdout + share:
        is_test = np.zeros(len(ordered), bool)
    else:
        is_test = _newest_after(coverage, ordered, 1 - holdout - share)
        is_test &= coverage.mask(ordered, lambda each: coverage.times(each) == 0)
        if coverage.inherited:
            is_test[is_test] = ~coverage.inherited(ordered._where(is_test))
    train = state.adopt(ordered._where(~is_test).sample_negatives(negative_rate, seed))
    state.classes.require_in(train)
    # Histories need the rows around them, if those are all there.
    is_whole = bool(kept and state.past) and np.count_nonzero(is_test) == len(kept or ())
    test = kept if kept and not is_whole else state.adopt(ordered._where(is_test))
    with closing(store):
        if not kept:
            store.hold(test, settings)
        if share:
            validation, test = test._cut(round(len(test) * share / (share + holdout)))
            if coverage.known and not validation:
                patience = monitor = None  # no row is new
        options: dict[str, Any] = {
            "shuffle": shuffle,
            "validation": validation or None,
            "patience": patience,
            "monitor": monitor,
        }
        if not _catch_up(trainer, store, negative_rate, seed, epochs, data, **options):
            return
        if not trainer.fit(train, epochs, **options).stopped:
            store.tidy()
            if test:
                trainer.evaluate(store.as_stored(test))


def replay(
    trainer: Trainer,
    data: Dataset,
    negative_rate: float,
    seed: int,
    *,
    history: float = 5 / 7,
    slices: int = 100,
    epochs: int = 1,
    shuffle: bool | None = None,
    label_delay: Duration | None = None,
    window: Duration | None = None,
    emit: str | None = None,
) -> None:
    """Train on older rows and on the first fraction, `history`, of the newest. Then replay the rest."""
    if timing := JoinTiming.of(label_delay, window, emit):
        LateLabels(data.features, timing, seed)  # what does not fit is refused before any training
    data, store, coverage = _met(trainer, data), _holdout_of(trainer), trainer._state.progress.coverage
    ordered = data.sample_negatives(negative_rate, seed).in_time_order()
    is_stream = _newest_after(coverage, ordered, history)
    stream = ordered._where(is_stream)
    if not coverage.known:
        stream.slices(slices)  # too many are refused before any training
    store.hold(None)
    if not _catch_up(trainer, store, negative_rate, seed, epochs, data, shuffle=shuffle):
        return
    if not trainer.fit(ordered._where(~is_stream), epochs, shuffle=shuffle).stopped:
        store.tidy()
        if stream:
            trainer.replay(
                stream, min(slices, len(stream)), label_delay=label_delay, window=window, emit=emit
            )


def _met(trainer: Trainer, data: Dataset) -> Dataset:
    data = trainer._state.viewed(data)
    trainer._state.progress.meet(data, trainer._seed)
    return data


def _newest_after(coverage: Coverage, data: Dataset, fraction: float) -> np.ndarray:
    """A mask of the rows that the run met most recently, without the first `fraction` of them."""
    if not (coverage.known and 0 < fraction < 1):
        data._first_size(fraction)  # a first run has rows on both sides
    mask = coverage.mask(data, lambda numbers: numbers >= coverage.newest)
    skipped = share_of(int(np.count_nonzero(mask)), fraction)
    mask[: skipped if mask.all() else np.searchsorted(mask.cumsum(), skipped, side="right")] = False
    return mask


def _holdout_of(trainer: Trainer) -> Holdout:
    return Holdout(trainer._state, trainer._checkpoints.folder.root if trainer._checkpoints else None)


def _catch_up(
    trainer: Trainer,
    store: Holdout,
    negative_rate: float,
    seed: int,
    epochs: int,
    data: Dataset | None = None,
    **options: Any,
) -> bool:
    """Train on the rows that earlier runs held out, except those in `data`. False if that was stopped."""

    def fit(rows: Dataset) -> bool:
        return not trainer.fit(rows.sample_negatives(negative_rate, seed), epochs, **options).stopped

    return store.train_on_owed(fit, epochs, but=data)


@dataclass(frozen=True, kw_only=True)
class BatchPass:
    """All the files at `path`, with no holdout. None stands for data that has no path."""

    path: Any
    epochs: int = 1
    shuffle: bool | None = None

    def __post_init__(self) -> None:
        if isinstance(self.path, list):
            object.__setattr__(self, "path", tuple(self.path))
        if not isinstance(self.path, str | tuple | None):
            raise InputError(f"a pass's path is text or a list, not {self.path!r}: put it in quotes")
        if type(self.epochs) is not int or self.epochs < 1:
            raise InputError(f"epochs={self.epochs!r} must be a whole number, at least 1")
        _check_flag("shuffle", self.shuffle)


@dataclass(frozen=True, kw_only=True)
class OnlinePass:
    stream: str
    drain: bool = False
    duration: Duration | None = None
    wait: Duration = 0.2

    def __post_init__(self) -> None:
        to_seconds(self.duration or 0, "duration")
        _check_flag("drain", self.drain)

    @property
    def topic(self) -> str:
        return Topic.parse(str(self.stream)).name

    @property
    def is_endless(self) -> bool:
        return not self.drain and self.duration is None


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | None):
        raise InputError(f"{name}={value!r} must be true or false")


def to_pass(settings: Mapping[str, Any], path: Any) -> BatchPass | OnlinePass:
    """`path` is that of a batch pass that names none."""
    try:
        return OnlinePass(**settings) if "stream" in settings else BatchPass(**{"path": path, **settings})
    except TypeError:
        batch_keys, online_keys = (
            ", ".join(f.name for f in fields(each)) for each in (BatchPass, OnlinePass)
        )
        raise InputError(f"a pass has the keys {batch_keys}, or {online_keys}; not {settings}") from None


@dataclass
class Passes:
    """Batch and online passes in any order. After a dump, its topic continues at the next offsets.

    The progress has a note for each pass, so that a resumed run pins the same manifest and repeats nothing.
    Once the run has started on a topic, the finished batch passes before it are not opened again: files added
    to them since may contain that topic's records.
    """

    trainer: Trainer
    load: Callable[[Any], Dataset]
    connect: Callable[[OnlinePass], Source]
    negative_rate: float = 1.0
    seed: int = 0
    _dumped: dict[str, Any] = field(default_factory=dict)

    def run(self, passes: Sequence[BatchPass | OnlinePass]) -> bool:
        """False if the trainer was stopped with work left. An endless last pass has none."""
        progress, store = self.trainer._state.progress, _holdout_of(self.trainer)
        # A mistyped broker or topic is found now, and not after hours of history.
        sources = {each: self.connect(each) for each in passes if isinstance(each, OnlinePass)}
        topics = {each.topic for each in sources}
        begun = {
            each for each in sources if any(progress.offsets.get(sources[each].fingerprint, {}).values())
        }
        store.hold(None)
        if not _catch_up(self.trainer, store, self.negative_rate, self.seed, 1):
            return False
        for number, each in enumerate(passes):
            name = each.topic if isinstance(each, OnlinePass) else each.path
            is_last = number == len(passes) - 1
            note = progress.notes.setdefault(f"pass {number} {name}", {})
            if isinstance(each, BatchPass):
                self._batch(each, note, topics, {later.topic for later in begun if later in passes[number:]})
            elif is_last or not note.get("ended"):
                # Connected anew, since a batch pass may have fitted the features.
                source, start = self.connect(each), self._dumped.get(name)
                self.trainer.fit_online(source, start=start, drain=each.drain, duration=each.duration)
                note["ended"] = not self.trainer.stopped
            if self.trainer.stopped:
                return is_last and isinstance(each, OnlinePass) and each.is_endless
        store.tidy()
        return True

    def _batch(self, settings: BatchPass, note: dict[str, Any], topics: set[str], begun: set[str]) -> None:
        """Run one batch pass. `begun` are the later topics that the run has already read from."""
        state = self.trainer._state
        progress, known = state.progress, note.get("fingerprint")
        is_done = known and progress.passes.get(known, 0) >= progress.visits[known] + settings.epochs
        if "dump" not in note or (not begun and (is_done or not known)):
            dump = state.workers.on_leader(lambda: _pin(settings.path)) or note.get("dump")
            if dump and dump["topic"] in begun:
                logger.info("%s is passed over: the run reads its records from the topic.", settings.path)
                return
            note["dump"] = dump
        if dump := note["dump"]:
            if topics and dump["topic"] not in topics:
                raise InputError(
                    f"{settings.path} is a dump of the topic {dump['topic']}, not of {min(topics)}"
                )
            self._dumped[dump["topic"]] = dump["position"]
        if is_done and begun:
            logger.info("The run has gone on from %s to a topic, and does not open it again.", settings.path)
        else:
            try:
                self._fit(settings, note)
                return
            except NoFilesError as error:
                if not is_done:
                    raise
                logger.warning("%s. The run has made this pass, and goes on.", error)
        progress.visits[note["fingerprint"]] += settings.epochs
        progress.coverage.ask_unopened(note.get("rows", ()), settings.epochs)

    def _fit(self, settings: BatchPass, note: dict[str, Any]) -> None:
        dump = note["dump"]
        if not dump or not Manifests(settings.path).latest():
            data = self.load(settings.path).sample_negatives(self.negative_rate, self.seed).in_time_order()
        elif (pinned := pin_dump(settings.path, dump["manifest"])) and pinned.files:
            data = self.load(pinned).sample_negatives(self.negative_rate, self.seed)
        else:
            return
        data = _met(self.trainer, data)
        note["fingerprint"] = data.fingerprint
        note["rows"] = self.trainer._state.progress.coverage.spans_of(data)
        self.trainer.fit(data, settings.epochs, shuffle=settings.shuffle)


def _pin(path: Any) -> dict[str, Any] | None:
    pinned = pin_dump(path) if isinstance(path, str) else None
    return (
        {"manifest": pinned.number, "topic": pinned.topic, "position": dict(pinned.position)}
        if pinned
        else None
    )
