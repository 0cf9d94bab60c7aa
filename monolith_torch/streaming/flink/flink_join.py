"""The join of `monolith-torch join` as a Flink job. This file is all of it, and needs only PyFlink.

    flink run --python flink_join.py --feature-log kafka://host:9092/features \\
        --action-log kafka://host:9092/actions --output kafka://host:9092/examples --window 3600 \\
        --flink execution.checkpointing.dir=hdfs://nn/checkpoints

The same command goes on from the job's newest checkpoint. Topics need Apache's flink-sql-connector-kafka, in
Flink's lib/ or given with --jar. A file is JSON Lines, and an output that is not a topic is a folder of them.
Times are in seconds, but see --time-format. @FILE stands for the arguments in it, one a line.
"""

import argparse
import hashlib
import json
import logging
import math
import os
import re
import statistics
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

try:
    from py4j.protocol import Py4JJavaError
    from pyflink.common import Configuration, Row, Types
    from pyflink.datastream import (
        DataStream,
        FlatMapFunction,
        KeyedCoProcessFunction,
        KeyedProcessFunction,
        StreamExecutionEnvironment,
    )
    from pyflink.datastream.state import ValueStateDescriptor
    from pyflink.java_gateway import get_gateway
    from pyflink.table import DataTypes, Schema, StreamTableEnvironment, TableConfig, TableDescriptor
    from pyflink.table.expressions import call_sql, col
    from pyflink.util.java_utils import get_field_value
except ModuleNotFoundError as error:
    sys.exit(f"This job needs PyFlink ({error}): pip install apache-flink, in an environment of its own.")

logger = logging.getLogger("monolith-flink-join")

# The last two are the record's partition, and the unix second in which it was written there.
EVENT = Types.ROW_NAMED(
    ["request_id", "time", "action", "line", "fault", "partition", "written"],
    [Types.STRING(), Types.DOUBLE(), *[Types.STRING()] * 3, Types.LONG(), Types.LONG()],
)
TIMED_EVENT = Types.ROW_NAMED(
    [*EVENT.get_field_names()[:5], "reached"], [*EVENT.get_field_types()[:5], Types.LONG()]
)
RESULT = Types.ROW_NAMED(
    ["is_example", "request_id", "line"], [Types.BOOLEAN(), Types.STRING(), Types.STRING()]
)
DIGIT_FORMATS = ["%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%y%m%d", "%y%m%d%H", "%y%m%d%H%M%S"]
DIGIT_FORMATS += ["%Y%m", "%d%m%Y", "%m%d%Y"]
DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)
NO_NUMBER = ("na", "n/a", "nan", "none", "null", "\\n")
QUESTIONS = {"at_least", "one_of"}
LABEL_KEYS = {"name", "column", "kind", "classes", "given", "weight", "optional", *QUESTIONS}
COMBINERS: dict[str, Any] = {"sum": math.fsum, "max": max, "last": lambda values: values[-1]}
# The fault of a row that only carries a watermark.
TICK = "tick"
MOST_SECONDS_TO_WAKE = 600
# Unreadable records have no request_id, so they meet under this key.
NO_ID = ""
MOST_UNREADABLE = 100
FRAMED = "it starts with a zero byte, as Schema Registry's do; this job reads plain JSON"
SKIP_ADVICE = "To skip them, add --skip-unreadable."
CHECKPOINTS, RESTORE_FROM = "execution.checkpointing.dir", "execution.state-recovery.path"
# By default Flink tries again for ever, and a job that cannot go on looks alive.
RESTARTS = {
    "restart-strategy.type": "failure-rate",
    "restart-strategy.failure-rate.max-failures-per-interval": "4",
    "restart-strategy.failure-rate.failure-rate-interval": "15 min",
    "restart-strategy.failure-rate.delay": "15 s",
}
ADVICE = {
    "OffsetOutOfRangeException": "Records that the job has not read are gone: retention removed them, or the "
    "topic was recreated. To continue without them, add --kafka auto.offset.reset=earliest.",
    "luben": "A topic is compressed with zstd, which the connector lacks: put the zstd-jni jar in lib/.",
    "transaction.max.timeout.ms": "Give the brokers' limit with --kafka transaction.timeout.ms=...",
    "loadedLibraryNames": "This cluster has run a Python job before. Put opt/flink-python*.jar in its lib/, "
    "and set classloader.parent-first-patterns.additional: pemja.",
    "LoginModule": "In the connector, Kafka's classes start with org.apache.flink.kafka.shaded.",
}


def read_time(value: Any, time_format: str | None) -> float:
    """Unix seconds, or NaN. Under a format they are still read as they are, since servers write them."""
    is_number = type(value) in (int, float) and abs(value) < 1e18
    if time_format in (None, "seconds"):
        return float(value) if is_number else math.nan
    with suppress(TypeError, ValueError):
        if time_format == "spreadsheet" and 0 < float(value) < 1e6:
            return round((float(value) - 25_569) * 86_400, 3)
        text, example = str(value), time.strftime(time_format, (2024, 11, 30, 9, 45, 50, 5, 335, 0))
        if example.isdigit():
            # A number has lost any leading zero.
            text = text.removesuffix(".0").zfill(len(example))
        moment = datetime.strptime(text, time_format)
        if 1970 <= moment.year < 2100:
            return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()  # noqa: UP017
    return float(value) if is_number and value > 1e8 and time_format != "%y%m%d%H%M" else math.nan


def refuse_date_as_seconds(value: Any) -> None:
    """For the first time of a log."""
    if type(value) not in (int, float) or 315_532_800 < value < time.time() + 86_400:
        return
    likely = ["spreadsheet"] if 30_000 < value < 55_000 else []
    likely += [each for each in DIGIT_FORMATS if value > 99_999 and 0 < read_time(value, each) != value]
    if likely:
        raise ValueError(
            f"The timestamp {value} seems to be a date, and the window would take it for seconds. Give its "
            f"format with --time-format {' or '.join(likely)}; if it is seconds, --time-format seconds."
        )


def to_number(value: Any) -> float:
    """Or NaN."""
    text = str(value).strip().lower()
    return float({"true": "1", "false": "0"}.get(text, text if DECIMAL.fullmatch(text) else "nan"))


def is_among(value: Any, choices: list[Any]) -> bool:
    """Spelled the same, or the same number."""
    text, number = (value if type(value) is str else json.dumps(value)).strip(), to_number(value)
    return any(
        text == str(each).strip() or (number == to_number(each) and abs(number) < 2**53) for each in choices
    )


class ActionLabeller:
    """That of monolith_torch.streaming, for labels as dicts. An action fills the column of its name."""

    def __init__(
        self, labels: list[dict[str, Any]], combine: dict[str, str], no_action: dict[str, Any]
    ) -> None:
        self.labels = labels
        self.columns: dict[str, list[dict[str, Any]]] = {}
        for label in labels:
            self.columns.setdefault(label["column"], []).append(label)
        self.choices, self.combine, self.no_action = {}, {}, {}
        self.flags = {
            label["column"] for label in labels if label["kind"] == "binary" and not label.keys() & QUESTIONS
        }
        for name in (combine | no_action).keys() - (self.columns.keys() - self.flags):
            raise ValueError(f"{name!r} is not an action with a value")
        for name, readers in self.columns.items():
            listed = [value for label in readers for value in label.get("classes", label.get("one_of", ()))]
            self.choices[name], is_number = listed, not (listed or name in self.flags)
            self.combine[name] = combine.get(name, "sum" if is_number else "last")
            if self.combine[name] not in (COMBINERS if is_number else ["last"]):
                raise ValueError(f"{name!r} cannot be combined by {self.combine[name]}")
            has_classes = name not in self.flags and any("classes" in label for label in readers)
            nothing = no_action.get(name, None if has_classes else 0)
            said = {"missing": True} if nothing is None else {"value": nothing}
            self.no_action[name] = self.observe({"action": name, **said}, 0)[-1]
        self.no_action |= dict.fromkeys(self.flags, 0)

    def observe(self, action: dict[str, Any], seconds: float) -> list[Any]:
        """[action, whether a label lists its value, time, repr(value), action_id, value], or ValueError."""
        name, value = action["action"], action.get("value")
        readers, choices = self.columns[name], self.choices[name]
        if action.get("missing") in (True, "true", "True"):
            if not all(label["optional"] for label in readers):
                raise ValueError(f"{name!r} cannot be missing, since its label is not optional")
            return [name, False, 0, "", "", None]
        if name in self.flags:
            return [name, True, 0, "1", "", 1]
        text = str(value).strip()
        if type(value) not in (str, int, float, bool) or not text or len(str(value)) > 256:
            raise ValueError(f"{name!r} needs one value, of up to 256 characters")
        for label in readers:
            listed = label.get("classes", label.get("one_of"))
            if "classes" in label and not is_among(value, label["classes"]):
                raise ValueError(f"the value of {name!r} is not among the classes")
            if not listed and not abs(to_number(value)) <= 1e30:
                raise ValueError(f"the value of {name!r} is not a number of up to 1e30")
            if listed and text.lower() in NO_NUMBER and not any(math.isnan(to_number(c)) for c in listed):
                raise ValueError(f"{name!r} needs a value")
        value = value if choices else to_number(value)
        is_listed = not choices or is_among(value, choices)
        return [name, is_listed, seconds, repr(value), str(action.get("action_id")), value]

    def fields(self, observations: list[list[Any]]) -> dict[str, Any]:
        known: dict[str, list[Any]] = {}
        for name, *_, value in sorted(observations):
            known.setdefault(name, []).extend([] if value is None else [value])
        return self.no_action | {
            name: COMBINERS[self.combine[name]](values) if values else None
            for name, values in known.items()
            if name in self.columns
        }

    def is_positive(self, fields: dict[str, Any]) -> bool:
        """Whether a binary label is 1. One with a `given` counts only where that one does already."""
        for label in self.labels:
            if (value := fields[label["column"]]) is None or "given" in label:
                continue
            if "at_least" in label:
                number, least = to_number(value), label["at_least"]
                # A Parquet file may have rounded the threshold itself to single precision.
                is_one = number >= least or (
                    least % 1 and (number,) == struct.unpack("f", struct.pack("f", least))
                )
            else:
                is_one = is_among(value, label.get("one_of", [1] if label["kind"] == "binary" else []))
            if is_one:
                return True
        return False


def read_event(data: bytes, labeller: ActionLabeller | None, time_format: str | None, is_first: bool) -> Row:
    """Actions have a `labeller`."""

    def refuse(text: str) -> None:
        raise ValueError(f"{text} is not JSON")

    def malformed(fault: str) -> Row:
        # Escaped, since a record may hold any character, and text on its way to Java may not.
        return Row(NO_ID, 0.0, "", json.dumps(data[:50_000].decode(errors="replace")), fault)

    if len(data) > 1_000_000:
        return malformed("it is longer than 1,000,000 bytes")
    if len(data) > 5 and data[0] == 0 and 0 < int.from_bytes(data[1:5], "big") < 1 << 24:
        return malformed(FRAMED)
    try:
        line = data.decode("utf-8-sig")
        record = json.loads(line, parse_constant=refuse)
    except (RecursionError, ValueError):
        record = None
    if not isinstance(record, dict):
        return malformed("it is not a JSON object in UTF-8")
    request_id, stamp, action = record.get("request_id"), record.get("timestamp"), record.get("action")
    if is_first and not time_format:
        refuse_date_as_seconds(stamp)
    if not 0 <= (seconds := read_time(stamp, time_format)) < time.time() + 86_400:
        return malformed(f"its timestamp is not {time_format or 'unix seconds'} from 1970 to a day ahead")
    if type(request_id) not in (str, int) or not is_short_text(str(request_id)):
        return malformed("it has no request_id that is an integer or text of up to 256 characters")
    if labeller and not (type(action) is str and is_short_text(action)):
        return malformed("it has no action that is text")
    if labeller and action in labeller.columns:
        try:
            labeller.observe(record, seconds)
        except ValueError as error:
            return malformed(str(error))
    return Row(str(request_id), float(seconds), action if labeller else "", line, "")


class ReadEvents(FlatMapFunction):
    """The event of each record. Before the first sound one goes an empty event: the log can be read."""

    def __init__(self, labeller: ActionLabeller | None, time_format: str | None) -> None:
        self.labeller, self.time_format, self.is_readable = labeller, time_format, False

    def flat_map(self, row: Row) -> Iterator[Row]:
        event = read_event(bytes(row[0] or b""), self.labeller, self.time_format, not self.is_readable)
        place = (row[1], row[2] or 0) if len(row) > 1 else (0, 0)
        if event[0] != NO_ID and not self.is_readable:
            self.is_readable = True
            yield Row(NO_ID, 0.0, "", "", "", *place)
        yield Row(*event, *place)


class TopicTime(KeyedProcessFunction):
    """Passes a topic's events on, and after them rows that say what time the topic has reached.

    Flink's own idleness would leave a silent topic out of the watermark. Here only records move time, and a
    quiet partition is given the time that the topic had an idle timeout ago. After a silence it also waits
    for as long again, since partitions wake one after another, each with its backlog.
    """

    def __init__(self, url: str, partitions: int | None, settings: argparse.Namespace) -> None:
        self.topic, self.idle_timeout = split_topic(url)[1], settings.idle_timeout
        self.max_silence, self.tick = settings.max_silence, min(max(settings.idle_timeout / 4, 0.1), 1)
        # Where the brokers could not be asked, any partition may be missing: one that stays quiet stands in.
        self.numbers = [str(number) for number in range(partitions)] if partitions else ["unknown"]

    def open(self, runtime_context: Any) -> None:
        self.saved = runtime_context.get_state(ValueStateDescriptor("times", Types.STRING()))
        self.fresh: dict[str, list[float]] = {}
        self.latest: dict[str, list[float]] = {}
        self.ahead: dict[str, int] = {}
        self.history: list[tuple[float, float]] = []
        self.wakings: list[dict[str, float]] = []
        self.ticked_at = self.caught_up_at = time.time()
        self.oldest_written, self.warned_at, self.silence, self.is_ticking = math.inf, 0.0, 0, False
        runtime_context.get_metrics_group().gauge("silent_seconds", lambda: self.silence)

    def process_element(self, event: Row, context: Any) -> Iterator[Row]:
        request_id, seconds, action, line, fault, partition, written = event
        if request_id != NO_ID:
            number, limit = str(partition), min(written + 1 if written > 0 else math.inf, time.time())
            self.oldest_written = min(self.oldest_written, limit)
            # Nothing happens after it is written. Records that say so count only where all of them do.
            self.ahead[number] = self.ahead.get(number, 0) + 1 if seconds > limit + 60 else 0
            if not 0 < self.ahead[number] < 1000:
                self.fresh.setdefault(number, []).append(min(seconds, limit))
        if not self.is_ticking:
            self.wind(context)
        yield Row(request_id, seconds, action, line, fault, 0)

    def on_timer(self, _: int, context: Any) -> Iterator[Row]:
        self.wind(context)
        now = time.time()
        # In a backlog or a stall, a partition may only be waiting for its turn.
        if min(self.oldest_written, self.ticked_at + self.tick) < now - max(self.idle_timeout / 2, 1):
            self.caught_up_at = now
        self.ticked_at, self.oldest_written = now, math.inf
        # For each partition: its event time, and when it last had a record.
        clocks = {number: [0.0, 0.0] for number in self.numbers} | (load(self.saved) or {})
        self.hear(clocks, now)
        store(self.saved, clocks)
        given = self.time_of_the_quiet(clocks, now)
        reached = min(
            max(own, given) if now - max(heard_at, self.caught_up_at) > self.idle_timeout else own
            for own, heard_at in clocks.values()
        )
        self.silence = int(silence := now - max(self.caught_up_at, *(at for _, at in clocks.values())))
        if silence > max(self.max_silence, self.idle_timeout):
            reached = now
        elif silence > max(self.idle_timeout, 1) and now - self.warned_at > 60:
            self.warned_at = now
            logger.warning("%s has been silent for %d s, so time is held back", self.topic, silence)
        yield Row(NO_ID, 0.0, "", "", TICK, math.floor(1000 * reached))

    def wind(self, context: Any) -> None:
        # On a grid, so that a restored timer and a new one become the same.
        self.is_ticking, timers, period = True, context.timer_service(), round(1000 * self.tick)
        timers.register_processing_time_timer((timers.current_processing_time() // period + 1) * period)

    def hear(self, clocks: dict[str, list[float]], now: float) -> None:
        """While records flow their median counts, so that a few from the future do not speak for the rest."""
        before = max(heard_at for _, heard_at in clocks.values())
        if self.fresh and before and now - before > self.idle_timeout:
            self.wakings.append({"from": before, "to": now, "awake": 0})
        for number, times in self.latest.items():
            if now - clocks[number][1] >= 1:
                clocks[number][0] = max(times[-3:])
        for number, times in self.fresh.items():
            latest = (self.latest.get(number, []) + times)[-max(len(times), 15) :]
            self.latest[number], clocks[number] = latest[-15:], [statistics.median_low(latest), now]
        self.fresh = {}

    def time_of_the_quiet(self, clocks: dict[str, list[float]], now: float) -> float:
        for waking in self.wakings:
            if (awake := sum(heard_at > waking["from"] for _, heard_at in clocks.values())) > waking["awake"]:
                waking.update(
                    awake=awake, until=now + min(waking["to"] - waking["from"], MOST_SECONDS_TO_WAKE)
                )
        self.wakings = [waking for waking in self.wakings if waking["until"] > now]
        self.history.append((now, max(own for own, _ in clocks.values())))
        due = min([now - self.idle_timeout, *(waking["to"] for waking in self.wakings)])
        old = sum(at < due for at, _ in self.history)
        del self.history[: max(old - 1, 0)]
        return min(newest for _, newest in self.history) if old else 0.0


def is_short_text(text: str) -> bool:
    return 0 < len(text) <= 256 and not any("\ud800" <= character <= "\udfff" for character in text)


def keeps_negative(request_id: str, rate: float, seed: int) -> bool:
    """The decision of monolith_torch.data.sampling, so that both joins keep the same requests."""

    def mix(bits: int) -> int:
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            bits = (bits ^ bits >> shift) * factor % 2**64
        return bits ^ bits >> 31

    digest = int.from_bytes(hashlib.blake2b(request_id.encode(), digest_size=8).digest(), "little")
    return mix(mix((seed + 0x9E3779B97F4A7C15) % 2**64) ^ digest) >> 11 < rate * 2.0**53


class KeyedWindowJoin(KeyedCoProcessFunction):
    """For each request_id, the request and the actions that it has not claimed, until their timers fire.

    A request that has left is remembered for one more window, without its record, to tell late from orphaned.
    """

    def __init__(self, settings: argparse.Namespace) -> None:
        self.window, self.labeller = settings.window, settings.labeller
        self.negative_rate, self.seed = settings.negative_rate, settings.seed
        self.skip_unreadable, self.patience = settings.skip_unreadable, settings.idle_timeout

    def open(self, runtime_context: Any) -> None:
        self.request = runtime_context.get_state(ValueStateDescriptor("request", Types.STRING()))
        self.actions = runtime_context.get_state(ValueStateDescriptor("actions", Types.STRING()))
        self.unreadable = runtime_context.get_state(ValueStateDescriptor("unreadable", Types.STRING()))

    def process_element1(self, event: Row, context: Any) -> Iterator[Row]:
        request_id, seconds, _, line, fault, *_ = event
        first = load(self.request)
        if request_id == NO_ID:
            yield from self.screen("features", fault, line, context)
        elif first and (first["line"] or seconds <= first["time"] + self.window):
            return
        elif self.closing(seconds) <= context.timer_service().current_watermark():
            yield dead_letter("late", "its window had closed when it arrived", "features", line)
        else:
            request, unclaimed = {"time": seconds, "line": line, "labels": []}, []
            for action in load(self.actions) or []:
                if action[0] < seconds - self.window:
                    unclaimed.append(action)
                else:
                    yield from self.claim(request, *action)
            store(self.request, request)
            store(self.actions, unclaimed)
            context.timer_service().register_event_time_timer(self.closing(seconds))

    def process_element2(self, event: Row, context: Any) -> Iterator[Row]:
        request_id, seconds, name, line, fault, *_ = event
        request = load(self.request)
        if request_id == NO_ID:
            yield from self.screen("actions", fault, line, context)
        elif name not in self.labeller.columns:
            return
        elif request and seconds >= request["time"] - self.window:
            yield from self.claim(request, seconds, name, line)
            store(self.request, request)
        elif self.closing(seconds) <= context.timer_service().current_watermark():
            yield dead_letter("late", "it arrived more than a window late", "actions", line)
        else:
            store(self.actions, [*(load(self.actions) or []), (seconds, name, line)])
            context.timer_service().register_event_time_timer(self.closing(seconds))

    def on_timer(self, now: int, context: Any) -> Iterator[Row]:
        if context.get_current_key() == NO_ID and self.skip_unreadable:
            for source in "features", "actions":
                yield from self.screen(source, "", "", context)
        elif context.get_current_key() == NO_ID:
            stop_if_unreadable(load(self.unreadable), 1)
        request, actions = load(self.request), load(self.actions) or []
        if request and request["line"] and self.closing(request["time"]) <= now:
            yield from self.emit(context.get_current_key(), request)
            store(self.request, {**request, "line": None, "labels": []})
            context.timer_service().register_event_time_timer(self.closing(request["time"] + self.window))
        elif request and self.closing(request["time"] + self.window) <= now:
            self.request.clear()
        for seconds, _, line in actions:
            if self.closing(seconds) <= now:
                yield dead_letter("orphaned", "no request near its time has its request_id", "actions", line)
        store(self.actions, [action for action in actions if self.closing(action[0]) > now])

    def screen(self, source: str, fault: str, line: str, context: Any) -> Iterator[Row]:
        """Malformed records wait until their log has given a sound one. From then on it has None here.

        Time must not pass meanwhile: without its actions, every request would leave as a negative.
        """
        if fault == TICK:
            return
        waiting = load(self.unreadable) or {"features": [], "actions": []}
        records = (waiting[source] or []) + ([(fault, line)] if fault else [])
        if fault and waiting[source] is not None and not self.skip_unreadable:
            waiting[source] = records
            stop_if_unreadable(waiting, MOST_UNREADABLE)
            timers = context.timer_service()
            timers.register_event_time_timer(max(timers.current_watermark(), 0) + 1)
        else:
            waiting[source] = None
            for detail, escaped in records:
                # Even among good records: when one producer changes over, all that it sends would be lost.
                if detail == FRAMED and not self.skip_unreadable:
                    raise ValueError(f"Of a record of the {source}, {FRAMED}. {SKIP_ADVICE}")
                yield dead_letter("malformed", detail, source, json.loads(escaped))
        if None in waiting.values() and any(waiting.values()):
            # With nothing readable in one log, event time stands still for good.
            clock = context.timer_service()
            clock.register_processing_time_timer(
                clock.current_processing_time() + round(1000 * self.patience)
            )
        store(self.unreadable, waiting)

    def closing(self, seconds: float) -> int:
        """The first millisecond past the window that opens at `seconds`."""
        return math.floor(1000 * (seconds + self.window)) + 1

    def claim(self, request: dict[str, Any], seconds: float, name: str, line: str) -> Iterator[Row]:
        if request["line"] and seconds <= request["time"] + self.window:
            # A checkpoint may hold actions that were read under other labels.
            with suppress(KeyError, ValueError):
                if (seen := self.labeller.observe(json.loads(line), seconds)) not in request["labels"]:
                    request["labels"].append(seen)
        else:
            yield dead_letter("late", "it came after its request's window had closed", "actions", line)

    def emit(self, request_id: str, request: dict[str, Any]) -> Iterator[Row]:
        # A checkpoint may have a flag by its name alone.
        seen = [[each, True, 0, "1", "", 1] if type(each) is str else each for each in request["labels"]]
        labels = self.labeller.fields(seen)
        if self.labeller.is_positive(labels) or keeps_negative(request_id, self.negative_rate, self.seed):
            example = {**json.loads(request["line"]), **labels, "negative_rate": self.negative_rate}
            example["label_delay"] = self.window
            yield Row(True, request_id, json.dumps(example))


def stop_if_unreadable(waiting: dict[str, Any], count: int) -> None:
    for source, records in waiting.items():
        if records and len(records) >= count:
            fault, escaped = records[0]
            raise ValueError(
                f"None of the first {len(records)} records of the {source} can be read. "
                f"The first is {escaped[:100]}: {fault}. {SKIP_ADVICE}"
            )


def load(state: Any) -> Any:
    return json.loads(state.value() or "null")


def store(state: Any, value: Any) -> None:
    state.update(json.dumps(value)) if value else state.clear()


def dead_letter(reason: str, detail: str, source: str, line: str) -> Row:
    return Row(
        False, "", json.dumps({"reason": reason, "detail": detail, "source": source, "record": line[:50_000]})
    )


def is_topic(url: str) -> bool:
    return url.startswith("kafka://")


def split_topic(url: str) -> tuple[str, str]:
    servers, _, topic = url.removeprefix("kafka://").partition("/")
    return servers, topic


def describe(url: str, schema: Any, settings: argparse.Namespace, kafka: dict[str, str]) -> TableDescriptor:
    """A topic or a path as a table of lines. `kafka` holds the options that only a topic has."""
    if is_topic(url):
        servers, topic = split_topic(url)
        options = {"topic": topic, "properties.bootstrap.servers": servers, "value.format": "raw", **kafka}
        options |= {f"properties.{name}": value for name, value in settings.kafka}
        table = TableDescriptor.for_connector("kafka")
    else:
        options = {"path": url if "://" in url else str(Path(url).absolute()), "format": "raw"}
        table = TableDescriptor.for_connector("filesystem")
    for name, value in options.items():
        table = table.option(name, value)
    return table.schema(schema.build()).build()


def read(
    tables: StreamTableEnvironment, url: str, is_action: bool, settings: argparse.Namespace
) -> DataStream:
    # As text, bytes that are not UTF-8 would be replaced without a word.
    schema = Schema.new_builder().column("line", DataTypes.BYTES())
    if is_topic(url):
        schema.column_by_metadata("partition", DataTypes.BIGINT(), is_virtual=True)
        schema.column_by_metadata("written", DataTypes.TIMESTAMP_LTZ(3), "timestamp", is_virtual=True)
    kafka = {
        "properties.group.id": settings.group,
        "properties.isolation.level": "read_committed",
        "properties.allow.auto.create.topics": "false",
        # Unlike "earliest-offset", this gives a partition that is still empty an offset to be held to.
        "scan.startup.mode": "timestamp",
        "scan.startup.timestamp-millis": "0",
        # The actions in a new partition must be found before their windows close.
        "scan.topic-partition-discovery.interval": f"{max(round(500 * settings.grace), 100)} ms",
    }
    table = tables.from_descriptor(describe(url, schema, settings, kafka))
    if is_topic(url):
        table = table.add_or_replace_columns(call_sql("EXTRACT(EPOCH FROM written)").alias("written"))
        set_offset_reset(
            lines := tables.to_data_stream(table), dict(settings.kafka).get("auto.offset.reset", "none")
        )
    else:
        lines = tables.to_data_stream(table).filter(lambda row: bool(row[0] and bytes(row[0]).strip()))
    return lines.flat_map(ReadEvents(settings.labeller if is_action else None, settings.time_format), EVENT)


def with_watermarks(
    tables: StreamTableEnvironment, events: DataStream, clock: TopicTime, grace: float
) -> DataStream:
    timed = events.key_by(lambda _: NO_ID, Types.STRING()).process(clock, TIMED_EVENT)
    schema = Schema.new_builder().column_by_expression("event_time", "TO_TIMESTAMP_LTZ(reached, 3)")
    schema.watermark("event_time", f"event_time - {round(1000 * grace)} * INTERVAL '0.001' SECOND")
    table = tables.from_data_stream(timed.set_parallelism(1).uid(f"time-of-{clock.topic}"), schema.build())
    return tables.to_data_stream(table.drop_columns(col("event_time")))


def set_offset_reset(lines: DataStream, policy: str) -> None:
    """The connector overwrites this setting with one that skips what is gone, so it is set afterwards."""
    step = lines._j_data_stream.getTransformation()
    while step.getInputs():
        step = step.getInputs()[0]
    get_field_value(step.getSource(), "props").setProperty("auto.offset.reset", policy)


def newest_checkpoint(folder: str) -> str | None:
    """Of those that are complete: JOB/chk-N, or a savepoint. Flink lists them, on any of its file systems."""
    root = get_gateway().jvm.org.apache.flink.core.fs.Path(folder)
    files = root.getFileSystem()

    def complete(path: Any) -> Iterator[tuple[int, str]]:
        for entry in files.listStatus(path) or ():
            name = entry.getPath().getName()
            if name == "_metadata":
                yield entry.getModificationTime(), path.toString()
            elif entry.isDir() and name not in ("shared", "taskowned"):
                yield from complete(entry.getPath())

    return max(complete(root), default=(0, None))[1] if files.exists(root) else None


class TopicState(NamedTuple):
    id: str | None = None
    partitions: int | None = None
    # Whether the group has read it, which Flink tells the brokers at each checkpoint.
    has_offsets: bool = False


def ask_brokers(url: str, settings: argparse.Namespace) -> TopicState:
    jvm = get_gateway().jvm
    servers, topic = split_topic(url)
    properties = jvm.java.util.Properties()
    for name, value in [("bootstrap.servers", servers), *settings.kafka]:
        properties.setProperty(name, value)
    clients = jvm.org.apache.flink.kafka.shaded.org.apache.kafka.clients
    try:
        with closing(clients.admin.AdminClient.create(properties)) as admin:
            offsets = admin.listConsumerGroupOffsets(settings.group).partitionsToOffsetAndMetadata().get()
            found = admin.describeTopics(jvm.java.util.Collections.singleton(topic)).allTopicNames().get()
    except Py4JJavaError as error:
        # The machine that submits a job may lack the cluster's route to the brokers, or its certificates.
        print(f"Could not ask whether this job has read {url} before: {error.java_exception}", flush=True)
        return TopicState()
    has_offsets = any(partition.topic() == topic for partition in offsets)
    return TopicState(found[topic].topicId().toString(), len(found[topic].partitions()), has_offsets)


def keep_topic_id(folder: str, url: str, topic_id: str, is_resumed: bool) -> None:
    """Flink's state knows a topic by name alone, so its id is kept as the name of an empty folder."""
    path = get_gateway().jvm.org.apache.flink.core.fs.Path
    kept, own = (path(f"{folder}/topic-ids/{split_topic(url)[1]}/{name}") for name in ("", topic_id))
    files = kept.getFileSystem()
    if is_resumed and files.exists(kept) and not files.exists(own):
        sys.exit(
            f"{url} was deleted and recreated, so the job's offsets mean nothing in it. Name another "
            "--group to read both logs from their beginnings."
        )
    if not files.exists(own):
        files.delete(kept, True)
        files.mkdirs(own)


def recovery(
    configured: TableConfig, topics: dict[str, TopicState], settings: argparse.Namespace
) -> dict[str, str]:
    """Settings to keep checkpoints and go on from the newest. Starting afresh would repeat every example."""
    if not (base := configured.get(CHECKPOINTS, "")):
        sys.exit(f"A job that reads topics needs a folder for its state: add --flink {CHECKPOINTS}=URL")
    names = [Path(url).name for url in (settings.feature_log, settings.action_log, settings.output)]
    base = base if ":/" in base else f"file://{Path(base).absolute()}"
    folder = f"{base.rstrip('/')}/{settings.group}/{'+'.join(names)}"
    chosen = {CHECKPOINTS: folder}
    named = configured.get(RESTORE_FROM, "")
    newest = None if named else newest_checkpoint(folder)
    for url, (topic_id, _, has_offsets) in topics.items():
        if has_offsets and not (named or newest):
            sys.exit(
                f"The group {settings.group} has read {url} before, but {folder} holds no checkpoint. Name a "
                f"savepoint with --flink {RESTORE_FROM}=URL, or another --group to write every example again."
            )
        if topic_id:
            keep_topic_id(folder, url, topic_id, bool(named or newest))
    if newest:
        print(f"Resuming from {newest}", flush=True)
        chosen[RESTORE_FROM] = newest
        # Flink removes what it has claimed once it has a newer one. A savepoint stays the user's.
        if Path(newest).name.startswith("chk-"):
            chosen["execution.state-recovery.claim-mode"] = "CLAIM"
    return chosen


def to_configuration(options: dict[str, str]) -> Configuration:
    configuration = Configuration()
    for name, value in options.items():
        configuration.set_string(name, value)
    return configuration


def run(settings: argparse.Namespace) -> None:
    # Or a local run starts a pool of workers, open to every interface, that thread mode never uses.
    os.environ.setdefault("_python_worker_execution_mode", "process")
    defaults = {
        "python.execution-mode": "thread",
        "state.backend.type": "rocksdb",
        "execution.checkpointing.interval": "10 s",
        "execution.checkpointing.externalized-checkpoint-retention": "RETAIN_ON_CANCELLATION",
    }
    if "PYFLINK_GATEWAY_PORT" not in os.environ:
        # Not under `flink run`, so Flink runs inside this job.
        hosts = ["jobmanager.bind-host", "taskmanager.bind-host", "rest.bind-address"]
        defaults |= dict.fromkeys(hosts, "127.0.0.1")
    environment = StreamExecutionEnvironment.get_execution_environment(
        to_configuration(defaults | dict(settings.flink))
    )
    environment.add_jars(*(Path(jar).absolute().as_uri() for jar in settings.jar))
    tables = StreamTableEnvironment.create(environment)
    tables.get_config().set("table.local-time-zone", "UTC")
    logs = settings.feature_log, settings.action_log
    topics = {url: ask_brokers(url, settings) for url in logs if is_topic(url)}

    def keyed(url: str, is_action: bool) -> DataStream:
        events = read(tables, url, is_action, settings)
        # Files have no watermark before their end, so their order does not matter.
        if url in topics:
            clock = TopicTime(url, topics[url].partitions, settings)
            events = with_watermarks(tables, events, clock, settings.grace)
        return events.key_by(lambda event: event[0], Types.STRING())

    features, actions = map(keyed, logs, (False, True))
    configured = tables.get_config()
    chosen = {name: configured.get(name, value) for name, value in RESTARTS.items()}
    if topics:
        chosen |= recovery(configured, topics, settings)
    environment.configure(to_configuration(chosen))
    joined = features.connect(actions).process(KeyedWindowJoin(settings), RESULT).uid("window-join")
    results = tables.from_data_stream(joined)

    statements = tables.create_statement_set()
    for url, is_example in (settings.output, True), (settings.dead_letter, False):
        if url:
            kafka = {
                "sink.delivery-guarantee": "exactly-once",
                "sink.transactional-id-prefix": f"{settings.group}-{'examples' if is_example else 'dead'}",
                # The most that brokers allow by default. The connector's own hour is refused.
                "properties.transaction.timeout.ms": "900000",
            }
            columns = ["line"]
            if is_example and is_topic(url):
                columns.insert(0, "request_id")
                kafka |= {
                    "key.format": "raw",
                    "key.fields": "request_id",
                    "value.fields-include": "EXCEPT_KEY",
                }
            schema = Schema.new_builder().from_fields(columns, [DataTypes.STRING()] * len(columns))
            rows = results.where(col("is_example") == is_example).select(*map(col, columns))
            statements.add_insert(describe(url, schema, settings, kafka), rows)
    statements.attach_as_datastream()
    environment.execute("monolith join")


def explain(error: Any) -> str:
    """The causes of a Java exception, without their hundreds of frames."""
    causes = []
    while error is not None:
        causes.append(error.toString().strip())
        error = error.getCause()
    text = "\n  ".join(dict.fromkeys(causes))
    return "\n".join([f"The job failed: {text}", *(ADVICE[sign] for sign in ADVICE if sign in text)])


class ArgumentFileParser(argparse.ArgumentParser):
    def convert_arg_line_to_args(self, arg_line: str) -> list[str]:
        """Also takes `--kafka NAME=VALUE`, which argparse would refuse by quoting it, password and all."""
        line = arg_line.strip()
        return line.split(maxsplit=1) if line.startswith(("--kafka ", "--flink ")) or not line else [line]


def parse_arguments() -> argparse.Namespace:
    def pair(text: str) -> tuple[str, str]:
        name, value = text.split("=", 1)
        return name, value

    def label(text: str) -> dict[str, Any]:
        given = json.loads(text) if text.startswith("{") else {"name": text, "optional": False}
        given = {key: value for key, value in given.items() if value is not None}
        is_whole = "name" in given and (given.get("kind") != "multiclass" or "classes" in given)
        if not is_whole or given.keys() - LABEL_KEYS:
            raise ValueError
        return {"column": given["name"], "kind": "binary", "optional": True} | given

    def json_or_text(text: str) -> Any:
        with suppress(ValueError):
            return json.loads(text)
        return text

    parser = ArgumentFileParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, fromfile_prefix_chars="@"
    )
    for name in "--feature-log", "--action-log", "--output":
        parser.add_argument(name, required=True, metavar="URL")
    parser.add_argument("--dead-letter", metavar="URL")
    parser.add_argument("--window", type=float, default=3600)
    parser.add_argument("--labels", nargs="+", type=label, default=[label("click")], help="names, or JSON")
    for name in "--combine", "--no-action":
        parser.add_argument(name, type=pair, action="append", default=[], metavar="ACTION=VALUE")
    parser.add_argument("--negative-rate", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--grace", type=float, help="default: a tenth of the window, at most 60")
    parser.add_argument("--idle-timeout", type=float, help="default: half the window, at most 60")
    parser.add_argument("--max-silence", type=float, default=math.inf, help="default: for ever")
    parser.add_argument("--time-format", help="a pattern such as %%Y%%m%%d%%H, spreadsheet or seconds")
    parser.add_argument("--group", default="monolith-flink-join", help="must differ between jobs")
    parser.add_argument("--skip-unreadable", action="store_true", help="even a log's first records")
    parser.add_argument("--jar", action="append", default=[])
    for name in "--kafka", "--flink":
        parser.add_argument(name, type=pair, action="append", default=[], metavar="SETTING=VALUE")
    settings = parser.parse_args()
    if not (settings.window > 0 and 0 < settings.negative_rate <= 1):
        parser.error("--window must be above 0, and --negative-rate above 0 and at most 1")
    has_binary = any(each["kind"] == "binary" or each.keys() & QUESTIONS for each in settings.labels)
    if settings.negative_rate < 1 and not has_binary:
        parser.error("--negative-rate: no label is binary, so there are no negatives")
    try:
        no_action = {name: json_or_text(text) for name, text in settings.no_action}
        settings.labeller = ActionLabeller(settings.labels, dict(settings.combine), no_action)
    except ValueError as error:
        parser.error(f"--labels, --combine and --no-action: {error}")
    if settings.grace is None:
        settings.grace = min(settings.window / 10, 60)
    if settings.idle_timeout is None:
        settings.idle_timeout = min(settings.window / 2, 60)
    return settings


if __name__ == "__main__":
    try:
        run(parse_arguments())
    except Py4JJavaError as error:
        sys.exit(explain(error.java_exception))
