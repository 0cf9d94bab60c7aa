"""Records as real producers write them: compressed, framed for a Schema Registry, or not readable at all."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pandas as pd
import pytest
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from kafka import KafkaProducer

from monolith_torch.data.kafka_dump import pin_dump
from monolith_torch.errors import InputError, TransientError
from monolith_torch.live.service import free_port
from monolith_torch.streaming import dump, join
from tests.streaming.cases import T, action, request, to_line
from tests.streaming.jobs import call
from tests.streaming.joiners import group_of, in_a_thread, joining, labels, new_topics
from tests.streaming.registry import serving_schemas
from tests.streaming.tally import check_trained_once, examples, tallying
from tests.streaming.topics import committed, read, send, split
from tests.waiting import wait_until


@pytest.fixture
def registry():
    with serving_schemas() as server:
        yield server


def avro(name, **fields):
    return json.dumps(
        {"type": "record", "name": name, "fields": [{"name": k, "type": v} for k, v in fields.items()]}
    )


EXAMPLE = avro("Example", request_id="string", timestamp="double", click="int")


def send_avro(url, registry, schema, records, **settings):
    servers, name = split(url)
    settings = {key.replace("_", "."): value for key, value in settings.items()}
    settings["subject.name.strategy.type"] = "TOPIC"
    serialize = AvroSerializer(SchemaRegistryClient({"url": registry.url}), schema, conf=settings)
    with KafkaProducer(bootstrap_servers=servers, linger_ms=5) as producer:
        for record in records:
            value = serialize(record, context := SerializationContext(name, MessageField.VALUE, []))
            producer.send(name, value, record["request_id"].encode(), context.headers)


def framed(registry, kind, text):
    """The five bytes in front of a record of a new schema."""
    return b"\0" + SchemaRegistryClient({"url": registry.url}).register_schema(
        kind, Schema(text, kind)
    ).to_bytes(4)


def dumped(folder):
    return pd.concat(map(pd.read_parquet, pin_dump(folder).files)).to_dict("records")


def online(url, run_dir):
    return tallying(run_dir) | {"schedule": "online", "schedule.stream": url, "schedule.drain": True}


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["gzip", "lz4", "snappy", "zstd"])
def test_batches_that_java_and_python_compressed(new_topic, tmp_path, codec):
    # A topic with a codec of its own has the broker compress whatever comes in another.
    url, records = new_topic(configs={"compression.type": codec}), examples(range(6000))
    send(url, records[:3000])
    send(url, records[3000:], compression_type=codec)
    dump(input=url, output=tmp_path, partition_by="year", drain=True)
    assert dumped(tmp_path) == records


def test_avro_and_json_from_a_registry_are_joined(new_topic, registry):
    urls = new_topics(new_topic, 2)
    SchemaRegistryClient({"url": registry.url}).register_schema("place", Schema(avro("Place", city="string")))
    text = avro(
        "Request",
        request_id="string",
        timestamp={"type": "long", "logicalType": "timestamp-millis"},
        user=["null", "long"],
        tags={"type": "array", "items": "string"},
        price={"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2},
        place="Place",
    )
    schema = Schema(text, "AVRO", [SchemaReference("Place", "place", 1)])
    fields = {"user": 2**63 - 1, "tags": ["é"], "price": Decimal("3.50"), "place": {"city": "Oslo"}}
    at = datetime.fromtimestamp(T, UTC)
    send_avro(
        urls.feature_log, registry, schema, [{"request_id": id, "timestamp": at, **fields} for id in "abc"]
    )
    prefix, (servers, name) = framed(registry, "JSON", "{}"), split(urls.action_log)
    with KafkaProducer(bootstrap_servers=servers) as producer:
        producer.send(name, prefix + to_line(action("a", 1)), b"a")
        producer.send(name, to_line(action("b", 1)), b"b")
    join(**vars(urls), kafka={"schema_registry_url": registry.url}, drain=True)
    fields |= {"price": "3.50", "timestamp": at.isoformat(), "negative_rate": 1.0, "label_delay": 3600}
    expected = [{"request_id": id, **fields, "click": int(id != "c")} for id in "abc"]
    assert sorted(read(urls.output), key=lambda record: record["request_id"]) == expected


def test_avro_is_dumped_and_trained_on_wherever_its_schema_is_named(new_topic, registry, tmp_path):
    url, records = new_topic(), examples(range(200))
    send_avro(url, registry, EXAMPLE, records[:100])
    send_avro(url, registry, EXAMPLE, records[100:], schema_id_serializer=header_schema_id_serializer)
    setting = {"kafka.schema_registry_url": registry.url}
    call("dump", {"input": url, "output": tmp_path / "dump", "drain": True, **setting})
    assert dumped(tmp_path / "dump") == records
    call("train", online(url, tmp_path / "run") | setting)
    check_trained_once(tmp_path / "run", records)


def test_a_record_that_does_not_fit_its_schema_is_a_dead_letter(new_topic, registry, tmp_path):
    url, prefix = new_topic(), framed(registry, "AVRO", EXAMPLE)
    send_avro(url, registry, EXAMPLE, examples([1]))
    send(url, [prefix + b"\2", prefix + b"\0" * 20, prefix + b"\xfe" * 9 + b"\0", b"\0\0\0\0\x63{}"])
    options = {"kafka": {"schema_registry_url": registry.url}, "dead_letter": tmp_path / "dead.jsonl"}
    assert dump(input=url, output=tmp_path / "dump", drain=True, **options).records == 1
    details = pd.read_json(tmp_path / "dead.jsonl", lines=True).detail.tolist()
    assert [detail[:29] for detail in details[:3]] == ["it does not fit its schema, 1"] * 3
    assert details[3].startswith("its schema, 99, is not in the registry")


def test_a_registry_that_goes_away_is_waited_for(new_topic, registry, tmp_path):
    url, records, options = new_topic(), examples(range(20)), {"schema_registry_url": registry.url}
    send_avro(url, registry, EXAMPLE, records[:10])
    with in_a_thread(dump, input=url, output=tmp_path, interval=0.1, kafka=options):
        wait_until(lambda: (pinned := pin_dump(tmp_path)) and pinned.files)
        registry.failure, asked = 503, registry.asked
        send_avro(url, registry, EXAMPLE, records[10:])
        wait_until(lambda: registry.asked > asked)
        registry.failure = None
        wait_until(lambda: len(dumped(tmp_path)) >= 20)
    assert dumped(tmp_path) == records


def test_a_registry_that_cannot_be_used_stops_the_job(new_topic, registry, tmp_path):
    url = new_topic()
    send(url, [*examples([1]), framed(registry, "PROTOBUF", 'syntax = "proto3";') + b"\0\x08\1"])

    def error_with(**options):
        with pytest.raises((InputError, TransientError)) as error:
            dump(input=url, output=tmp_path, kafka=options, drain=True)
        assert not pin_dump(tmp_path).files and "hunter2" not in str(error.value)
        return str(error.value)

    assert "framed for a Schema Registry: name that in kafka.schema_registry_url" in error_with()
    assert "is of type PROTOBUF" in error_with(schema_registry_url=registry.url)
    assert "did not answer" in error_with(schema_registry_url=f"http://me:hunter2@127.0.0.1:{free_port()}")
    assert "is wrong" in error_with(schema_registry_url="me:hunter2@127.0.0.1")
    assert "basic.oth" in error_with(schema_registry_url=registry.url, schema_registry_basic_oth="hunter2")
    registry.failure = 401
    assert "Unauthorized" in error_with(schema_registry_url=registry.url)
    counts = dump(input=url, output=tmp_path, kafka={"skip_unreadable": True}, drain=True)
    assert (counts.records, counts.malformed) == (1, 1)


@pytest.mark.parametrize(("count", "drain"), [(3, True), (100, False)])
def test_every_job_stops_when_its_first_records_are_unreadable(new_topic, tmp_path, capsys, count, drain):
    urls, message = new_topics(new_topic), "none of its first records can be used.*it is not JSON"
    send(urls.feature_log, [request("a"), request("b", 100_000)])
    send(urls.action_log, [b"a,1700000001,click"] * count)
    with pytest.raises(InputError, match=f"{urls.action_log}: {message}"):
        join(**vars(urls), idle_timeout=0, drain=drain)
    assert read(urls.output) == read(urls.dead_letter) == []
    assert not committed(urls.action_log, group_of(urls))
    with pytest.raises(InputError, match=message):
        dump(input=urls.action_log, output=tmp_path / "dump", interval=0, drain=drain)
    assert not any(pin_dump(tmp_path / "dump").position.values())
    with pytest.raises(SystemExit, match="1"):
        call("train", online(urls.action_log, tmp_path / "run") | {"schedule.drain": drain})
    assert "none of its first records" in capsys.readouterr().err
    assert not committed(urls.action_log, "monolith-train")


def test_a_few_bad_records_at_the_start_wait_for_a_good_one(new_topic, tmp_path, caplog):
    urls = new_topics(new_topic)
    send(urls.feature_log, [request("a"), request("b", 100)])
    send(urls.action_log, [b"junk"])
    with joining(urls, window=10, idle_timeout=0):
        wait_until(lambda: "is malformed" in caplog.text)
        send(urls.action_log, [action("a", 1), action("b", 100)])
        assert wait_until(lambda: labels(urls)) == [("a", 1)]
    assert len(read(urls.dead_letter)) == 1


def test_a_resumed_job_with_a_wrong_setting_moves_past_nothing(new_topic, tmp_path):
    url = new_topic()
    send(url, examples(range(5)))
    dump(input=url, output=tmp_path, drain=True)
    send(url, examples(range(5, 10)))
    with pytest.raises(InputError, match="it has no time"):
        dump(input=url, output=tmp_path, timestamp="time", drain=True)
    assert dump(input=url, output=tmp_path, drain=True).records == 5
