"""The `schedule` section."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from monolith_torch.cli.sections.data import DataConfig
from monolith_torch.cli.settings import checked, given
from monolith_torch.errors import InputError

if TYPE_CHECKING:
    from monolith_torch.data import Dataset
    from monolith_torch.data.source import Source
    from monolith_torch.features import Features
    from monolith_torch.training.schedules import BatchPass, OnlinePass
    from monolith_torch.training.trainer import Trainer

# The features to build a model on, and what to do with its trainer, which returns whether all was done.
Plan = tuple["Features", Callable[["Trainer"], bool]]

_UNNAMED = "name the features of the stream's records: data=files data.ids=[...] data.labels=[...]"


@dataclass
class ScheduleConfig:
    """What is trained on, and in which order. Each kind takes only its own keys.

    Attributes:
        kind: What `schedule=NAME` sets: `batch`, `replay`, `online` or `passes`.
        split: For `batch`: whether the test rows are the last in `time`, `random` ones, or `none`.
        holdout: For `batch`: the fraction of the rows that is kept for testing.
        epochs: The number of passes over the training rows, or over the history before a stream.
        shuffle: Whether each epoch takes the rows in a new random order.
        validation: For `batch`: a fraction of the rows, or a path, to score after each epoch.
        patience: Stop after this many epochs with no better validation score, and keep the best epoch.
        monitor: The validation metric to stop by, as `auc` or `LABEL/METRIC`. The default is the log loss.
        history: For `replay`: the fraction of the rows that is trained on first. The default is 5/7.
        slices: For `replay`: into how many slices the rest is cut. Each is scored and then trained on.
        label_delay: For `replay`: the longest simulated delay between a request and its action.
        window: For `replay` with `label_delay`: how long the simulated join waits for an action.
        emit: For `replay` with `label_delay`: `window` or `early`, as for `join`.
        stream: For `online`: the topic of examples, as `kafka://host:port/topic`.
        drain: For `online`: whether to stop once the topic has nothing unread.
        duration: For `online`: how long to train, such as `1h`. The default is until it is stopped.
        wait: For `online`: how long a partial batch waits for more records. The default is 0.2 seconds.
        passes: For `passes`: a list of `{path, epochs, shuffle}` and `{stream, drain, duration, wait}`.
    """

    kind: str = "batch"
    split: str | None = None
    holdout: float | None = None
    epochs: int | None = None
    shuffle: bool | None = None
    validation: Any = None
    patience: int | None = None
    monitor: str | None = None
    history: float | None = None
    slices: int | None = None
    label_delay: Any = None
    window: Any = None
    emit: str | None = None
    stream: str | None = None
    drain: bool | None = None
    duration: Any = None
    wait: Any = None
    passes: list[Any] | None = None

    def plan(self, data: DataConfig, kafka: Mapping[str, Any], seed: int, *, is_resumed: bool) -> Plan:
        from monolith_torch.training import schedules

        settings, choice = given(self, but=("kind",)), f"schedule={self.kind}"
        if self.kind in ("batch", "replay"):
            schedule = getattr(schedules, self.kind)
            checked(schedule, settings, "schedule", choice)
            dataset = data.load()
            if isinstance(self.validation, str | list):
                settings["validation"] = data.load(self.validation)

            def run(trainer: "Trainer") -> bool:
                schedule(trainer, dataset, data.negative_rate, seed, **settings)
                return not trainer.stopped

            return dataset.features, run
        if self.kind not in ("online", "passes"):
            raise InputError(f"schedule.kind={self.kind} must be batch, replay, online or passes")
        list_passes: Any = _history_then_stream if self.kind == "online" else _listed
        passes = list_passes(data, **checked(list_passes, settings, "schedule", choice))
        return _plan_passes(passes, data, kafka, seed, is_resumed)


def _history_then_stream(
    data: DataConfig,
    stream: str | None = None,
    epochs: int = 1,
    shuffle: bool | None = None,
    drain: bool = False,
    duration: Any = None,
    wait: Any = 0.2,
) -> list["BatchPass | OnlinePass"]:
    from monolith_torch.training.schedules import BatchPass, OnlinePass

    if stream is None:
        raise InputError("schedule=online needs schedule.stream=kafka://host:port/topic")
    history = [BatchPass(path=data.path, epochs=epochs, shuffle=shuffle)] if data.has_rows else []
    return [*history, OnlinePass(stream=stream, drain=drain, duration=duration, wait=wait)]


def _listed(data: DataConfig, passes: list[Any] | None = None) -> list["BatchPass | OnlinePass"]:
    from monolith_torch.training.schedules import BatchPass, OnlinePass, to_pass

    if not passes or not all(isinstance(each, Mapping) for each in passes):
        raise InputError(
            "schedule.passes is a list such as [{path: day1.csv}, {stream: 'kafka://host/topic'}]"
        )
    listed = [to_pass(each, data.path) for each in passes]
    if data.path is not None and BatchPass(path=data.path).path not in [
        getattr(each, "path", None) for each in listed
    ]:
        raise InputError(
            f"no pass reads data.path={data.path}: add one with no path of its own, as in [{{}}, ...]"
        )
    if any(isinstance(each, OnlinePass) and each.is_endless for each in listed[:-1]):
        raise InputError("an online pass that others follow needs an end: give it drain: true or a duration")
    return listed


def _plan_passes(
    passes: list["BatchPass | OnlinePass"],
    data: DataConfig,
    kafka: Mapping[str, Any],
    seed: int,
    is_resumed: bool,
) -> Plan:
    from monolith_torch.data.kafka_dump import PinnedDump, pin_dump
    from monolith_torch.training.schedules import BatchPass, Passes

    first = next((each for each in passes if isinstance(each, BatchPass)), None)
    if first is None and data.negative_rate != 1:
        raise InputError(
            "data.negative_rate samples files, and this schedule reads none: set negative_rate on `join` "
            "instead"
        )
    features = data.declared_features()
    opened: list[tuple[Any, Dataset]] = []  # the first pass's data, until that pass takes it

    def load(place: Any) -> "Dataset":
        if opened and (earlier := opened.pop())[0] == place:
            return earlier[1]
        if not isinstance(place, PinnedDump):
            return data.load(place)
        if features is None:
            raise InputError(_UNNAMED)
        from monolith_torch.data.kafka.history import read_history

        return read_history(place, features)

    # The first files show which ids come as lists. A resumed run knows already, and they may be gone.
    if first and (features is None or not is_resumed):
        dump = pin_dump(first.path) if isinstance(first.path, str) else None
        if not dump or dump.files:
            dataset = load(dump or first.path)
            features, opened = dataset.features, [(dump or first.path, dataset)]
    if features is None:
        raise InputError(_UNNAMED)

    def run(trainer: "Trainer") -> bool:
        def connect(online: "OnlinePass") -> "Source":
            from monolith_torch.data.kafka.source import KafkaSource

            return KafkaSource(online.stream, trainer.features, options=kafka, wait=online.wait)

        return Passes(trainer, load, connect, data.negative_rate, seed).run(passes)

    return features, run
