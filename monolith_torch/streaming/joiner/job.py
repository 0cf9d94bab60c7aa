"""The joiner: features and actions in, labelled examples out."""

import math
import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from monolith_torch.data.kafka.admin import TopicAdmin
from monolith_torch.data.kafka.client import Options, group_of
from monolith_torch.data.kafka.sink import Sink, open_sink
from monolith_torch.data.kafka.topic import Topic, is_topic
from monolith_torch.durations import Duration, to_seconds
from monolith_torch.errors import InputError
from monolith_torch.features.pipeline import Labels
from monolith_torch.garbage import collected_rarely
from monolith_torch.io import Location, StoragePath
from monolith_torch.monitoring import exporting
from monolith_torch.streaming.joiner.labeller import Labeller
from monolith_torch.streaming.joiner.spec import JoinCounts, JoinSpec
from monolith_torch.streaming.joiner.timer_map import SpillStore, state_folder
from monolith_torch.streaming.joiner.topics.context import JoinContext
from monolith_torch.streaming.joiner.topics.topic_join import TopicJoiner


def join(
    *,
    feature_log: Location,
    action_log: Location,
    output: Location,
    window: Duration = "1h",
    emit: str = "window",
    time_format: str | None = None,
    labels: Labels = ("click",),
    combine: Mapping[str, str] | None = None,
    no_action: Mapping[str, Any] | None = None,
    negative_rate: float = 1.0,
    seed: int = 0,
    grace: Duration | None = None,
    idle_timeout: Duration | None = None,
    max_silence: Duration | None = None,
    dead_letter: Location | None = None,
    memory_mb: float = 128,
    state_dir: Location | None = None,
    from_beginning: bool = False,
    custom_partitioner: bool = False,
    metrics_host: str = "127.0.0.1",
    metrics_port: int | None = None,
    kafka: Options = None,
    drain: bool = False,
    stop: threading.Event | None = None,
) -> JoinCounts:
    """Join a log of requests with a log of user actions by `request_id`, and write labelled examples.

    Each request becomes one example, labelled by the actions that happen within `window` of it. The logs
    are two Kafka topics or two sets of files. Topics are joined exactly once, until `stop` is set or, with
    `drain`, until both have been read to the end. Files are joined completely and may be in any order.

    Args:
        feature_log: The topic or files of requests, each with a `request_id`, a `timestamp` and features.
            Files are a file, folder or glob of JSON Lines, Parquet or CSV.
        action_log: The topic or files of actions, each with a `request_id`, a `timestamp` and an `action`.
        output: The topic, file or folder that receives the examples. A join of topics needs a topic on the
            same brokers.
        window: How long after a request an action still counts for it.
        emit: When an example is written: `window` when its window closes, or `early` at once. An early
            example is written again, as a revision, whenever an action changes its labels.
        time_format: How timestamps are written, if not as unix seconds, milliseconds or ISO 8601. It takes
            the same values as in `mt.data.files`.
        labels: The labels to fill, written as for training. An action fills the column that has its name:
            with 1, or with its `value` if the label reads a number or a class.
        combine: For each action with a value, how several values become one: `sum`, `max` or `last`. By
            default numbers are summed and the last class is used.
        no_action: For each action with a value, the value of a request that had no such action. By default
            it is 0, or missing for a multi-class label.
        negative_rate: The fraction of negative examples to keep. Each example records the rate, and
            training corrects for it.
        seed: The seed of negative sampling.
        grace: How far out of order the records of a topic may be. The default is a tenth of `window`, and
            at most a minute.
        idle_timeout: How long a partition may have no new records before event time moves on without it.
            The default is half of `window`, and at most a minute.
        max_silence: How long a whole topic may have no new records before event time moves on without it.
            By default the join waits indefinitely.
        dead_letter: A topic or JSON Lines file that receives late, orphaned and malformed records.
        memory_mb: The memory for waiting records, in MB, beyond which they are kept on disk.
        state_dir: The local folder for records that do not fit in memory. The default is the system's
            temporary folder.
        from_beginning: Whether to start even though the consumer group's offsets do not match the topics.
            That is so when `output` has records but the group has no offsets, or an input was recreated.
        custom_partitioner: Whether to trust that both topics put equal keys in equal partitions. Set it if
            the producers use a partitioner other than that of Java, librdkafka or Sarama.
        metrics_host: The address on which Prometheus metrics are served.
        metrics_port: The port on which a join of topics serves Prometheus metrics. By default there are none.
        kafka: Settings for the kafka-python clients, such as `security_protocol`.
        drain: Whether to stop at the end of both topics and close every window. Set it only if no more
            records will arrive.
        stop: An event that ends the job once it is set. A join of topics commits first.

    Returns:
        The numbers of records that this call read, and what became of them.

    Raises:
        InputError: A setting is invalid, a log does not exist, the two topics are partitioned differently,
            or the consumer group's offsets do not match the topics.
        TransientError: No broker can be reached at the start, or the file system is unavailable.
    """
    labeller = Labeller(labels, combine, no_action)
    spec = JoinSpec(to_seconds(window, "window"), labeller, negative_rate, seed, time_format, emit)
    grace = min(spec.window / 10, 60) if grace is None else to_seconds(grace, "grace")
    idle = min(spec.window / 2, 60) if idle_timeout is None else to_seconds(idle_timeout, "idle_timeout")
    silence = math.inf if max_silence is None else to_seconds(max_silence, "max_silence")
    if not memory_mb > 0:
        raise InputError(f"memory_mb={memory_mb} must be above 0")
    if is_topic(feature_log) != is_topic(action_log):
        raise InputError("feature_log and action_log must be two topics or two files, not one of each")
    if metrics_port is not None and not is_topic(feature_log):
        raise InputError(
            "metrics_port is for a joiner of topics: a join of files prints its counts at the end"
        )
    urls = [url for url in (feature_log, action_log, output, dead_letter) if url]
    if len({Topic.parse(url) if is_topic(url) else StoragePath(url).url for url in urls}) < len(urls):
        raise InputError("feature_log, action_log, output and dead_letter must all differ")
    stop, memory = stop or threading.Event(), memory_mb * 2**20

    with ExitStack() as stack:
        # By default the cycle collector spends a fifth of the job's time walking the requests that wait.
        stack.enter_context(collected_rarely())
        if not is_topic(feature_log):
            # Here, since Numba would cost the other jobs time and memory.
            from monolith_torch.streaming.joiner.files.file_join import FileJoiner

            folder = state_folder(state_dir)
            sink = stack.enter_context(open_sink(dead_letter, kafka, append=False)) if dead_letter else None
            return FileJoiner(spec, folder, memory, sink, stop).run((feature_log, action_log), output, kafka)

        store = stack.enter_context(closing(SpillStore(state_dir)))
        features, actions = Topic.parse(feature_log), Topic.parse(action_log)
        if not is_topic(output):
            raise InputError("topics are joined into a topic, in transactions: `dump` turns that into files")
        examples = Topic.parse(output)
        if not features.servers == actions.servers == examples.servers:
            raise InputError(
                "feature_log, action_log and output must name the same brokers, to share a transaction"
            )
        admin = stack.enter_context(closing(TopicAdmin(features, kafka)))
        topics = [features, actions, examples]
        dead_letters: Topic | Sink | None = None
        if dead_letter and is_topic(dead_letter) and Topic.parse(dead_letter).servers == examples.servers:
            topics.append(dead_letters := Topic.parse(dead_letter))
        elif dead_letter:
            dead_letters = stack.enter_context(open_sink(dead_letter, kafka))
        context = JoinContext(
            inputs=(features, actions),
            output=examples,
            dead_letters=dead_letters,
            descriptions={topic: admin.describe(topic) for topic in topics},
            group=group_of(kafka, f"monolith-join-{examples.name}"),
            options=kafka,
            spec=spec,
            grace=grace,
            idle_timeout=idle,
            max_silence=silence,
            from_beginning=from_beginning,
            custom_partitioner=custom_partitioner,
        )
        joiner = TopicJoiner(context, admin, store, memory)
        stack.enter_context(exporting("join", joiner.metrics, metrics_host, metrics_port))
        return joiner.run(drain, stop)
