"""The one set of cases for the joiner, over files and over topics, and for the Flink job.

No case depends on when its records arrive. Each has request ids of its own, so all run in one job.
"""

import json
from collections import Counter
from dataclasses import dataclass, field

T = 1_700_000_000
WINDOW = 10
LABELS = ["click", "buy"]


def request(id, time=0, **fields):
    return {"request_id": id, "timestamp": T + time, **fields}


def action(id, time, name="click", **fields):
    return {"request_id": id, "timestamp": T + time, "action": name, **fields}


def example(id, time=0, click=0, buy=0, **fields):
    return {
        **request(id, time, **fields),
        "click": click,
        "buy": buy,
        "negative_rate": 1.0,
        "label_delay": WINDOW,
    }


@dataclass
class Case:
    features: list = field(default_factory=list)
    actions: list = field(default_factory=list)
    examples: list = field(default_factory=list)
    # (reason, record)
    dead: list = field(default_factory=list)


def malformed(side, *records):
    return Case(**{side: list(records)}, dead=[("malformed", record) for record in records])


FIELDS = {"user": 2**64 - 1, "item": "0196", "title": 'é "}\n', "tags": [1, 2], "price": 0.1, "gone": None}
CASES = {
    "no action": Case([request("a")], [], [example("a")]),
    "a click": Case([request("b")], [action("b", 3)], [example("b", click=1)]),
    "both labels": Case([request("c")], [action("c", 9, "buy"), action("c", 1)], [example("c", 0, 1, 1)]),
    "an action that is no label": Case([request("d")], [action("d", 1, "scroll")], [example("d")]),
    "at the window's end": Case([request("e")], [action("e", WINDOW)], [example("e", click=1)]),
    "just past the window": Case(
        [request("f")], [action("f", 10.01)], [example("f")], [("late", action("f", 10.01))]
    ),
    "a click from a slower clock": Case([request("g")], [action("g", -2)], [example("g", click=1)]),
    "a click from long before": Case(
        [request("h")], [action("h", -11)], [example("h")], [("orphaned", action("h", -11))]
    ),
    "a repeated request": Case(
        [request("i", n=1), request("i", n=1), request("i", 4, n=2)],
        [action("i", 5)],
        [example("i", click=1, n=1)],
    ),
    "a repeated click": Case(
        [request("j")], [action("j", 1)] * 2 + [action("j", 2)], [example("j", click=1)]
    ),
    "orphans": Case(
        [], [action("k", 1), action("k", 2)], [], [("orphaned", action("k", 1)), ("orphaned", action("k", 2))]
    ),
    "an id as a number and as text": Case([request(17)], [action("17", 1)], [example(17, click=1)]),
    "values pass unchanged": Case([request("l", **FIELDS)], [], [example("l", **FIELDS)]),
    "a label in the request is not believed": Case(
        [request("m", click=1, negative_rate=9)], [], [example("m")]
    ),
    "malformed requests": malformed(
        "features",
        b"not json",
        b'{"request_id": "n", "timestamp": 1700000000',
        b"[1, 2]",
        b'{"request_id": "n", "timestamp": 1700000000, "price": NaN}',
        {"timestamp": T},
        {"request_id": "o"},
        {"request_id": "p", "timestamp": "soon"},
        {"request_id": "q", "timestamp": 4_000_000_000},
        request(1.5),
        request("x" * 257),
    ),
    "malformed actions": malformed("actions", b"{", request("r"), action("s", 0, ["click"])),
}


def records(side, cases=CASES):
    return [record for case in cases.values() for record in getattr(case, side)]


def to_line(record):
    return record if isinstance(record, bytes) else json.dumps(record).encode()


def write_lines(path, records):
    path.write_bytes(b"".join(to_line(record) + b"\n" for record in records))
    return path


def read_lines(*paths):
    return [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]


def check(examples, dead_letters, cases=CASES):
    def by_id(records):
        return sorted(records, key=lambda record: str(record["request_id"]))

    assert by_id(examples) == by_id(records("examples", cases))
    expected = Counter((reason, to_line(record).decode()) for reason, record in records("dead", cases))
    assert Counter((letter["reason"], letter["record"]) for letter in dead_letters) == expected
    assert all(letter["detail"] for letter in dead_letters)
