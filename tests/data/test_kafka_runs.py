"""Reading many records at once gives what kafka-python and orjson give one by one."""

import json
import random
from contextlib import closing

import numpy as np
import orjson
import pytest
from kafka import KafkaProducer, TopicPartition
from kafka.errors import CorruptRecordError
from kafka.record.memory_records import MemoryRecords, MemoryRecordsBuilder

from monolith_torch.data.kafka import internals, json_columns, runs
from monolith_torch.data.kafka.json_columns import PackedValues, tabulate_json
from monolith_torch.data.kafka.records import parse_records
from monolith_torch.data.kafka.source import KafkaSource
from monolith_torch.data.source import Share
from monolith_torch.features import Features
from tests.streaming.topics import offsets, read_messages, split
from tests.waiting import wait_until

FEATURES = Features(
    ids=["a", "ab", "é", {"kind": "bag", "name": "tags"}], numbers=["b", "price"], labels=["click"]
)
NAMES = [*FEATURES.labelled_columns, "negative_rate", "abc", "", "z"]
# The values of one kind each, as they may be written.
KINDS = [
    ["0", "-0", "7", "-12", str(2**53 + 1), str(2**63 - 1), str(-(2**63))],
    ["1", str(2**63), str(2**64), "9" * 40],
    ["0.5", "-0.0", "1e3", "1E+2", "2.50e-3", "1e-400", "1700000000.123456789", "0.1234567890123456789012"],
    ["true", "false"],
    ['""', '"x"', '"7"', '"1|2"', '"é€😀"', '"{[,:"', '"2024-01-31"', '"null"'],
    [r'"\n\"\\\/"', r'"\u00e9\uD83D\ude00"', '"x"'],
    ["[]", "[1, 2]", '[ "x" , null ]', "[[1.5], {}]", '{"a": 1, "b": {"a": [true, {"\\n": 2}]}}', "{ }"],
]
BAD = [
    *(b"", None, b" ", b"7", b"[{}]", b"{", b"{}{}", b"{},", b'{"a":1,}', b'{"a"}', b"{1:2}", b"[" * 5000),
    *(
        b'{"z":%s}' % value
        for value in b"NaN -Infinity 01 1. .5 - +1 1e 1e999 tru nul falsy [1,] [1} [,]".split()
    ),
    *(b'{"z":"%s"}' % text for text in rb"\x \u12 \u12g4 \ud800 \udc00 \ud800\u0041 \\\ ".split()),
    *(
        b'{"z":"%s"}' % text
        for text in b"\x01 \x80 \xc0\x80 \xe0\x80\x80 \xed\xa0\x80 \xf4\x90\x80\x80 \xc3".split()
    ),
    *(b'\xef\xbb\xbf{"a":1}', b'{"a":1}\x00', b'{"z":%s}' % (b"9" * 400), b'{"z":' * 2000),
]
RARE = [rb'{"\u0061": 5}', b'{"b": 1e100}', b'{"a": 1, "z": %s}' % (b"[" * 70 + b"]" * 70)]


def some_records(rng, count):
    choices = {name: [*rng.choice(KINDS), *rng.choice([[], ["null"], rng.choice(KINDS)])] for name in NAMES}
    space = rng.choice(["", " ", "\n\t\r"])
    for _ in range(count):
        # With replacement, so that a field may be absent or come twice.
        names = rng.choices(NAMES, k=rng.randrange(12))
        fields = (f'{space}"{name}"{space}:{space}{rng.choice(choices[name])}{space}' for name in names)
        yield f"{space}{{{','.join(fields)}}}{space}".encode()


def check_tabulates_as_one_by_one(values):
    records, reasons = parse_records(values)
    expected = FEATURES.tabulate([record for row, record in enumerate(records) if row not in reasons])
    table, found = tabulate_json(PackedValues.of(values), FEATURES)
    table.validate(full=True)
    assert (table.schema, len(table), found) == (expected.schema, len(expected), reasons)
    assert repr(table.to_pydict()) == repr(expected.to_pydict())


def test_columns_are_those_of_the_parsed_records_and_only_bad_ones_are_parsed(monkeypatch):
    rng, parsed = random.Random(0), []
    monkeypatch.setattr(json_columns, "parse_records", lambda own: parsed.extend(own) or parse_records(own))
    for bad in 2 * BAD:
        values = [
            b'{"price": null}',
            *some_records(rng, rng.randrange(8)),
            *[bad] * rng.randrange(3),
        ]
        rng.shuffle(values)
        check_tabulates_as_one_by_one(values)
    assert set() < set(parsed) <= {value or b"" for value in BAD}


@pytest.mark.parametrize("values", [[], [b"{}"], BAD, *([b'{"a": 1}', rare, b"{"] for rare in RARE)])
def test_rare_records_and_none_at_all(values):
    check_tabulates_as_one_by_one(values)


def test_a_record_with_any_byte_changed_is_read_or_refused_as_orjson_would():
    rng = random.Random(0)
    for _ in range(150):
        values = []
        for value in some_records(rng, 20):
            at, byte = (
                rng.randrange(len(value)),
                rng.choice([rng.randbytes(1), *b'" \\ , : { } [ ] 0 e . -'.split()]),
            )
            values.append(value[:at] + rng.choice([b"", byte]) + value[at + rng.randrange(2) :])
        check_tabulates_as_one_by_one(values)


def test_a_subclass_that_tabulates_gets_whole_records():
    class Nested(Features):
        def tabulate(self, data):
            return super().tabulate([record["inner"] for record in data])

    table, _ = tabulate_json(PackedValues.of([b'{"a": 1, "inner": {"a": 2}}']), Nested(ids=["a"]))
    assert table.to_pydict() == {"a": [2]}


def batch(magic, codec, messages):
    builder = MemoryRecordsBuilder(magic, codec, 1 << 20)
    for key, value, headers in messages:
        builder.append(1_700_000_000_000, key, value, headers if magic == 2 else [])
    builder.close()
    return bytes(builder.buffer())


def decode(data, start, check_crcs=True):
    fetched = internals._PartitionRuns(
        start, TopicPartition("topic", 0), MemoryRecords(data), check_crcs=check_crcs
    )
    return [
        (offset, run.values.data[start:stop])
        for run in runs.RunDecoder(None)._decode_all(fetched.take())
        for offset, (start, stop) in zip(run.offsets, run.values.bounds, strict=True)
    ]


@pytest.mark.parametrize(("magic", "codec"), [(1, 0), (1, 1), *((2, codec) for codec in range(5))])
def test_values_and_offsets_in_every_format_from_the_middle_of_a_batch(magic, codec, monkeypatch):
    rng = random.Random(codec)
    values = [rng.choice([None, b"", b"{}", b"x" * 200, b"y" * 20_000]) for _ in range(100)]
    messages = [
        (rng.choice([None, b"k" * 70]), value, rng.choice([[], [("trace", b"1")]])) for value in values
    ]
    data = batch(magic, codec, messages)
    if magic == 2:
        monkeypatch.delattr(internals.Run, "records")
    elif codec:
        data = (99).to_bytes(8) + data[8:]  # a broker gives the wrapper its last record's offset
    assert decode(data, 37) == [(offset, value or b"") for offset, value in enumerate(values)][37:]


def test_a_batch_that_is_damaged_is_an_error():
    data = batch(2, 0, [(b"key", b'{"a": 1}', [])] * 3)
    with pytest.raises(CorruptRecordError, match="crc"):
        decode(data[:-2] + b"x" + data[-1:], 0)
    # The number of records, and the lengths of the first record, of its key and of its value.
    for at in 57, 60, 61, 65, 69:
        for byte in b"\x02", b"\x7e", b"\xff":
            with pytest.raises(CorruptRecordError):
                decode(data[:at] + byte + data[at + 1 :], 0, check_crcs=False)


def test_the_position_before_a_damaged_batch_is_past_only_the_records_given(monkeypatch):
    monkeypatch.setattr(internals, "_RECORDS_A_RUN", 6)
    sound = batch(2, 0, [(None, b"{}", [])] * 3)
    data = b"".join(base.to_bytes(8) + sound[8:] for base in (0, 3, 6, 9))
    fetched = internals._PartitionRuns(0, TopicPartition("topic", 0), MemoryRecords(data[:-1] + b"x"))
    assert sum(run.count for run in fetched.take()) == fetched.next_fetch_offset == 9
    with pytest.raises(CorruptRecordError, match="crc"):
        fetched.take()


@pytest.mark.parametrize("size", [7, 500])
def test_each_chunk_has_the_records_between_its_position_and_the_last(new_topic, monkeypatch, size):
    monkeypatch.setattr(internals, "_RECORDS_A_RUN", 20)
    servers, name = split(url := new_topic(partitions=3))
    rng = np.random.default_rng(0)
    with KafkaProducer(bootstrap_servers=servers, transactional_id=name, batch_size=600) as producer:
        producer.init_transactions()
        for part in range(5):
            producer.begin_transaction()
            for user in range(200 * part, 200 * part + 200):
                value = json.dumps({"user": user, "click": 1}).encode() if rng.random() < 0.9 else b"bad"
                producer.send(name, value, partition=user % 3)
            producer.flush()
            producer.abort_transaction() if part == 1 else producer.commit_transaction()
    messages = wait_until(lambda: len(found := read_messages(url)) == 800 and found)
    source = KafkaSource(url, Features(ids=["user"], labels=["click"]), wait=0.05)
    before, seen = {}, 0
    with closing(source.read(size, {}, Share())) as stream:
        while seen < 800:
            chunk = next(stream)
            after = offsets(chunk.position)
            passed = [
                m.value
                for m in messages
                if before.get(key := f"{name}/{m.partition}", 0) <= m.offset < after[key]
            ]
            expected = [orjson.loads(value)["user"] for value in passed if value != b"bad"]
            assert sorted(user for [user] in chunk.examples["user"].to_pylist()) == sorted(expected)
            before, seen = after, seen + len(passed)
            assert len(passed) <= size and chunk.lag >= 800 - seen
    assert source.malformed == sum(message.value == b"bad" for message in messages)
