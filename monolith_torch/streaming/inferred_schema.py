"""JSON records as Arrow tables, with types that hold every value exactly."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import pyarrow as pa

from monolith_torch.data.kafka.records import Record
from monolith_torch.extras import needs_extra

with needs_extra("kafka"):
    import orjson

MOST_COLUMNS = 2000

# Integers that a float64, and that even an int64, cannot hold.
_LONG, _HUGE = "long", "huge"
_TYPES: list[tuple[set[Any], pa.DataType]] = [
    ({bool}, pa.bool_()),
    ({int, _LONG}, pa.int64()),
    ({int, float}, pa.float64()),
]


class InferredField:
    def __init__(self) -> None:
        self.lists = self.scalars = 0
        self.scalar_kinds: set[Any] = set()
        self.item_kinds: set[Any] = set()

    def observe(self, values: list[Any]) -> None:
        counts = Counter(map(type, values))
        self.lists += counts[list]
        self.scalars += len(values) - counts[list] - counts[type(None)]
        self.scalar_kinds |= _kinds(values) - {list}
        if counts[list]:
            self.item_kinds |= _kinds([item for value in values if type(value) is list for item in value])

    @property
    def is_list(self) -> bool:
        return self.lists > self.scalars

    def type_of(self, lists: bool) -> pa.DataType | None:
        """What holds all its lists, or all its single values. None until there has been a value."""
        if not (kinds := self.item_kinds if lists else self.scalar_kinds):
            return None
        kind = next((kind for held, kind in _TYPES if kinds <= held), pa.string())
        return pa.list_(kind) if lists else kind

    def misfit(self, name: str) -> str:
        return f"its {name!r} is {'not ' * self.is_list}a list, unlike that of most records"

    def to_arrow(self, values: list[Any]) -> pa.Array:
        kind = self.type_of(self.is_list) or (pa.list_(pa.string()) if self.is_list else pa.string())
        with suppress(pa.ArrowTypeError):
            return pa.array(values, kind)
        return pa.array([v and list(map(_text, v)) if self.is_list else _text(v) for v in values], kind)


class InferredSchema:
    """Learns the fields of records, and then makes tables of them.

    A field of one type keeps it, and one of mixed types becomes text, in which a number or an id reads as it
    did. A field holds lists or single values, whichever most records have.
    """

    def __init__(self) -> None:
        self.columns: defaultdict[str, InferredField] = defaultdict(InferredField)

    def observe(self, records: Sequence[Record]) -> None:
        # The commonest first, so that a record with made-up names cannot crowd out the real ones.
        for name, _ in Counter(chain.from_iterable(records)).most_common():
            if name in self.columns or len(self.columns) < MOST_COLUMNS:
                self.columns[name].observe([record.get(name) for record in records])

    def tabulate(self, records: Sequence[Record]) -> tuple[pa.Table, dict[int, str]]:
        """A table of the records that fit, which must have been observed, and why each other does not."""
        misfits = {}
        if len(self.columns) == MOST_COLUMNS:
            reason = f"its fields would make more than {MOST_COLUMNS} columns"
            misfits = {
                row: reason for row, fields in enumerate(records) if fields.keys() - self.columns.keys()
            }
        for name, column in self.columns.items():
            if column.lists and column.scalars:
                for row, record in enumerate(records):
                    if record.get(name) is not None and (type(record[name]) is list) != column.is_list:
                        misfits[row] = column.misfit(name)
        fitting = [record for row, record in enumerate(records) if row not in misfits]
        arrays = [column.to_arrow([r.get(name) for r in fitting]) for name, column in self.columns.items()]
        return pa.table(arrays, list(self.columns)), misfits


def _kinds(values: list[Any]) -> set[Any]:
    kinds: set[Any] = set(map(type, values)) - {type(None)}
    if int in kinds:
        largest = max(abs(value) for value in values if type(value) is int)
        if largest > 2**53:
            kinds.add(_LONG if largest < 2**63 else _HUGE)
    return kinds


def _text(value: Any) -> str | None:
    return value if value is None or type(value) is str else orjson.dumps(value).decode()
