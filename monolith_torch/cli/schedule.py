"""The `schedule` section."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from monolith_torch.cli.data import DataConfig
from monolith_torch.cli.settings import checked, given
from monolith_torch.errors import InputError

if TYPE_CHECKING:
    from monolith_torch.data.source import Source
    from monolith_torch.features import Features
    from monolith_torch.training.schedules import BatchPass, OnlinePass
    from monolith_torch.training.trainer import Trainer

Plan = tuple["Features", Callable[["Trainer"], None]]


@dataclass
class ScheduleConfig:
    kind: str = "batch"
    split: str | None = None
    holdout: float | None = None
    epochs: int | None = None
    shuffle: bool | None = None
    history: float | None = None
    slices: int | None = None
    stream: str | None = None
    drain: bool | None = None
    duration: Any = None
    wait: Any = None
    passes: list[Any] | None = None

    def plan(self, data: DataConfig, kafka: Mapping[str, Any], seed: int, *, is_resumed: bool) -> Plan:
        """The features to build a model on, and what to do with its trainer."""
        from monolith_torch.training import schedules

        settings, choice = given(self, but=("kind",)), f"schedule={self.kind}"
        if self.kind in ("batch", "replay"):
            schedule = getattr(schedules, self.kind)
            checked(schedule, settings, "schedule", choice)
            dataset = data.load()
            return dataset.features, lambda trainer: schedule(
                trainer, dataset, data.negative_rate, seed, **settings
            )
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


def _listed(_: DataConfig, passes: list[Any] | None = None) -> list["BatchPass | OnlinePass"]:
    from monolith_torch.training.schedules import to_pass

    if not passes or not all(isinstance(each, Mapping) for each in passes):
        raise InputError(
            "schedule.passes is a list such as [{path: day1.csv}, {stream: 'kafka://host/topic'}]"
        )
    return list(map(to_pass, passes))


def _plan_passes(
    passes: list["BatchPass | OnlinePass"],
    data: DataConfig,
    kafka: Mapping[str, Any],
    seed: int,
    is_resumed: bool,
) -> Plan:
    from monolith_torch.data.kafka_dump import pin_dump
    from monolith_torch.training.schedules import BatchPass, Passes

    @functools.lru_cache(maxsize=1)
    def load(path: Any) -> Any:
        return data.load(path).sample_negatives(data.negative_rate, seed)

    features = data.declared_features()
    # The first files show which ids come as lists. A resumed run knows already, and they may be gone.
    for first in [each for each in passes if isinstance(each, BatchPass)][:1]:
        dump = pin_dump(first.path) if isinstance(first.path, str) and not is_resumed else None
        if features is None or not (is_resumed or (dump and not dump.files)):
            features = load(dump.files if dump else first.path).features
    if features is None:
        raise InputError("with no history, name the stream's features: data.ids=[...] and data.labels=[...]")

    def run(trainer: "Trainer") -> None:
        def connect(online: "OnlinePass") -> "Source":
            from monolith_torch.data.kafka import KafkaSource

            return KafkaSource(online.stream, trainer.features, options=kafka, wait=online.wait)

        Passes(trainer, load, connect).run(passes)

    return features, run
