"""What the readers of all formats take and give."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from monolith_torch.data.blocks import RowNumbers, naming, select
from monolith_torch.errors import InputError
from monolith_torch.features import Bag, Features, Id
from monolith_torch.features.columns.raw import match_columns
from monolith_torch.features.columns.values import NEGATIVE_RATE


@dataclass(frozen=True)
class Dialect:
    """How a text file is written. A `delimiter` or `skip_rows` of None is left to DuckDB to find."""

    delimiter: str | None = None
    skip_rows: int | None = None
    encoding: str = "utf-8"
    decimal: str = "."
    # The columns of a file that has no header.
    names: Sequence[str] | None = None
    quote: str = '"'
    # Whether the user has no settings for it, so that errors must not advise any.
    is_fixed: bool = False

    def __post_init__(self) -> None:
        if self.decimal not in (".", ","):
            raise InputError(f"data.decimal is '.' or ',', not {self.decimal!r}")
        if self.skip_rows is not None and self.skip_rows < 0:
            raise InputError(f"data.skip_rows is at least 0, not {self.skip_rows}")


@dataclass(frozen=True)
class ColumnSelection:
    """The columns that a file must have, and what they are read as."""

    columns: Sequence[str]
    ids: Collection[str] = ()
    delimiters: Mapping[str, str] = field(default_factory=dict)
    # Columns of ids in which a fraction is a sign that they were saved as floats.
    no_fractions: Collection[str] = ()
    # A time with a pattern of its own, whose points and commas are no decimal marks.
    patterned: str | None = None

    @classmethod
    def by(cls, features: Features, *, labelled: bool = True) -> "ColumnSelection":
        strict = {s.column for s in features.column_specs if isinstance(s, Id) and not s.decimals}
        strict -= {
            s.column for s in features.column_specs if isinstance(s, Bag) or getattr(s, "decimals", False)
        }
        if labelled:
            patterned = features.timestamp if "%" in (features.time_format or "") else None
            words = features.id_columns | {label.column for label in features.label_specs if label.reads_text}
            return cls(features.labelled_columns, words, features.delimiters, strict, patterned)
        return cls(features.columns, features.id_columns, features.delimiters)

    def absent(self, names: Sequence[str]) -> str | None:
        """The first wanted column that is not among `names`."""
        found = match_columns(names, self.columns)
        return next((name for name in self.columns if name not in found), None)

    @property
    def numeric(self) -> list[str]:
        names = dict.fromkeys([*self.columns, NEGATIVE_RATE])
        return [name for name in names if name not in self.ids and name != self.patterned]


@dataclass(frozen=True)
class ParsedChunk:
    """Rows of a file, with all its columns: `written` as they stand there, and `table` to be encoded."""

    origin: str
    row_numbers: RowNumbers
    written: pa.Table
    table: pa.Table

    def select(self, columns: Sequence[str]) -> pa.Table:
        with naming(self.origin, self.row_numbers):
            return select(self.table, columns)

    def encode(self, features: Features, *, labelled: bool = True) -> pa.Table:
        raw = self.select([*features.labelled_columns, NEGATIVE_RATE] if labelled else features.columns)
        with naming(self.origin, self.row_numbers):
            return features.encode(raw, labelled=labelled)
