"""The `online` and `passes` schedules: a sequence of passes over files and topics."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from monolith_torch.data.dataset import Dataset
from monolith_torch.data.formats.listing import NoFilesError
from monolith_torch.data.kafka.topic import Topic
from monolith_torch.data.kafka_dump import Manifests, pin_dump
from monolith_torch.data.source import Source
from monolith_torch.durations import Duration, to_seconds
from monolith_torch.errors import InputError
from monolith_torch.training.schedules.run_rows import catch_up, holdout_of, register_rows
from monolith_torch.training.trainer import Trainer

logger = logging.getLogger(__name__)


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
        progress, store = self.trainer._state.progress, holdout_of(self.trainer)
        # A mistyped broker or topic is found now, and not after hours of history.
        sources = {each: self.connect(each) for each in passes if isinstance(each, OnlinePass)}
        topics = {each.topic for each in sources}
        begun = {
            each for each in sources if any(progress.offsets.get(sources[each].fingerprint, {}).values())
        }
        store.hold(None)
        if not catch_up(self.trainer, store, self.negative_rate, self.seed, 1):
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
                logger.info("%s is skipped: the run reads its records from the topic.", settings.path)
                return
            note["dump"] = dump
        if dump := note["dump"]:
            if topics and dump["topic"] not in topics:
                raise InputError(
                    f"{settings.path} is a dump of the topic {dump['topic']}, not of {min(topics)}"
                )
            self._dumped[dump["topic"]] = dump["position"]
        if is_done and begun:
            logger.info(
                "The run has moved on from %s to a topic, and does not read those files again.", settings.path
            )
        else:
            try:
                self._fit(settings, note)
                return
            except NoFilesError as error:
                if not is_done:
                    raise
                logger.warning("%s. The run has already finished this pass, and continues.", error)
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
        data = register_rows(self.trainer, data)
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
