"""Random logs, and what each of their rows may know, worked out the slow and obvious way."""

import itertools
import math
from bisect import bisect_right

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

import monolith_torch as mt
from monolith_torch.data.source import Chunk, size_after
from monolith_torch.features import Bag, History, Label, Statistic

START = 1.7e9
HISTORIES = [
    History("recent", key="user", of=["item", "click", "price", "tags"], length=5, ids_per_event=2),
    History("clicked", key=["user", "item"], of=["row"], length=3, given="click"),
]
STATISTICS = [
    Statistic("rate", key="tags", smoothing=5),
    Statistic("count", key="user", kind="count"),
    Statistic("sales", key="item", kind="sum", of="paid"),
    Statistic("often", key=["user", "item"], kind="count", given="click", half_life=17),
    Statistic("lately", key="user", half_life=23),
    Statistic("due", key=["user", "item"], kind="since"),
]


def features_of(histories=HISTORIES, statistics=STATISTICS, **options):
    ids, labels = ["row", "user", "item", Bag("tags"), *histories], [Label("click")]
    return mt.Features(ids, ["price"], labels, **{"timestamp": "at", "statistics": statistics} | options)


def random_log(seed, rows=200, users=8, seconds=60):
    """In no order, with ties, repeated events, sampled negatives and missing values."""
    random = np.random.default_rng(seed)

    def with_gaps(values):
        return pd.array(np.where(random.random(rows) < 0.05, None, values), dtype="Int64")

    log = pd.DataFrame(
        {
            "user": with_gaps(random.integers(users, size=rows)),
            "item": with_gaps(random.integers(4, size=rows)),
            "tags": [random.choice(6, random.integers(4), replace=False).tolist() for _ in range(rows)],
            "price": random.integers(-3, 9, rows) / 2,
            "paid": random.integers(20, size=rows),
            "click": with_gaps(random.integers(2, size=rows)),
            "negative_rate": random.choice([1, 0.25], rows),
            "at": START + random.integers(seconds, size=rows),
        }
    )
    log = log.iloc[random.integers(rows, size=rows)].reset_index(drop=True)
    return log.assign(row=log.index)


def records(log):
    return [{k: None if v is pd.NA else v for k, v in row.items()} for row in log.to_dict("records")]


def keys_of(spec, row):
    values = ([row[name]] if not isinstance(row[name], list) else row[name] for name in spec.keys)
    return [key for key in itertools.product(*values) if None not in key]


def expected(features, row, others, lifetime=math.inf):
    """What `row` sees of the rows `others`, which are in the order of their coming."""

    def known(other):
        return other["at"] + max(features.delay or 0, other.get("label_delay", 0))

    def before(spec, key):
        events = [
            other
            for other in sorted(others, key=known)
            if known(other) < row["at"]
            and (key is None or key in keys_of(spec, other))
            and (spec.given is None or other["click"] == 1)
            and (getattr(spec, "kind", "") != "rate" or other["click"] is not None)
        ]
        times = [event["at"] for event in events] + [row["at"]]
        gaps = [n for n in range(1, len(times)) if key and times[n] - times[n - 1] > lifetime]
        return events[max(gaps, default=0) :]

    def total(spec, events, column=None):
        return sum(
            (1 if event["click"] == 1 else 1 / event.get("negative_rate", 1))
            * (event[column] if column else 1)
            * 0.5 ** ((row["at"] - event["at"]) / (spec.half_life or math.inf))
            for event in events
        )

    def figure(spec, events):
        if spec.kind == "since":
            return row["at"] - max(event["at"] for event in events) if events else -1
        if spec.kind != "rate":
            return total(spec, events, spec.of)
        prior = (total(spec, before(spec, None), "click") + 0.5) / (total(spec, before(spec, None)) + 1)
        return (total(spec, events, "click") + spec.smoothing * prior) / (
            total(spec, events) + spec.smoothing
        )

    seen = {}
    for spec in features.statistics:
        figures = (figure(spec, before(spec, key)) for key in keys_of(spec, row))
        # A figure that lies on a boundary may be rounded to either side.
        seen[spec.name] = [
            {bisect_right(spec.boundaries, f * by) for by in (1 - 1e-9, 1 + 1e-9)} for f in figures
        ]
    for spec in features.histories:
        events = [event for key in keys_of(spec, row) for event in before(spec, key)][-spec.length :]
        for name in spec.of:
            values = (event[name][:2] if name == "tags" else [event[name]] for event in events)
            seen[f"{spec.name}.{name}"] = [[each for each in own if each is not None] for own in values]
        seen[f"{spec.name}.since"] = [[int(math.log2(1 + row["at"] - event["at"]))] for event in events]
    return seen


def observed(past, place):
    """The same of one row of a batch."""
    seen = {name: own.take(np.array([place])).ids.tolist() for name, own in past.buckets.items()}
    for history, events in past.take(np.array([place])).histories.items():
        count = events.lengths[0]
        for name, own in events.ids().items():
            places = count - 1 - own.with_positions().positions
            seen[name] = [own.ids[places == at].tolist() for at in range(count)]
        if "price" in events.layout.spec.of:
            seen[f"{history}.price"] = events.numbers("price")[events.mask, None].tolist()
    return seen


def assert_sees(seen, wanted):
    assert seen.keys() == wanted.keys()
    for name, own in wanted.items():
        if own and isinstance(own[0], set):
            assert all(each in allowed for each, allowed in zip(seen[name], own, strict=True)), name
        else:
            assert seen[name] == own, name


def assert_all_see(features, seen, log, lifetime=math.inf):
    """`seen` has pairs of a row's number and what it saw."""
    rows = {row["row"]: row for row in records(log)}
    wanted = {number: expected(features, rows[number], rows.values(), lifetime) for number in dict(seen)}
    assert seen
    for number, own in seen:
        assert_sees(own, wanted[number])


class Witness(mt.models.Model):
    """It notes what each row saw."""

    def __init__(self, features, table=None):
        super().__init__(features, 2, table=table)
        self.output, self.seen = torch.nn.Linear(self.input_width, 1), []

    def forward(self, batch):
        past = self.past_of(batch)
        self.seen += [
            (row, observed(past, place)) for place, row in enumerate(batch.ragged("row").ids.tolist())
        ]
        return super().forward(batch)

    def forward_dense(self, vectors, numbers):
        return self.output(torch.cat([vectors, numbers], dim=1))


def witnessed(features, table=None, **options):
    torch.manual_seed(0)
    return mt.Trainer(Witness(features, table), **{"batch_size": 32, "progress": False} | options)


class Replayed:
    """A stream of a log's rows, dealt into two partitions if there are several workers."""

    rows, fingerprint = None, "replayed"

    def __init__(self, log, features):
        self.features, self._examples = features, features.encode(features.tabulate(log))

    def read(self, batch_size, position, share):
        own = self._examples.take(pa.array(range(share.index, len(self._examples), share.count)))
        name, size = f"partition {share.index}", size_after(batch_size, 0)
        for start in range(position.get(name, 0), len(own), size):
            yield Chunk(own.slice(start, size), {name: min(start + size, len(own))}, len(own) - start)
        yield Chunk(own.slice(0, 0), {}, 0)

    def acknowledge(self, position):
        pass
