"""The orders in which the command line takes a trainer through its data."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from monolith_torch.data.dataset import Dataset
from monolith_torch.data.kafka_dump import pin_dump
from monolith_torch.data.kafka_topic import Topic
from monolith_torch.data.source import Source
from monolith_torch.durations import Duration, to_seconds
from monolith_torch.errors import InputError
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
) -> None:
    """Train on all but the `holdout`, and score that."""
    if split not in ("time", "random", "none"):
        raise InputError(f"schedule.split={split} must be time, random or none")
    if not 0 <= holdout < 1:
        raise InputError(f"schedule.holdout={holdout} must be at least 0 and below 1")
    if split == "none" or not holdout:
        train, test = data.shuffled(seed) if split == "random" else data.in_time_order(), None
    else:
        train, test = (
            data.split_by_time(1 - holdout) if split == "time" else data.split_randomly(1 - holdout, seed)
        )
    trainer.fit(train.sample_negatives(negative_rate, seed), epochs, shuffle=shuffle)
    if test is not None and not trainer.stopped:
        trainer.evaluate(test)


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
) -> None:
    """Train on the earliest part, the `history`, and replay the rest."""
    earlier, stream = data.sample_negatives(negative_rate, seed).split_by_time(history)
    stream.slices(slices)  # too many are refused before any training
    if not trainer.fit(earlier, epochs, shuffle=shuffle).stopped:
        trainer.replay(stream, slices)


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
    """Batch and online passes in any order. After a dump, its topic goes on at the very next offsets.

    The ledger keeps a note on each pass, so that a resumed run pins the same manifest and repeats nothing.
    """

    trainer: Trainer
    load: Callable[[Any], Dataset]
    connect: Callable[[OnlinePass], Source]
    _dumped: dict[str, Any] = field(default_factory=dict)

    def run(self, passes: Sequence[BatchPass | OnlinePass]) -> bool:
        """False if the trainer was stopped with work left. An endless last pass has none."""
        streams = [each for each in passes if isinstance(each, OnlinePass)]
        topics = {each.topic for each in streams}
        # A mistyped broker or topic is found now, and not after hours of history.
        for online in streams:
            self.connect(online)
        for number, each in enumerate(passes):
            name, is_last = (
                each.topic if isinstance(each, OnlinePass) else each.path,
                number == len(passes) - 1,
            )
            note = self.trainer._state.ledger.notes.setdefault(f"pass {number} {name}", {})
            if isinstance(each, BatchPass):
                self._batch(each, note, topics)
            elif is_last or not note.get("ended"):
                # Connected anew, since history may have settled the features.
                source, start = self.connect(each), self._dumped.get(name)
                self.trainer.fit_online(source, start=start, drain=each.drain, duration=each.duration)
                note["ended"] = not self.trainer.stopped
            if self.trainer.stopped:
                return is_last and isinstance(each, OnlinePass) and each.is_endless
        return True

    def _batch(self, settings: BatchPass, note: dict[str, Any], topics: set[str]) -> None:
        state = self.trainer._state
        ledger = state.ledger
        if "dump" not in note:
            note["dump"] = dump = state.team.on_leader(lambda: _pin(settings.path))
            read = {key for position in ledger.offsets.values() for key in position if position[key]}
            if dump and any(dump["position"].get(key) for key in read):
                logger.warning("%s holds records that this run has trained on already.", settings.path)
        if dump := note["dump"]:
            if topics and dump["topic"] not in topics:
                raise InputError(
                    f"{settings.path} is a dump of the topic {dump['topic']}, not of {min(topics)}"
                )
            self._dumped[dump["topic"]] = dump["position"]
        known = note.get("fingerprint")
        if known and ledger.passes.get(known, 0) >= ledger.visits[known] + settings.epochs:
            # Not even opened: by now its files may have been removed, or joined by others.
            ledger.visits[known] += settings.epochs
        elif not dump:
            self._fit(self.load(settings.path).in_time_order(), settings, note)
        elif (pinned := pin_dump(settings.path, dump["manifest"])) and pinned.files:
            self._fit(self.load(pinned), settings, note)

    def _fit(self, data: Dataset, settings: BatchPass, note: dict[str, Any]) -> None:
        note["fingerprint"] = data.fingerprint
        self.trainer.fit(data, settings.epochs, shuffle=settings.shuffle)


def _pin(path: Any) -> dict[str, Any] | None:
    pinned = pin_dump(path) if isinstance(path, str) else None
    return (
        {"manifest": pinned.number, "topic": pinned.topic, "position": dict(pinned.position)}
        if pinned
        else None
    )
