"""Any data set as traffic: a request for each row, and a while later the actions that label it."""

import heapq
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from monolith_torch.data.dataset import Dataset
from monolith_torch.data.kafka.client import Options
from monolith_torch.data.kafka.records import Record, to_json
from monolith_torch.data.kafka.sink import open_sink
from monolith_torch.durations import Duration, to_seconds
from monolith_torch.errors import InputError
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.times import refuse_dates_as_seconds
from monolith_torch.io import Location
from monolith_torch.signals import wait_for_stop
from monolith_torch.streaming.label_columns import LabelColumn, label_columns

# The clock of data that has none.
_FIRST_TIME = 1_700_000_000.0
_REQUESTS_A_SECOND = 1000
_BLOCK_ROWS = 10_000


@dataclass
class SimulateCounts:
    """What one call of `simulate` wrote.

    Args:
        requests: Records written to the feature log.
        actions: Records written to the action log.
    """

    requests: int = 0
    actions: int = 0


def simulate(
    *,
    data: Dataset,
    feature_log: Location,
    action_log: Location,
    actions: Sequence[str] | None = None,
    delay: Duration = "30s",
    disorder: Duration = "2s",
    speed: float | None = None,
    seed: int = 0,
    kafka: Options = None,
    stop: threading.Event | None = None,
) -> SimulateCounts:
    """Play a data set in time order as a log of requests and a log of delayed actions.

    Each row becomes a request, and each column that a label reads becomes an action, so `join` gives the
    labels back. Data without timestamps gets 1,000 requests a second.

    Args:
        data: The data set to play.
        feature_log: The topic or JSON Lines file that receives the requests.
        action_log: The topic or JSON Lines file that receives the actions.
        actions: The name of the action for each column that a label reads. The default is the column's
            name, or `click` for the single binary label of MovieLens and Criteo.
        delay: The longest time from a request to its action. Most delays are much shorter.
        disorder: How much earlier or later than its timestamp an action may be written.
        speed: How many seconds of the data are played in one second. By default it plays as fast as it can.
        seed: The seed of the delays, which is also the prefix of every `request_id`.
        kafka: Settings for the kafka-python clients, such as `security_protocol`.
        stop: An event that ends the requests once it is set. Pending actions are then written at once.

    Returns:
        The numbers of requests and actions written.

    Raises:
        InputError: A setting is invalid, a topic does not exist, or a feature reads a column named
            `request_id` or `timestamp`.
        TransientError: No broker can be reached at the start, or the file system is unavailable.
    """
    columns = label_columns(data.features.label_specs)
    labels = [column.name for column in columns]
    actions = [actions] if isinstance(actions, str) else actions
    is_click = data.kind in ("movielens", "criteo") and [column.is_flag for column in columns] == [True]
    names = list(actions or (["click"] if is_click else labels))
    if len(names) != len(labels):
        raise InputError(f"actions={names} must have one name for each of the labels {labels}")
    if speed is not None and not speed > 0:
        raise InputError(f"speed={speed} must be above 0")
    if feature_log == action_log:
        raise InputError("feature_log and action_log must differ")
    for name in {"request_id", "timestamp"} & set(data.features.columns):
        raise InputError(
            f"a feature is read from the column {name!r}, which a features record needs for itself"
        )
    traffic = _traffic(data, names, to_seconds(delay, "delay"), to_seconds(disorder, "disorder"), seed)
    counts, stop = SimulateCounts(), stop or threading.Event()
    # (when it is written, request_id, record)
    pending: list[tuple[float, str, bytes]] = []
    pace = _Pacer(speed, stop)

    with (
        open_sink(feature_log, kafka, append=False) as feature_sink,
        open_sink(action_log, kafka, append=False) as action_sink,
    ):

        def write_actions(until: float) -> None:
            while pending and pending[0][0] <= until:
                due, request_id, record = heapq.heappop(pending)
                pace.wait_for(due)
                action_sink.write(record, request_id)
                counts.actions += 1

        for now, request_id, record, reactions in traffic:
            write_actions(now)
            pace.wait_for(now)
            if stop.is_set():
                break
            for due, reaction in reactions:
                heapq.heappush(pending, (due, request_id, reaction))
            write_actions(now)
            feature_sink.write(record, request_id)
            counts.requests += 1
        write_actions(float("inf"))
    return counts


class _Pacer:
    def __init__(self, speed: float | None, stop: threading.Event) -> None:
        self._speed, self._stop = speed, stop
        self._origin: float | None = None

    def wait_for(self, event_time: float) -> None:
        if self._speed:
            if self._origin is None:
                self._origin = time.monotonic() - event_time / self._speed
            wait_for_stop(self._stop, self._origin + event_time / self._speed - time.monotonic())


def _traffic(
    data: Dataset, names: list[str], delay: float, disorder: float, seed: int
) -> Iterator[tuple[float, str, bytes, list[tuple[float, bytes]]]]:
    """For each row: its time, request_id and record, and each of its actions with when it is written."""
    features, random, played = data.features, np.random.default_rng(seed), 0
    columns = label_columns(features.label_specs)
    withheld = {features.timestamp, *(column.name for column in columns)}
    kept = [name for name in features.labelled_columns if name not in withheld]
    for block in data.in_time_order().raw():
        for start in range(0, len(block), _BLOCK_ROWS):
            raw = block.slice(start, _BLOCK_ROWS)
            encoded = features.encode(raw)
            times = _FIRST_TIME + (played + np.arange(len(raw))) / _REQUESTS_A_SECOND
            if features.timestamp:
                times = encoded[features.timestamp].to_numpy()
                if not played and not features.time_format:
                    refuse_dates_as_seconds(times, f"the times in {features.timestamp!r}", "simulate")
            ids = [f"{seed}-{played + row}" for row in range(len(raw))]
            reactions: list[list[tuple[float, bytes]]] = [[] for _ in ids]
            for column, name in zip(columns, names, strict=True):
                said = _what_actions_say(column, raw, encoded)
                rows = np.array(list(said), int)
                # Most people react soon, and a few take long.
                happened = times[rows] + delay * random.random(len(rows)) ** 3
                written = happened + random.uniform(-disorder, disorder, len(rows))
                for row, at, due in zip(rows.tolist(), happened.tolist(), written.tolist(), strict=True):
                    reactions[row].append(
                        (due, to_json({"request_id": ids[row], "timestamp": at, "action": name, **said[row]}))
                    )
            for id, at, fields, its_reactions in zip(
                ids, times.tolist(), raw.select(kept).to_pylist(), reactions, strict=True
            ):
                # Under the data's own name too, so that the same features read the examples.
                record = {"request_id": id, "timestamp": at, features.timestamp or "timestamp": at, **fields}
                yield at, id, to_json(record), its_reactions
            played += len(raw)


def _what_actions_say(column: LabelColumn, raw: pa.Table, encoded: pa.Table) -> dict[int, Record]:
    """The extra fields of each row's action, for the rows whose value differs from the default."""
    applies = np.zeros(len(raw), bool)
    for label in column.labels:
        applies |= label.given is None or encoded[label.given].to_numpy() == 1
    values = column.read(columns := RawColumns(raw))
    # A data set may hold anything where `given` does not hold.
    unreadable, nothing = columns.reasons(), column.nothing
    return {
        row: {"missing": True} if value is None else {} if column.is_flag else {"value": value}
        for row, value in enumerate(values)
        if value != nothing and row not in unreadable and (value is not None or applies[row])
    }
