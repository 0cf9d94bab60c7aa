"""The join of files works on columns, and must give to the byte what Python gives a record at a time."""

import datetime
import decimal
import hashlib
import json
import math
import random
import uuid
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from monolith_torch.data.kafka.records import to_json
from monolith_torch.features.ragged import offsets_of
from monolith_torch.kernels.joining.digests import blake2b
from monolith_torch.kernels.joining.sums import exact_sums
from monolith_torch.streaming import join
from monolith_torch.streaming.inferred_schema import MOST_COLUMNS, InferredSchema
from monolith_torch.streaming.joiner.files import logs, schema
from monolith_torch.streaming.joiner.files.json_text import STRING, dumped_rows, packed, parsed
from tests.streaming import value_cases
from tests.streaming.by_record import JoinByRecord
from tests.streaming.cases import WINDOW, T, write_lines

ODD_IDS = ["é😀", 'a"b', "1.0", "01", "", "x" * 256, "é" * 256, "x" * 257, 1.5, None, [1], True, -0.0]
ODD_IDS += [0, -5, 2**63, 2**63 + 1, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1, str(2**64 - 1)]
ODD_TIMES = [
    0,
    -0.0,
    -1,
    4e9,
    None,
    "soon",
    [T],
    10**30,
    f"{T}",
    "2023-11-14T22:13:25Z",
    "2023-11-14 22:13:2",
]
NUMBERS = [0, 1, 7, 7.0, "7", " 2.5", 30, 0.1, 1e16, -1e16, 1e-7, 1e-200, 1e30, 10**25, True]
ODD_VALUES = [None, "", "long", "NaN", "inf", [1], {}, 1e31, 1e200, "x" * 257, "é", 'a"b', 4]
VALUES = {
    "click": [None],
    "buy": [None, 1],
    "scroll": [None],
    "watch": NUMBERS,
    "depth": NUMBERS,
    "bid": NUMBERS,
    "stars": [1, 2, 3, 2.0, "3"],
    "step": ["view", "cart", "pay", "scroll", 5, 0.5],
}
# A field's usual values, and then its rare ones.
FIELDS = {
    "user": ([1, 20, -3], [2**53 + 1, None]),
    "hash": ([5, 2**64 - 1], [2**70]),
    "price": ([1, 0.5, 1e-7], [2**53 + 1, 1e300]),
    "title": (["a", "0196", 'é "}\n', "2024-01-31"], [1.50, {"a": [1]}, True, [1]]),
    "new": ([True, False, None], [0]),
    "tags": ([[1, 2], [], [None, 3], None], [[0.5], [2**63], 7, [[1]]]),
    "words": ([["a", "é"], [None], ["2024-01-31"]], [[1], [True]]),
    "weights": ([[0.5, 1], []], [[2**53 + 1], ["1.5"]]),
    "": ([None], []),
}


def write_traffic(folder, seed, requests=400):
    rng = random.Random(seed)

    def mostly(usual, odd, share=0.04):
        return rng.choice(odd) if odd and rng.random() < share else usual

    def event():
        number = rng.randrange(requests)
        id = mostly(rng.choice([number, str(number)]) if number % 3 else f"r{number}", ODD_IDS, 0.1)
        time = T + number // 8 + rng.choice([0, 0, 0, 1, 0.5, -WINDOW, WINDOW, rng.uniform(-15, 15)])
        return {"request_id": id, "timestamp": mostly(rng.choice([time, time, int(1000 * time)]), ODD_TIMES)}

    def request():
        fields = {name: mostly(rng.choice(usual), odd, 1 / requests) for name, (usual, odd) in FIELDS.items()}
        return event() | fields | mostly({}, [{"click": 1}, {"negative_rate": None}, {"größe": 1}], 0.01)

    def action():
        name = rng.choice(list(VALUES))
        value = mostly(
            rng.choice(VALUES[name]) if rng.random() < 0.8 else rng.lognormvariate(0, 9), ODD_VALUES
        )
        extras = [{"missing": each} for each in (True, "true", False, 1, None, "no")]
        extras += [{"action_id": each} for each in (1, "1", "", "None", None, 1.5, "é", [1])]
        return event() | {"action": mostly(name, [None, 1, "é"]), "value": value} | mostly({}, extras, 0.3)

    def line(record):
        text = json.dumps(
            record, ensure_ascii=rng.random() < 0.5, separators=rng.choice([",:", None])
        ).encode()
        cut = rng.randrange(len(text))
        odd = [b"", b"[1]", text[:cut], text[:cut] + b"\xff" + text[cut:], text + text, b" " + text + b"\r"]
        odd += [
            b"\xef\xbb\xbf" + text,
            b'{"request_id":"first",' + text[1:],
            text.replace(b"_id", b"\\u005fid"),
        ]
        return mostly(text, odd)

    features, actions = [request() for _ in range(requests)], [action() for _ in range(6 * requests)]
    return {
        "feature_log": write_lines(folder / "features.jsonl", map(line, features)),
        "action_log": write_lines(
            folder / "actions.jsonl", map(line, actions + rng.sample(actions, requests))
        ),
    }


@pytest.mark.parametrize(
    ("seed", "name", "memory_mb", "settings"),
    [
        (0, "examples.jsonl", 128, {}),
        (1, "examples.jsonl", 0.5, {"negative_rate": 0.3, "seed": 5}),
        (2, "examples.jsonl", 128, {"time_format": "%Y-%m-%d %H:%M:%S", "labels": ["click"], "combine": {}}),
        (3, "examples.parquet", 128, {"no_action": {"stars": 2, "step": "view"}}),
        (4, "examples.parquet", 0.5, {"negative_rate": 0.5, "combine": {"watch": "last", "bid": "max"}}),
    ],
)
def test_bad_traffic_gives_the_same_examples_counts_and_dead_letters(
    tmp_path, monkeypatch, seed, name, memory_mb, settings
):
    monkeypatch.setattr(logs, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr(schema, "_PARSED_AT_ONCE", 20)
    nothing = {"no_action": {}} if "labels" in settings else {}
    settings = write_traffic(tmp_path, seed) | value_cases.SETTINGS | nothing | settings
    output, dead = tmp_path / name, tmp_path / "dead.jsonl"
    counts = join(**settings, output=output, dead_letter=dead, memory_mb=memory_mb)
    reference = JoinByRecord(**settings)
    if name.endswith(".jsonl"):
        assert output.read_bytes().splitlines() == reference.examples
    else:
        expected, table = reference.table(), pq.read_table(output)
        assert sorted(table.column_names) == sorted(expected.column_names)
        assert table.select(expected.column_names).equals(expected)
    assert counts == reference.counts
    assert gist(dead.read_bytes().splitlines()) == gist(reference.dead_letters)
    assert min(counts.positives, counts.duplicates, counts.ignored, counts.late, counts.orphaned) > 0


def gist(letters):
    """How the end of a detail spells a bad value depends on the values that were read with it."""
    return Counter(str(each | {"detail": each["detail"][:18]}) for each in map(json.loads, letters))


def assert_same_table(records):
    texts, plain, ours = pa.array(map(json.dumps, records), STRING), InferredSchema(), schema.JsonSchema()
    records = parsed(texts)
    plain.observe(records)
    ours.observe_json(texts)
    (table, misfits), (expected, expected_misfits) = ours.tabulate_json(texts), plain.tabulate(records)
    table.validate(full=True)
    assert (table.schema, table.to_pylist(), misfits) == (
        expected.schema,
        expected.to_pylist(),
        expected_misfits,
    )


def test_any_value_after_any_others_gives_the_same_column(monkeypatch):
    monkeypatch.setattr(schema, "_PARSED_AT_ONCE", 1)
    odd = [value for _, rare in FIELDS.values() for value in rare if value != 1e300]
    odd += [-(2**63), 2**63 - 1, -(2**53) - 1, "1", [-(2**63)], [None, None], [{}], ["a"]]
    for usual in [*(usual for usual, _ in FIELDS.values()), [[]], [[True]], [2**53 + 1]]:
        columns = {f"c{n}": [*usual, *usual, value, usual[0]] for n, value in enumerate(odd)}
        are_lists = any(type(value) is list for value in usual)
        fitting = {name: own for name, own in columns.items() if (type(own[-2]) is list) == are_lists}
        for own in (columns, fitting):
            assert_same_table([dict(zip(own, row, strict=True)) for row in zip(*own.values(), strict=True)])


def test_made_up_names_do_not_crowd_out_the_real_ones():
    assert_same_table([{f"made up {n}": n for n in range(MOST_COLUMNS)}, {"x": 2}, {"x": 3}])


def test_rows_of_any_type_become_the_same_json():
    ticks = pa.array([0, T, 1000 * T + 1, T * 10**6, None, -1])
    columns = {
        'a "name"': pa.array([1, -(2**63), None, 0, 5, 6]),
        "unsigned": pa.array([2**64 - 1] * 6, pa.uint64()),
        "flag": [True, False, None] * 2,
        "double": [1e16, 1e-5, math.nan, None, -0.0, math.inf],
        "single": pa.array([0.1, None, 3] * 2, pa.float32()),
        "text": ["", "é😀\x7f", 'a"', "\\", "\n\0", None],
        "coded": pa.array(["a", None, "b"] * 2).dictionary_encode(),
        "lists": [[[0.1], None, []], None, []] * 2,
        "pairs": pa.array([["a", None], None] * 3, pa.list_(pa.string(), 2)),
        "struct": [{"a": 1, "b": ["c"]}, None, {"a": None}] * 2,
        "map": pa.array([[("a", 1)], None] * 3, pa.map_(pa.string(), pa.int64())),
        "bytes": [b"\xff", None] * 3,
        "nothing": [None] * 6,
        "day": [datetime.date(2024, 1, 31), None] * 3,
        "decimal": [decimal.Decimal("1.50")] * 6,
        "uuid": pa.array([uuid.UUID(int=7).bytes] * 6, pa.uuid()),
        "s": pa.array([T, None] * 3, pa.timestamp("s")),
        "ms": pa.array([1000 * T, 1000 * T + 10] * 3, pa.timestamp("ms", "UTC")),
        "ns": pa.array([10**9 * T + n for n in (0, 1, 10**3, 10**6, 10**8, 10)], pa.timestamp("ns", "UTC")),
        **{f"us {zone}": ticks.cast(pa.timestamp("us", zone)) for zone in (None, "UTC", "Asia/Tokyo")},
    }
    for table in (pa.table(columns), pa.table(columns).slice(2, 3)):
        assert dumped_rows(table).to_pylist() == [to_json(row).decode() for row in table.to_pylist()]


def test_digests_are_those_of_hashlib():
    ids = pa.array(["é" * (size // 2) + "x" * (size % 2) for size in [*range(260), 1024]], STRING)
    blake2b(*packed(ids), digests := np.empty(len(ids), np.uint64), np.empty((3, 16), np.uint64))
    expected = (hashlib.blake2b(id.encode(), digest_size=8).digest() for id in ids.to_pylist())
    assert digests.tobytes() == b"".join(expected)


def test_sums_are_those_of_fsum():
    rng = np.random.default_rng(0)
    bounds = offsets_of(rng.integers(1, 9, 5000))
    # Powers of two about 53 bits apart make sums that lie at or beside a tie.
    values = rng.choice([-3, -1, 0, 1, 1.1], bounds[-1]) * 2.0 ** rng.choice(
        [-106, -54, -53, 0, 1, 53], bounds[-1]
    )
    expected = [math.fsum(group) for group in np.split(values, bounds[1:-1])]
    exact_sums(values, bounds, sums := np.empty(len(expected)))
    assert sums.tobytes() == np.array(expected).tobytes()
