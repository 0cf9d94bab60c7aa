"""The joiner, against bare kafka-python loops over the same records.

python -m scripts.benchmarks.streaming [join] [latency] [memory] [--broker HOST:PORT]
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from kafka import KafkaConsumer, KafkaProducer

import monolith_torch as mt
from monolith_torch.data.kafka.sink import open_sink
from monolith_torch.data.kafka.topic import Topic
from monolith_torch.live.topics import create_topics
from monolith_torch.streaming import join, simulate
from scripts.services.install import KAFKA, install_jars
from scripts.services.kafka import Kafka

# The bare loops get the settings that make ours fast.
PRODUCER = {"linger_ms": 10, "batch_size": 256 * 1024, "metrics_enabled": False}
CONSUMER = {"max_poll_records": 5000, "fetch_max_wait_ms": 50, "metrics_enabled": False}
CONSUMER |= {
    "auto_offset_reset": "earliest",
    "isolation_level": "read_committed",
    "enable_auto_commit": False,
}

Row = tuple[str, str, str, str]
NewTopic = Callable[[], str]


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def apart(work: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Run in a new process, which has no memory or threads of ours."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments, **keywords).result()


def peak_megabytes(work: Callable[[], Any]) -> float:
    work()
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def create_topic(address: str) -> str:
    return create_topics(address, f"benchmark-{uuid.uuid4().hex}", partitions=4)[0]


def consume(urls: list[str], count: int) -> Iterator[Any]:
    topics = [Topic.parse(url) for url in urls]
    with KafkaConsumer(
        *(t.name for t in topics), bootstrap_servers=list(topics[0].servers), **CONSUMER
    ) as consumer:
        while count > 0:
            for messages in consumer.poll(100).values():
                count -= len(messages)
                yield from messages


def copy(urls: list[str], count: int, output: str) -> None:
    topic = Topic.parse(output)
    with KafkaProducer(bootstrap_servers=list(topic.servers), **PRODUCER) as producer:
        for message in consume(urls, count):
            producer.send(topic.name, message.value, message.key, partition=message.partition)


def hold_in_a_dict(path: Path) -> None:
    with path.open("rb") as lines:
        waiting = {(record := json.loads(line))["request_id"]: (record["timestamp"], line) for line in lines}
    assert waiting


def join_all(count: int, **settings: Any) -> None:
    assert join(**settings).examples == count


def memory(count: int, folder: Path) -> Iterator[Row]:
    """Over files no window closes before the last record is read, so every request waits at once."""
    logs = {"feature_log": folder / "features.jsonl", "action_log": folder / "actions.jsonl"}
    simulate(data=mt.data.synthetic(count), **logs)
    ours = apart(
        peak_megabytes, partial(join_all, count, **logs, output=folder / "examples.jsonl", state_dir=folder)
    )
    peer = apart(peak_megabytes, partial(hold_in_a_dict, logs["feature_log"]))
    yield (
        f"Peak memory of a join of files, {count:,} requests",
        f"{ours:,.0f} MB",
        f"a dict: {peer:,.0f} MB",
        f"{ours / peer:.2f}",
    )


def joining(data: mt.data.Dataset, new_topic: NewTopic) -> Iterator[Row]:
    logs = {"feature_log": new_topic(), "action_log": new_topic()}
    played = simulate(data=data, **logs)
    count = played.requests + played.actions
    _, peer = apart(timed, partial(copy, list(logs.values()), count, new_topic()))
    _, ours = apart(timed, partial(join_all, len(data), **logs, output=new_topic(), drain=True))
    yield (
        f"Join, topic to topic, {count:,} records",
        f"{count / ours:,.0f}/s",
        f"a bare copy: {count / peer:,.0f}/s",
        f"{peer / ours:.2f}",
    )


def latency(new_topic: NewTopic, clicks: int = 60) -> Iterator[Row]:
    """Sparse traffic is the hard case, since time must pass in idle partitions."""
    urls, stop = {name: new_topic() for name in ("feature_log", "action_log", "output")}, threading.Event()
    joiner = threading.Thread(target=join, kwargs={**urls, "window": 1, "max_silence": 0.5, "stop": stop})

    def click() -> None:
        with open_sink(urls["feature_log"]) as features, open_sink(urls["action_log"]) as actions:
            for number, pause in enumerate(np.random.default_rng(0).exponential(0.25, clicks)):
                record = {"request_id": str(number), "timestamp": time.time()}
                features.write(json.dumps(record).encode(), str(number))
                actions.write(json.dumps(record | {"action": "click"}).encode(), str(number))
                time.sleep(pause)

    joiner.start()
    threading.Timer(3, click).start()
    arrivals = [(time.time(), json.loads(message.value)) for message in consume([urls["output"]], clicks)]
    stop.set()
    joiner.join()
    assert all(example["click"] for _, example in arrivals)
    seconds = [now - example["timestamp"] for now, example in arrivals]
    ours = f"median {np.median(seconds):.2f} s, worst {max(seconds):.2f} s"
    yield (
        f"From a click to its example, {clicks} clicks",
        ours,
        "the window: 1 s",
        f"{np.median(seconds):.2f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["join", "latency", "memory"])
    parser.add_argument("--waiting", type=int, default=3_000_000)
    parser.add_argument("--requests", type=int, default=300_000)
    parser.add_argument("--broker", help="host:port (default: start one)")
    arguments = parser.parse_args()
    if not arguments.broker:
        install_jars(KAFKA)
    data = mt.data.synthetic(arguments.requests)
    print("| Work | Ours | Peer | Ratio |\n|---|---|---|---|")
    for name in arguments.parts:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            address = arguments.broker or stack.enter_context(Kafka(folder / "kafka")).address
            new_topic = partial(create_topic, address)
            parts = {
                "join": joining(data, new_topic),
                "latency": latency(new_topic),
                "memory": memory(arguments.waiting, folder),
            }
            for row in parts[name]:
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
