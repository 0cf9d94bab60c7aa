"""The input and output types of every format's reader."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from monolith_torch.data.blocks import RowNumbers, naming
from monolith_torch.data.formats.skipping import SKIP_ADVICE, SkippedRows, are_skippable
from monolith_torch.features import BadValueError, Bag, Features, Id
from monolith_torch.features.columns.nested import find_nested
from monolith_torch.features.columns.raw import match_columns, without_flaws
from monolith_torch.features.columns.tabulation import select
from monolith_torch.features.columns.values import LABEL_DELAY, NEGATIVE_RATE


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
    # Those in which any value may be missing.
    optional: Collection[str] = ()

    @classmethod
    def by(cls, features: Features, *, labelled: bool = True) -> "ColumnSelection":
        strict = {s.column for s in features.column_specs if isinstance(s, Id) and not s.decimals}
        strict -= {
            s.column for s in features.column_specs if isinstance(s, Bag) or getattr(s, "decimals", False)
        }
        if labelled:
            patterned = features.timestamp if "%" in (features.time_format or "") else None
            words = features.id_columns | {label.column for label in features.label_specs if label.reads_text}
            return cls(
                features.labelled_columns, words, features.delimiters, strict, patterned, features.columns
            )
        return cls(features.columns, features.id_columns, features.delimiters, optional=features.columns)

    def less(self, names: Collection[str]) -> "ColumnSelection":
        """Return it without the columns in `names`, which another source such as a partition supplies."""
        found = match_columns(names, self.columns) if names else {}
        return (
            dataclasses.replace(self, columns=[c for c in self.columns if c not in found]) if found else self
        )

    def absent(self, names: Sequence[str], *, nested: bool = True) -> str | None:
        """The first wanted column that is not among `names` and, with `nested`, cannot lie within one."""
        found = {*match_columns(names, self.columns), *(find_nested(names, self.columns) if nested else ())}
        return next((name for name in self.columns if name not in found), None)

    @property
    def numeric(self) -> list[str]:
        names = dict.fromkeys([*self.columns, NEGATIVE_RATE, LABEL_DELAY])
        return [name for name in names if name not in self.ids and name != self.patterned]


@dataclass(frozen=True)
class ParsedChunk:
    """Rows of a file with all its columns. `written` has the original values, and `table` those to encode.

    `lines` has each row's line number in a text file. `may_skip` is whether `skip_bad_rows` can be set.
    """

    origin: str
    row_numbers: RowNumbers
    written: pa.Table
    table: pa.Table
    lines: RowNumbers | None = None
    may_skip: bool = False
    lacking: tuple[str, ...] = ()  # wanted columns that are all null because no record has them

    def naming(self) -> AbstractContextManager[None]:
        return naming(self.origin, self.row_numbers, self.lines)

    def where(self, keep: np.ndarray) -> "ParsedChunk":
        if keep.all():
            return self
        return dataclasses.replace(
            self,
            row_numbers=np.asarray(self.row_numbers)[keep],
            written=self.written.filter(keep),
            table=self.table.filter(keep),
            lines=None if self.lines is None else np.asarray(self.lines)[keep],
        )

    def select(self, columns: Sequence[str]) -> pa.Table:
        with self.naming():
            return select(self.table, columns)

    def encode(self, features: Features, *, labelled: bool = True) -> pa.Table:
        raw = self._raw(features, labelled)
        with self.naming():
            try:
                return features.encode(raw, labelled=labelled)
            except BadValueError as error:
                # Skipping would drop exactly the numbers that have a separator, and bias the data.
                may_skip = self.may_skip and not re.search(r"data\.(thousands|decimal)", error.reason)
                if may_skip and are_skippable(
                    len(features.encode_valid(raw, labelled=labelled)[1]), len(raw)
                ):
                    error.remedy = f"; {SKIP_ADVICE}"
                raise

    def good_rows(self, features: Features, skipped: SkippedRows, *, labelled: bool = True) -> "ParsedChunk":
        """Drop the rows that `features` cannot encode, and count them in `skipped`."""
        _, reasons = features.encode_valid(self._raw(features, labelled), labelled=labelled)
        for row, reason in itertools.islice(reasons.items(), 1):
            skipped.add(len(reasons), f"{self.origin}, row {self.row_numbers[row] + 1}, {reason}")
        good = self.where(~np.isin(np.arange(len(self.table)), list(reasons)))
        columns = list(map(without_flaws, good.table.columns))
        return dataclasses.replace(good, table=pa.table(columns, good.table.column_names))

    def _raw(self, features: Features, labelled: bool) -> pa.Table:
        return self.select(features.readable_columns(labelled))
