"""A joiner goes on from the offsets that each release stored."""

import json
from pathlib import Path

import pytest
from kafka import KafkaConsumer, TopicPartition
from kafka.structs import OffsetAndMetadata

from monolith_torch.live.noida import Noida
from monolith_torch.streaming import join
from tests.saved.joiner import GROUP, LABELS, prepare
from tests.streaming.topics import administer, read


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_only_the_requests_that_were_waiting_become_examples(name, tmp_path):
    stored = json.loads((Path(__file__).with_name(name) / "joiner.json").read_text())
    with Noida(tmp_path) as broker:
        settings, offsets = prepare(broker.address), {}
        with administer(settings["output"]) as admin:
            ids = {topic: admin.describe_topics([topic])[0]["topic_id"] for topic in stored["offsets"]}
        for topic, (offset, metadata) in stored["offsets"].items():
            # These topics stand in for the ones that the offsets were stored for.
            for each, id in json.loads(metadata).get("ids", {}).items():
                metadata = metadata.replace(json.dumps(id), json.dumps(ids[each]))
            offsets[TopicPartition(topic, 0)] = OffsetAndMetadata(offset, metadata)
        with KafkaConsumer(bootstrap_servers=broker.address, group_id=GROUP) as consumer:
            consumer.commit(offsets)
        join(**settings, drain=True)
        examples = [(record["request_id"], record["click"]) for record in read(settings["output"])]
    assert examples == list(LABELS.items())[stored["examples"] :]
