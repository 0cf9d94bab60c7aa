"""Online training from Apache Kafka, against a kafka-python consumer that does nothing with the records."""

import gc
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import orjson
from kafka import KafkaConsumer, KafkaProducer, TopicPartition

import monolith_torch as mt
from monolith_torch.live.topics import create_topics
from scripts.benchmarks.speed.timing import OURS, Result, in_turn
from scripts.services.install import KAFKA, install_jars
from scripts.services.kafka import Kafka

BARE = "a bare kafka-python consumer"
_TOPIC, _PARTITIONS = "examples", 4
# The fastest that were found. It checks no CRC, joins no group, and runs without Python's cycle collector.
_BEST = {
    "check_crcs": False,
    "enable_auto_commit": False,
    "fetch_max_wait_ms": 50,
    "max_poll_records": 2000,
    "metrics_enabled": False,
}


def _fill(address: str, rows: int) -> None:
    """The synthetic stream, with the fields and the batches that the joiner writes."""
    records = (record for block in mt.data.synthetic(rows).raw() for record in block.to_pylist())
    with KafkaProducer(bootstrap_servers=address, linger_ms=10, batch_size=256 * 1024) as producer:
        for number, record in enumerate(records):
            key = f"0-{number}"
            value = orjson.dumps({"request_id": key, **record, "negative_rate": 1.0})
            producer.send(_TOPIC, value, key.encode(), partition=number % _PARTITIONS)


def _consume(address: str, rows: int) -> tuple[float, int]:
    gc.disable()
    start, count = time.perf_counter(), 0
    with KafkaConsumer(bootstrap_servers=address, auto_offset_reset="earliest", **_BEST) as consumer:
        consumer.assign([TopicPartition(_TOPIC, number) for number in range(_PARTITIONS)])
        while count < rows:
            count += sum(map(len, consumer.poll(100).values()))
    return time.perf_counter() - start, count


def _train(address: str, rows: int) -> tuple[float, int]:
    trainer = mt.Trainer(mt.models.DeepFM(mt.data.synthetic(rows).features), progress=False)
    start = time.perf_counter()
    trainer.fit_online(f"kafka://{address}/{_TOPIC}", drain=True)
    return time.perf_counter() - start, trainer.metrics["examples"]


def online(scale: float) -> list[Result]:
    """Each in a process of its own, from connecting to the topic's end."""
    rows = int(1_000_000 * scale)
    install_jars(KAFKA)
    with ExitStack() as stack:
        address = stack.enter_context(Kafka(Path(stack.enter_context(tempfile.TemporaryDirectory())))).address
        create_topics(address, _TOPIC, partitions=_PARTITIONS)
        _fill(address, rows)

        def apart(work: Callable[[str, int], tuple[float, int]]) -> Callable[[object], float]:
            process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))

            def run(_: object) -> float:
                seconds, count = process.submit(work, address, rows).result()
                assert count == rows, f"{count} of {rows} records were read"
                return seconds

            return run

        seconds = in_turn({OURS: apart(_train), BARE: apart(_consume)}, range(4))
    work = "Online training of a new DeepFM from Apache Kafka"
    return [Result(work, seconds[OURS], BARE, seconds[BARE], rows, "records")]
