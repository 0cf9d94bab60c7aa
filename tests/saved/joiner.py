"""`python -m tests.saved.joiner NAME` stores the offsets of a joiner that stopped with requests waiting."""

import json
import sys
import tempfile
from pathlib import Path

from kafka import KafkaConsumer, TopicPartition

from monolith_torch.live.topics import create_topics
from scripts.services.kafka import Kafka
from tests.streaming.cases import action, request
from tests.streaming.jobs import running
from tests.streaming.topics import read, send
from tests.waiting import wait_until

GROUP = "monolith-join-examples"
LABELS = {f"r{n}": int(n % 3 == 0) for n in range(200)}


def prepare(address):
    """Makes and fills the topics, and returns the joiner's settings."""
    features, actions, output = create_topics(address, "features", "actions", "examples", partitions=1)
    send(features, [request(id, n) for n, id in enumerate(LABELS)])
    send(actions, [action(id, n + 1) for n, id in enumerate(LABELS) if LABELS[id]])
    return {"feature_log": features, "action_log": actions, "output": output, "window": 50}


def make(folder: Path, address: str) -> None:
    settings = prepare(address)
    with running("join", settings | {"idle_timeout": "1h"}) as joiner:
        wait_until(lambda: len(read(settings["output"])) > 100)
        joiner.terminate()
        joiner.wait()
    with KafkaConsumer(bootstrap_servers=address, group_id=GROUP, enable_auto_commit=False) as consumer:
        found = {name: consumer.committed(TopicPartition(name, 0), True) for name in ("features", "actions")}
    offsets = {name: [each.offset, each.metadata] for name, each in found.items()}
    folder.mkdir(exist_ok=True)
    stored = {"offsets": offsets, "examples": len(read(settings["output"]))}
    (folder / "joiner.json").write_text(json.dumps(stored) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (broker := Kafka(Path(scratch))).start()
        try:
            make(Path(__file__).with_name(sys.argv[1]), broker.address)
        finally:
            broker.stop(kill=True)
