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
    """Give each request one example, labelled by its actions within `window`.

    With `emit="early"` the request leaves at once, and again whenever an action changes its labels.

    `labels` are those of `mt.data.files`, and an action fills the column that has its name: with 1, or with
    its `value` where a label reads a number or a class. By action, `combine` says how several values become
    one ("sum", "max" or "last"), and `no_action` what a request without one gets. Numbers are summed, from 0.
    A class is the last, or missing.

    The logs are two topics, or two files. `grace` is how far out of order a topic may be (a tenth of the
    window, at most a minute), and `idle_timeout` how long a partition must sit at its end before it follows
    the others (half the window, at most a minute). A whole topic that is silent holds event time back, for
    `max_silence` if that is given. Requests past `memory_mb` wait on disk, under `state_dir`. Topics are
    joined until `stop` is set or, with `drain`, until they are read to their ends, which then closes every
    window.

    `time_format` says how timestamps are written, as for `mt.data.files`. A joiner of topics answers
    Prometheus at `metrics_port`.

    Two checks guard topics. `from_beginning` lets a group that has no offsets start although `output` has
    been written to. `custom_partitioner` lets keys lie where no common client would put them.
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
        stack.enter_context(exporting("join", joiner.gauges, metrics_host, metrics_port))
        return joiner.run(drain, stop)
