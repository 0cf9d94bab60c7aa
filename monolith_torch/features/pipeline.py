"""The one pipeline from raw columns to ids and floats, for training, prediction, serving and Spark."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from monolith_torch.durations import Duration, to_seconds
from monolith_torch.errors import InputError
from monolith_torch.features.checks import check_features, to_statistic
from monolith_torch.features.columns.ids import read_ids
from monolith_torch.features.columns.kept import keep_text, keep_vectors
from monolith_torch.features.columns.raw import ID_RULES, RawColumns
from monolith_torch.features.columns.revisions import REVISIONS, read_revisions, revision_columns
from monolith_torch.features.columns.tabulation import tabulate
from monolith_torch.features.columns.times import read_times
from monolith_torch.features.columns.values import (
    NEGATIVE_RATE,
    read_negative_rates,
    read_weights,
)
from monolith_torch.features.derived import DerivedSpec, Lookup, gives_numbers
from monolith_torch.features.encoded import encode_features, kept_name
from monolith_torch.features.labels import Label, encode_labels
from monolith_torch.features.past.history import History
from monolith_torch.features.past.plan import PastPlan
from monolith_torch.features.past.statistics import Statistic
from monolith_torch.features.plain_form import to_plain, to_spec
from monolith_torch.features.sides import Sides
from monolith_torch.features.specs import (
    ColumnSpec,
    Id,
    IdSpec,
    Number,
    NumberSpec,
    Spec,
    Vector,
    delimiters,
    id_columns,
)

Entries = Iterable[str | Mapping[str, Any] | Spec]
Labels = Iterable[str | Mapping[str, Any] | Label]

# What encoded examples call these two, apart from any feature of the same column.
WEIGHT, GROUP = "example:weight", "example:group"
NO_GROUP = np.iinfo(np.int64).min

_FORMAT = 1
_OPTIONAL = ("time_format", "weight", "group", "delay")


def _listed(entries: Any) -> list[Any]:
    return [entries] if isinstance(entries, str | Mapping | Spec | Label) else list(entries or ())


@dataclass(frozen=True, init=False, repr=False)
class Features:
    """What a model reads from each row, and what it predicts.

    An entry is a column's name, a spec such as `Bag("genres")`, or a spec as a dict. `time_format` says how
    the timestamp is written: a pattern such as "%y%m%d%H", "spreadsheet" or "seconds". `weight` names a
    column that says how much each example counts, and `group` one of ids, such as the user, for `gauc`.
    An event counts for histories and statistics from `delay` after its time.

    `labels` holds the labels' names, and `label_specs` a `Label` for each. `histories` are those among `ids`.
    `id_rules` is the version of the rules by which text becomes an id: a saved model keeps those that it was
    trained under. A retrieval model fills in `sides`, and its query's side knows the `whole`.

    >>> features = Features(ids=["user", {"kind": "bag", "name": "tags"}], labels=["click"])
    >>> features.encode(features.tabulate({"user": 7, "tags": ["1|2", None]}), labelled=False).to_pydict()
    {'user': [[7], [7]], 'tags': [[1, 2], []]}
    """

    ids: tuple[IdSpec, ...]
    numbers: tuple[NumberSpec, ...]
    labels: tuple[str, ...]
    timestamp: str | None
    statistics: tuple[Statistic, ...]
    time_format: str | None
    weight: str | None
    group: str | None
    delay: float | None
    histories: tuple[History, ...]
    label_specs: tuple[Label, ...]
    id_rules: int
    sides: Sides | None
    whole: "Features | None" = dataclasses.field(compare=False)

    def __init__(
        self,
        ids: Entries = (),
        numbers: Entries = (),
        labels: Labels = (),
        timestamp: str | None = None,
        statistics: Entries = (),
        time_format: str | None = None,
        weight: str | None = None,
        group: str | None = None,
        delay: Duration | None = None,
        *,
        histories: Entries = (),
        label_specs: Iterable[Label] = (),
        id_rules: int = ID_RULES,
        sides: Sides | Mapping[str, Any] | None = None,
        whole: "Features | None" = None,
    ) -> None:
        """`label_specs` say what names in `labels` stand for, so that `dataclasses.replace` keeps them."""
        fields = vars(self)
        specs = [to_spec(entry, "ids") for entry in (*_listed(histories), *_listed(ids))]
        fields["histories"] = tuple(spec for spec in specs if isinstance(spec, History))
        specs = [spec for spec in specs if not isinstance(spec, History)]
        specs += [to_spec(entry, "numbers") for entry in _listed(numbers)]
        # A lookup of numbers is among the numbers, wherever it was listed.
        fields["ids"] = tuple(spec for spec in specs if not gives_numbers(spec))
        fields["numbers"] = tuple(filter(gives_numbers, specs))
        known = {spec.name: spec for spec in label_specs}
        entries = (known.get(entry, entry) if isinstance(entry, str) else entry for entry in _listed(labels))
        fields["label_specs"] = tuple(map(Label.of, entries))
        fields["labels"] = tuple(spec.name for spec in self.label_specs)
        fields["timestamp"] = timestamp
        fields["statistics"] = tuple(to_statistic(self, entry) for entry in _listed(statistics))
        fields.update(time_format=time_format, weight=weight, group=group, id_rules=id_rules, whole=whole)
        fields["delay"] = None if delay is None else to_seconds(delay, "delay") or None
        fields["sides"] = Sides(**sides) if isinstance(sides, Mapping) else sides
        check_features(self, [NEGATIVE_RATE, WEIGHT, GROUP, REVISIONS])

    def __repr__(self) -> str:
        """A plain column goes by its name, as it would be given."""

        def brief(entries: Any) -> Any:
            if not isinstance(entries, tuple):
                return entries
            return [
                e.name if isinstance(e, Spec) and e in (Id(e.name), Number(e.name)) else e for e in entries
            ]

        parts = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del parts["whole"]
        parts["id_rules"] = self.id_rules != ID_RULES and self.id_rules
        parts["labels"] = [s.name if s == Label.of(s.name) else s for s in parts.pop("label_specs")]
        return f"Features({', '.join(f'{name}={brief(part)!r}' for name, part in parts.items() if part)})"

    @cached_property
    def past(self) -> PastPlan:
        return self.whole.past if self.whole else PastPlan(self)

    @cached_property
    def id_names(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.ids)

    @cached_property
    def number_names(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.numbers)

    @cached_property
    def number_places(self) -> dict[str, slice]:
        """The columns of `Batch.numbers` that each number or vector has."""
        ends = accumulate(spec.size for spec in self.numbers)
        return {spec.name: slice(end - spec.size, end) for spec, end in zip(self.numbers, ends, strict=True)}

    @cached_property
    def number_width(self) -> int:
        return sum(spec.size for spec in self.numbers)

    @cached_property
    def tables(self) -> dict[str, str]:
        """The table of each id feature."""
        return {spec.name: spec.table or spec.name for spec in self.ids}

    @cached_property
    def sequences(self) -> dict[str, int]:
        """The length of each id feature that keeps an order."""
        lengths: dict[str, int] = {}
        for spec in self.ids:
            if length := spec.sequence_length(lengths):
                lengths[spec.name] = length
        return lengths

    @cached_property
    def amounts(self) -> tuple[str, ...]:
        """The columns that statistics sum."""
        return tuple(dict.fromkeys(spec.of for spec in self.statistics if spec.kind == "sum" and spec.of))

    @cached_property
    def column_specs(self) -> tuple[ColumnSpec, ...]:
        """Every reading of a raw column, with those that crosses and lookups make on their own."""
        specs: tuple[IdSpec | NumberSpec, ...] = (*self.ids, *self.numbers)
        return tuple(
            read
            for spec in specs
            for read in spec.reads()
            if not (isinstance(spec, DerivedSpec) and read.name in self.id_names)
        )

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The raw columns that prediction needs."""
        return tuple(dict.fromkeys(spec.column for spec in self.column_specs))

    @cached_property
    def labelled_columns(self) -> tuple[str, ...]:
        """The raw columns that training needs."""
        others = [self.timestamp, *self.amounts, self.weight, self.group]
        return tuple(
            dict.fromkeys([*self.columns, *(s.column for s in self.label_specs), *filter(None, others)])
        )

    def readable_columns(self, labelled: bool = True) -> tuple[str, ...]:
        """The raw columns that are needed, and then those that are read if they are there."""
        filled = [*(spec.column for spec in self.label_specs), *self.amounts, *filter(None, [self.weight])]
        joined = (NEGATIVE_RATE, *revision_columns(filled))
        needed = (*self.labelled_columns, *joined) if labelled else self.columns
        return tuple(dict.fromkeys([*needed, *self.past.optional_columns(labelled)]))

    @cached_property
    def id_columns(self) -> frozenset[str]:
        """The raw columns whose values are ids."""
        given = (each.id_columns for each in self.past.given.values())
        return id_columns(self.column_specs).union(filter(None, [self.group]), *given)

    @cached_property
    def delimiters(self) -> dict[str, str]:
        """What splits the text of each raw column of bags, of vectors or of a history's fields."""
        given = {name: own for each in self.past.given.values() for name, own in each.delimiters.items()}
        return given | delimiters(self.column_specs)

    @cached_property
    def vector_columns(self) -> dict[str, int]:
        """The size of each raw column of vectors."""
        return {spec.column: spec.size for spec in self.column_specs if isinstance(spec, Vector)}

    @cached_property
    def item_side(self) -> "Features":
        assert self.sides is not None
        return self.sides.item_side(self)

    @cached_property
    def item_statistics(self) -> list[str]:
        """For retrieval: those of the item's side."""
        return [s.name for s in self.statistics if self.sides and s.keys[0] in self.item_side.id_names]

    @cached_property
    def query_side(self) -> "Features":
        assert self.sides is not None
        return self.sides.query_side(self)

    def replacing(self, change: Callable[[Any], Any]) -> "Features":
        """These features with `change` applied to each of `ids` and `numbers`."""
        ids, numbers = (tuple(map(change, specs)) for specs in (self.ids, self.numbers))
        return dataclasses.replace(self, ids=ids, numbers=numbers)

    def plus(
        self,
        *,
        ids: Entries = (),
        numbers: Entries = (),
        statistics: Entries = (),
        delay: Duration | None = None,
    ) -> "Features":
        """These features, and then more."""
        return dataclasses.replace(
            self,
            ids=(*self.ids, *_listed(ids)),
            numbers=(*self.numbers, *_listed(numbers)),
            statistics=(*self.statistics, *_listed(statistics)),
            delay=self.delay if delay is None else to_seconds(delay, "delay"),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "ids": [to_plain(spec) for spec in self.ids],
            "numbers": [to_plain(spec) for spec in self.numbers],
            "labels": [spec.to_plain() for spec in self.label_specs],
            "timestamp": self.timestamp,
            "statistics": [to_plain(spec) for spec in self.statistics],
            **({"histories": [to_plain(spec) for spec in self.histories]} if self.histories else {}),
            **{key: getattr(self, key) for key in _OPTIONAL if getattr(self, key)},
            **({"id_rules": self.id_rules} if self.id_rules > 1 else {}),
            **({"sides": self.sides.to_plain()} if self.sides else {}),
        }

    def agrees_with(self, saved: "Features") -> bool:
        """Whether these are the features that `saved` were made from, by a model or an earlier version."""
        own, other = ({**each.to_json(), "id_rules": []} for each in (self, saved))
        for entry in (*own["ids"], *other["ids"]):
            entry.pop("padding", None)
        if self.sides is None:
            other.pop("sides", None)
        if not self.histories:
            other.pop("histories", None)
        return own == other

    def arrays(self) -> dict[str, np.ndarray]:
        """The side tables, which are too bulky for `to_json`."""
        tables = {
            s.name: s.contents for s in (*self.ids, *self.numbers) if isinstance(s, Lookup) and s.contents
        }
        return {f"{name}.{part}": array for name in tables for part, array in tables[name].arrays().items()}

    @classmethod
    def from_json(
        cls, plain: Mapping[str, Any], arrays: Mapping[str, np.ndarray] | None = None
    ) -> "Features":
        settings: dict[str, Any] = {"id_rules": 1, **plain} if "format" in plain else dict(plain)
        if (version := settings.pop("format", _FORMAT)) != _FORMAT:
            raise InputError(f"the features are saved in format {version}, and this version reads {_FORMAT}")
        known = [
            field.name for field in dataclasses.fields(cls) if field.name not in ("label_specs", "whole")
        ]
        for key in settings.keys() - known:
            raise InputError(f"features have no setting {key!r}; there are {', '.join(known)}")
        for section in ("ids", "numbers"):
            settings[section] = [to_spec(entry, section, arrays) for entry in _listed(settings.get(section))]
        return cls(**settings)

    def tabulate(self, data: Any) -> pa.Table:
        """The raw columns of an Arrow table, a DataFrame, a mapping of columns or a list of records.

        In a mapping, a scalar stands for every row, and so does one list for a bag or a vector. Columns
        that no feature, label or timestamp reads are left out.
        """
        return tabulate(data, self.readable_columns(), self.id_columns, self.delimiters)

    def encode(self, raw: pa.Table, *, labelled: bool = True) -> pa.Table:
        """A list of int64 for each id feature and a float32 for each number: see `encoded`.

        With `labelled`, also each label as float32, the timestamp as float64 unix seconds, the summed
        columns, weight, group, `negative_rate`, any revisions and what a catalogue keeps. The first bad value
        raises `BadValueError`.
        """
        columns = RawColumns(raw, self.id_rules)
        encoded = self._encode(columns, labelled)
        columns.raise_first()
        return encoded

    def encode_valid(self, raw: pa.Table, *, labelled: bool = True) -> tuple[pa.Table, dict[int, str]]:
        """The encoding of the good rows, and what is wrong with each other row.

        An absent column counts as missing values, so a record fares the same in any batch of a stream.
        """
        for name in self.labelled_columns:
            if name not in raw.column_names:
                raw = raw.append_column(name, pa.nulls(len(raw)))
        columns = RawColumns(raw, self.id_rules)
        encoded = self._encode(columns, labelled)
        if reasons := columns.reasons():
            encoded = encoded.take(np.delete(np.arange(len(raw)), list(reasons)))
        return encoded, reasons

    def keep(self, columns: RawColumns) -> dict[str, pa.Array]:
        """Each raw column that these features read, in the form of `columns.kept`."""
        return {
            name: keep_vectors(columns, name, self.vector_columns[name])
            if name in self.vector_columns
            else keep_text(columns, name, self.delimiters.get(name))
            for name in self.columns
        }

    def _encode(self, columns: RawColumns, labelled: bool) -> pa.Table:
        encoded = encode_features(columns, self.ids, self.numbers, self.sequences)
        floats: dict[str, np.ndarray] = {}
        if labelled:
            floats |= encode_labels(self.label_specs, columns)
            if self.timestamp:
                floats[self.timestamp] = read_times(columns, self.timestamp, self.time_format)
            if self.weight:
                floats[WEIGHT] = read_weights(columns, self.weight)
            if self.group:
                groups = read_ids(columns, self.group)
                floats[GROUP] = np.full(len(columns.raw), NO_GROUP)
                floats[GROUP][groups.lengths > 0] = groups.ids
            floats[NEGATIVE_RATE] = read_negative_rates(columns)
            if (
                revisions := read_revisions(columns, self.label_specs, self.amounts, self.weight)
            ) is not None:
                encoded[REVISIONS] = revisions
            if self.sides:
                encoded |= {kept_name(name): kept for name, kept in self.item_side.keep(columns).items()}
        encoded |= self.past.encode(columns, labelled)
        return pa.Table.from_arrays([*encoded.values(), *map(pa.array, floats.values())], [*encoded, *floats])
