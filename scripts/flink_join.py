"""The join of `monolith-torch join` as a Flink job. This file is all of it, and needs only PyFlink.

    flink run --python flink_join.py --feature-log kafka://host:9092/features \\
        --action-log kafka://host:9092/actions --output kafka://host:9092/examples --window 3600 \\
        --flink execution.checkpointing.dir=hdfs://nn/checkpoints

The same command goes on from the job's newest checkpoint. Topics need Apache's flink-sql-connector-kafka, in
Flink's lib/ or given with --jar. A file is JSON Lines, and an output that is not a topic is a folder of them.
Times are in seconds, in the records and in the options. @FILE stands for the arguments in it, one a line.
"""

import argparse
import hashlib
import json
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JJavaError
from pyflink.common import Configuration, Row, Types
from pyflink.datastream import DataStream, FlatMapFunction, KeyedCoProcessFunction, StreamExecutionEnvironment
from pyflink.datastream.state import ValueStateDescriptor
from pyflink.java_gateway import get_gateway
from pyflink.table import DataTypes, Schema, StreamTableEnvironment, TableConfig, TableDescriptor
from pyflink.table.expressions import col
from pyflink.util.java_utils import get_field_value

EVENT = Types.ROW_NAMED(
    ["request_id", "time", "action", "line", "fault"],
    [Types.STRING(), Types.DOUBLE(), Types.STRING(), Types.STRING(), Types.STRING()],
)
RESULT = Types.ROW_NAMED(
    ["is_example", "request_id", "line"], [Types.BOOLEAN(), Types.STRING(), Types.STRING()]
)
# In SQL, because only there does Flink keep a watermark for each partition from a field of the records.
SECONDS = "TRY_CAST(JSON_VALUE(CAST(line AS STRING), '$.timestamp') AS DOUBLE)"
EVENT_TIME = (
    f"TO_TIMESTAMP_LTZ(CAST(1000 * CASE WHEN {SECONDS} BETWEEN 0 AND UNIX_TIMESTAMP() + 86400 "
    f"THEN LEAST({SECONDS}, CAST(UNIX_TIMESTAMP() + 1 AS DOUBLE)) ELSE 0 END AS BIGINT), 3)"
)
# Unreadable records have no request_id, so they meet under this key.
NO_ID = ""
MOST_UNREADABLE = 100
FRAMED = "it starts with a zero byte, as Schema Registry's do; this job reads plain JSON"
SKIP_ADVICE = "To pass over them, add --skip-unreadable."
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
    "topic was made again. To go on without them, add --kafka auto.offset.reset=earliest.",
    "luben": "A topic is compressed with zstd, which the connector lacks: put the zstd-jni jar in lib/.",
    "transaction.max.timeout.ms": "Give the brokers' limit with --kafka transaction.timeout.ms=...",
    "loadedLibraryNames": "This cluster has run a Python job before. Put opt/flink-python*.jar in its lib/, "
    "and set classloader.parent-first-patterns.additional: pemja.",
    "LoginModule": "In the connector, Kafka's classes start with org.apache.flink.kafka.shaded.",
}


def read_event(data: bytes, is_action: bool) -> Row:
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
    request_id, seconds, action = record.get("request_id"), record.get("timestamp"), record.get("action")
    if type(seconds) not in (int, float) or not 0 <= seconds < time.time() + 86_400:
        return malformed("its timestamp is not unix seconds from 1970 to a day ahead")
    if type(request_id) not in (str, int) or not is_short_text(str(request_id)):
        return malformed("it has no request_id that is an integer or text of up to 256 characters")
    if is_action and not (type(action) is str and is_short_text(action)):
        return malformed("it has no action that is text")
    return Row(str(request_id), float(seconds), action if is_action else "", line, "")


class ReadEvents(FlatMapFunction):
    """The event of each record. Before the first sound one goes an empty event: the log can be read."""

    def __init__(self, is_action: bool) -> None:
        self.is_action, self.is_readable = is_action, False

    def flat_map(self, row: Row) -> Iterator[Row]:
        event = read_event(bytes(row[0] or b""), self.is_action)
        if event[0] != NO_ID and not self.is_readable:
            self.is_readable = True
            yield Row(NO_ID, 0.0, "", "", "")
        yield event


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


class WindowJoin(KeyedCoProcessFunction):
    """For each request_id, the request and the actions that it has not claimed, until their timers fire.

    A request that has left is remembered for one more window, without its record, to tell late from orphaned.
    """

    def __init__(self, settings: argparse.Namespace) -> None:
        self.window, self.labels = settings.window, settings.labels
        self.negative_rate, self.seed = settings.negative_rate, settings.seed
        self.skip_unreadable = settings.skip_unreadable

    def open(self, runtime_context: Any) -> None:
        self.request = runtime_context.get_state(ValueStateDescriptor("request", Types.STRING()))
        self.actions = runtime_context.get_state(ValueStateDescriptor("actions", Types.STRING()))
        self.unreadable = runtime_context.get_state(ValueStateDescriptor("unreadable", Types.STRING()))

    def process_element1(self, event: Row, context: Any) -> Iterator[Row]:
        request_id, seconds, _, line, fault = event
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
        request_id, seconds, name, line, fault = event
        request = load(self.request)
        if request_id == NO_ID:
            yield from self.screen("actions", fault, line, context)
        elif name not in self.labels:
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
            store(self.request, {**request, "line": None})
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
        store(self.unreadable, waiting)

    def closing(self, seconds: float) -> int:
        """The first millisecond past the window that opens at `seconds`."""
        return math.floor(1000 * (seconds + self.window)) + 1

    def claim(self, request: dict[str, Any], seconds: float, name: str, line: str) -> Iterator[Row]:
        if request["line"] and seconds <= request["time"] + self.window:
            request["labels"] = list({*request["labels"], name})
        else:
            yield dead_letter("late", "it came after its request's window had closed", "actions", line)

    def emit(self, request_id: str, request: dict[str, Any]) -> Iterator[Row]:
        if request["labels"] or keeps_negative(request_id, self.negative_rate, self.seed):
            labels = {name: int(name in request["labels"]) for name in self.labels}
            example = {**json.loads(request["line"]), **labels, "negative_rate": self.negative_rate}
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
    # Files have no watermark before their end, so their order does not matter.
    if is_topic(url):
        grace = round(1000 * settings.grace)
        schema.column_by_expression("event_time", EVENT_TIME)
        schema.watermark("event_time", f"event_time - {grace} * INTERVAL '0.001' SECOND")
    kafka = {
        "properties.group.id": settings.group,
        "properties.isolation.level": "read_committed",
        "properties.allow.auto.create.topics": "false",
        # Unlike "earliest-offset", this gives a partition that is still empty an offset to be held to.
        "scan.startup.mode": "timestamp",
        "scan.startup.timestamp-millis": "0",
        "scan.watermark.idle-timeout": f"{round(1000 * settings.idle_timeout)} ms",
        # The actions in a new partition must be found before their windows close.
        "scan.topic-partition-discovery.interval": f"{max(round(500 * settings.grace), 100)} ms",
    }
    lines = tables.to_data_stream(tables.from_descriptor(describe(url, schema, settings, kafka)))
    if is_topic(url):
        set_offset_reset(lines, dict(settings.kafka).get("auto.offset.reset", "none"))
    else:
        lines = lines.filter(lambda row: bool(row[0] and bytes(row[0]).strip()))
    return lines.flat_map(ReadEvents(is_action), EVENT).key_by(lambda event: event[0], Types.STRING())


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


def ask_brokers(url: str, settings: argparse.Namespace) -> tuple[str | None, bool]:
    """The topic's id, and whether the group has read it, which Flink tells the brokers at each checkpoint."""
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
        return None, False
    return found[topic].topicId().toString(), any(partition.topic() == topic for partition in offsets)


def keep_topic_id(folder: str, url: str, topic_id: str, is_resumed: bool) -> None:
    """Flink's state knows a topic by name alone, so its id is kept as the name of an empty folder."""
    path = get_gateway().jvm.org.apache.flink.core.fs.Path
    kept, own = (path(f"{folder}/topic-ids/{split_topic(url)[1]}/{name}") for name in ("", topic_id))
    files = kept.getFileSystem()
    if is_resumed and files.exists(kept) and not files.exists(own):
        sys.exit(
            f"{url} was deleted and made again, so the job's offsets mean nothing in it. Name another "
            "--group to read both logs from their beginnings."
        )
    if not files.exists(own):
        files.delete(kept, True)
        files.mkdirs(own)


def recovery(configured: TableConfig, topics: list[str], settings: argparse.Namespace) -> dict[str, str]:
    """Settings to keep checkpoints and go on from the newest. Starting afresh would repeat every example."""
    if not (base := configured.get(CHECKPOINTS, "")):
        sys.exit(f"A job that reads topics needs a folder for its state: add --flink {CHECKPOINTS}=URL")
    names = [Path(url).name for url in (settings.feature_log, settings.action_log, settings.output)]
    base = base if ":/" in base else f"file://{Path(base).absolute()}"
    folder = f"{base.rstrip('/')}/{settings.group}/{'+'.join(names)}"
    chosen = {CHECKPOINTS: folder}
    named = configured.get(RESTORE_FROM, "")
    newest = None if named else newest_checkpoint(folder)
    for url in topics:
        topic_id, has_offsets = ask_brokers(url, settings)
        if has_offsets and not (named or newest):
            sys.exit(
                f"The group {settings.group} has read {url} before, but {folder} holds no checkpoint. Name a "
                f"savepoint with --flink {RESTORE_FROM}=URL, or another --group to write every example again."
            )
        if topic_id:
            keep_topic_id(folder, url, topic_id, bool(named or newest))
    if newest:
        print(f"Going on from {newest}", flush=True)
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
    features = read(tables, settings.feature_log, False, settings)
    actions = read(tables, settings.action_log, True, settings)
    configured = tables.get_config()
    chosen = {name: configured.get(name, value) for name, value in RESTARTS.items()}
    if topics := list(filter(is_topic, (settings.feature_log, settings.action_log))):
        chosen |= recovery(configured, topics, settings)
    environment.configure(to_configuration(chosen))
    joined = features.connect(actions).process(WindowJoin(settings), RESULT).uid("window-join")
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


class Parser(argparse.ArgumentParser):
    def convert_arg_line_to_args(self, arg_line: str) -> list[str]:
        """Also takes `--kafka NAME=VALUE`, which argparse would refuse by quoting it, password and all."""
        line = arg_line.strip()
        return line.split(maxsplit=1) if line.startswith(("--kafka ", "--flink ")) or not line else [line]


def parse_arguments() -> argparse.Namespace:
    def pair(text: str) -> tuple[str, str]:
        name, value = text.split("=", 1)
        return name, value

    parser = Parser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, fromfile_prefix_chars="@"
    )
    for name in "--feature-log", "--action-log", "--output":
        parser.add_argument(name, required=True, metavar="URL")
    parser.add_argument("--dead-letter", metavar="URL")
    parser.add_argument("--window", type=float, default=3600)
    parser.add_argument("--labels", nargs="+", default=["click"])
    parser.add_argument("--negative-rate", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--grace", type=float, help="default: a tenth of the window, at most 60")
    parser.add_argument("--idle-timeout", type=float, help="default: half the window, at most 60")
    parser.add_argument("--group", default="monolith-flink-join", help="must differ between jobs")
    parser.add_argument("--skip-unreadable", action="store_true", help="even a log's first records")
    parser.add_argument("--jar", action="append", default=[])
    for name in "--kafka", "--flink":
        parser.add_argument(name, type=pair, action="append", default=[], metavar="SETTING=VALUE")
    settings = parser.parse_args()
    if not (settings.window > 0 and 0 < settings.negative_rate <= 1):
        parser.error("--window must be above 0, and --negative-rate above 0 and at most 1")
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
