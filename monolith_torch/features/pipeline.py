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

# Column names in encoded examples. The prefix keeps them apart from a feature that reads the same column.
WEIGHT, GROUP = "example:weight", "example:group"
NO_GROUP = np.iinfo(np.int64).min

_FORMAT = 1
_OPTIONAL = ("time_format", "weight", "group", "delay")


def _listed(entries: Any) -> list[Any]:
    return [entries] if isinstance(entries, str | Mapping | Spec | Label) else list(entries or ())


@dataclass(frozen=True, init=False, repr=False)
class Features:
    """The features that a model reads from each row, and the labels that it predicts.

    The same pipeline encodes rows in training, prediction and serving, and it is saved with the model.
    Each feature is given as a column name, a spec such as `Bag("genres")`, or a dict of a spec's arguments
    with its `kind`. The attributes `ids`, `numbers`, `statistics` and `histories` hold the resulting specs.
    The attribute `labels` holds the labels' names, and `label_specs` a `Label` for each.

    Args:
        ids: The categorical features, and any histories.
        numbers: The numeric features.
        labels: The targets. A plain name is a binary label that is 0 or 1 in every row. A `Label`, or a dict
            of its arguments, describes any other.
        timestamp: The column with the time of each row.
        statistics: The running statistics, each a `Statistic` or a dict of its arguments.
        time_format: How the timestamp is written, if it is not ISO 8601 or unix time. It is a `strptime`
            pattern such as `%y%m%d%H`, `spreadsheet` for day numbers, or `seconds` from any origin.
        weight: The column with the weight of each example.
        group: The id column, such as the user, within which grouped metrics such as `gauc` are computed.
        delay: How long after its timestamp an event becomes visible to histories and statistics. It is in
            seconds, or text such as `1h`.
        histories: `History` features. Listing them in `ids` has the same effect.
        label_specs: The `Label` that a plain name in `labels` stands for, if one has that name.
        id_rules: The version of the rules that turn text into ids. A saved model keeps the version that it
            was trained with.
        sides: For retrieval, which features describe the item and which the query. The model sets it.
        whole: For retrieval, the full features of which these are the query's side. It is set internally.

    Raises:
        InputError: If there is no feature, an entry is invalid, a name is used twice, or a feature reads a
            label's column.

    Examples:
        >>> features = Features(ids=["user", {"kind": "bag", "name": "tags"}], labels=["click"])
        >>> raw = features.tabulate({"user": 7, "tags": ["1|2", None]})
        >>> features.encode(raw, labelled=False).to_pydict()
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
        fields = vars(self)
        specs = [to_spec(entry, "ids") for entry in (*_listed(histories), *_listed(ids))]
        fields["histories"] = tuple(spec for spec in specs if isinstance(spec, History))
        specs = [spec for spec in specs if not isinstance(spec, History)]
        specs += [to_spec(entry, "numbers") for entry in _listed(numbers)]
        # A numeric lookup goes in `numbers`, even if it was listed in `ids`.
        fields["ids"] = tuple(spec for spec in specs if not gives_numbers(spec))
        fields["numbers"] = tuple(filter(gives_numbers, specs))
        # `dataclasses.replace` passes the labels as names, and their specs in `label_specs`.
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
        """Show a feature with default settings by its name alone."""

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
        """The plan of the histories and statistics. It is false if there are none."""
        return self.whole.past if self.whole else PastPlan(self)

    @cached_property
    def id_names(self) -> tuple[str, ...]:
        """The names of the id features, in order. Histories and statistics are not among them."""
        return tuple(spec.name for spec in self.ids)

    @cached_property
    def number_names(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.numbers)

    @cached_property
    def number_places(self) -> dict[str, slice]:
        """The slice of the columns of `Batch.numbers` that each numeric feature occupies, by name."""
        ends = accumulate(spec.size for spec in self.numbers)
        return {spec.name: slice(end - spec.size, end) for spec, end in zip(self.numbers, ends, strict=True)}

    @cached_property
    def number_width(self) -> int:
        """The number of columns of `Batch.numbers`: the sum of the sizes of the numeric features."""
        return sum(spec.size for spec in self.numbers)

    @cached_property
    def tables(self) -> dict[str, str]:
        """The name of the embedding table of each id feature, by the feature's name."""
        return {spec.name: spec.table or spec.name for spec in self.ids}

    @cached_property
    def sequences(self) -> dict[str, int]:
        """The maximum length of each id feature that is a sequence, by the feature's name."""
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
        """The specs that read raw columns, including those that crosses and lookups use implicitly."""
        specs: tuple[IdSpec | NumberSpec, ...] = (*self.ids, *self.numbers)
        return tuple(
            read
            for spec in specs
            for read in spec.reads()
            if not (isinstance(spec, DerivedSpec) and read.name in self.id_names)
        )

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The names of the raw columns that prediction needs."""
        return tuple(dict.fromkeys(spec.column for spec in self.column_specs))

    @cached_property
    def labelled_columns(self) -> tuple[str, ...]:
        """The raw columns that training needs."""
        others = [self.timestamp, *self.amounts, self.weight, self.group]
        return tuple(
            dict.fromkeys([*self.columns, *(s.column for s in self.label_specs), *filter(None, others)])
        )

    def readable_columns(self, labelled: bool = True) -> tuple[str, ...]:
        """Return the required raw columns, followed by the optional ones."""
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
        """The delimiter of each raw column of bags, of vectors or of a history's fields."""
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
        """For retrieval, the names of the statistics whose key is a feature of the item."""
        return [s.name for s in self.statistics if self.sides and s.keys[0] in self.item_side.id_names]

    @cached_property
    def query_side(self) -> "Features":
        assert self.sides is not None
        return self.sides.query_side(self)

    def replacing(self, change: Callable[[Any], Any]) -> "Features":
        """Return a copy with `change` applied to each spec in `ids` and `numbers`."""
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
        """Return a copy with more features added after the existing ones.

        Args:
            ids: The categorical features or histories to add.
            numbers: The numeric features to add.
            statistics: The statistics to add.
            delay: A new `delay`. By default the current one is kept.

        Returns:
            The combined features.

        Raises:
            InputError: If an entry is invalid or a name is used twice.
        """
        return dataclasses.replace(
            self,
            ids=(*self.ids, *_listed(ids)),
            numbers=(*self.numbers, *_listed(numbers)),
            statistics=(*self.statistics, *_listed(statistics)),
            delay=self.delay if delay is None else to_seconds(delay, "delay"),
        )

    def to_json(self) -> dict[str, Any]:
        """Describe these features as plain data, which `from_json` reads back.

        Returns:
            A dict that `json.dumps` accepts. It has only a digest of each side table: see `arrays`.
        """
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
        """Return whether `saved` are these features, but for what a model or an earlier release filled in."""
        own, other = ({**each.to_json(), "id_rules": []} for each in (self, saved))
        for entry in (*own["ids"], *other["ids"]):
            entry.pop("padding", None)
        if self.sides is None:
            other.pop("sides", None)
        if not self.histories:
            other.pop("histories", None)
        return own == other

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the contents of the side tables, which `to_json` leaves out.

        Returns:
            NumPy arrays by name, to pass to `from_json`. The dict is empty if no lookup is loaded.
        """
        tables = {
            s.name: s.contents for s in (*self.ids, *self.numbers) if isinstance(s, Lookup) and s.contents
        }
        return {f"{name}.{part}": array for name in tables for part, array in tables[name].arrays().items()}

    @classmethod
    def from_json(
        cls, plain: Mapping[str, Any], arrays: Mapping[str, np.ndarray] | None = None
    ) -> "Features":
        """Rebuild features from plain data.

        Args:
            plain: The result of `to_json`, or a dict of the constructor's arguments.
            arrays: The result of `arrays`. It is required if `plain` has a loaded side table.

        Returns:
            The features.

        Raises:
            InputError: If the format or a setting is unknown, a side table is missing from `arrays` or has
                changed, or the class of a custom feature has not been imported.
        """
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
        """Convert data in memory to the Arrow table of raw columns that `encode` takes.

        Args:
            data: An Arrow table, a DataFrame, a mapping of columns or a list of records. In a mapping, a
                scalar is repeated for every row, and so is a single list for a bag or a vector, as in
                `{"seen": [[1, 2]]}`.

        Returns:
            The columns of `data` that these features read, including those of labels and the timestamp.

        Raises:
            InputError: If `data` has another type, or its columns differ in length.
        """
        return tabulate(data, self.readable_columns(), self.id_columns, self.delimiters)

    def encode(self, raw: pa.Table, *, labelled: bool = True) -> pa.Table:
        """Encode raw columns as ids and floats.

        Args:
            raw: The raw columns, as `tabulate` returns them.
            labelled: Whether to encode the labels and the other columns that only training needs.

        Returns:
            A table with a row for each row of `raw`, which `Batch.from_arrow` takes. An id feature is a list
                of int64, and a numeric feature is a float32 or a list of `size` of them. With `labelled`,
                each label is a float32 and the timestamp is float64 unix seconds. Other columns are
                internal.

        Raises:
            BadValueError: For the first value that cannot be read.
            InputError: If a column is absent, a side table is not loaded or quantiles are not fitted.
        """
        columns = RawColumns(raw, self.id_rules)
        encoded = self._encode(columns, labelled)
        columns.raise_first()
        return encoded

    def encode_valid(self, raw: pa.Table, *, labelled: bool = True) -> tuple[pa.Table, dict[int, str]]:
        """Encode the valid rows and report the others, instead of raising at the first bad value.

        An absent column counts as missing values, so a record gets the same result in any batch.

        Args:
            raw: The raw columns, as `tabulate` returns them.
            labelled: Whether to encode the labels and the other columns that only training needs.

        Returns:
            A pair of the valid rows, as `encode` returns them, and a dict from the index of each invalid row
                to the reason.

        Raises:
            InputError: If a side table is not loaded or quantiles are not fitted.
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
        """Convert each raw column that these features read to the bytes that a catalogue stores."""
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
