"""The options that say how a user's file is written."""

from collections.abc import Sequence
from dataclasses import dataclass

from monolith_torch.errors import InputError

AUTO = "auto"


@dataclass(frozen=True)
class Dialect:
    """How a file is written: the parsing options of `mt.data.files`.

    Args:
        names: The column names, for a file that has no header. With `skip_rows=1` they replace a header.
        delimiter: The text between the fields of a line, detected by default.
        quote: The character that encloses a field, or none if quotes are plain text. `auto` is the double
            quote, except in a TSV file whose lines only parse as rows without quoting.
        escape: The character that escapes a quote inside a field, by default a second quote.
        skip_rows: The number of lines to skip at the start of each file, detected by default.
        encoding: The text encoding of the files, such as `cp1252`.
        decimal: The decimal separator in numbers, a point or a comma.
        thousands: The thousands separator in numbers, such as a comma or a space.
        units: Units to strip from numbers, such as `kg` or `$`. Nothing is converted.
        missing: Texts that stand for a missing value in any column, such as `unknown`.
        skip_bad_rows: Whether to skip and count malformed rows instead of raising an error. The log names
            the first one. A quote that is left open is still an error.
        is_fixed: Whether the reader has no parsing options, so that error messages must not suggest any.
    """

    names: Sequence[str] | None = None
    delimiter: str | None = None
    quote: str | None = "auto"
    escape: str | None = None
    skip_rows: int | None = None
    encoding: str = "utf-8"
    decimal: str = "."
    thousands: str | None = None
    units: Sequence[str] = ()
    missing: Sequence[str] = ()
    skip_bad_rows: bool = False
    is_fixed: bool = False

    def __post_init__(self) -> None:
        for key in ("names", "units", "missing"):
            if (given := getattr(self, key)) is not None:
                listed = [given] if isinstance(given, str) or not hasattr(given, "__iter__") else given
                vars(self)[key] = tuple(map(str, listed))
        names = self.names or ()
        self._require("names", len(set(names)) == len(names), "a list of different names")
        self._require("units", all(self.units or ()), "a list of text, such as [kg, $]")
        self._require("decimal", self.decimal in (".", ","), "'.' or ','")
        self._require("quote", self.quote == AUTO or _is_mark(self.quote), "one character, or null for none")
        self._require("escape", _is_mark(self.escape), "one character, such as a backslash")
        is_text = isinstance(self.delimiter, str | None)
        self._require(
            "delimiter", is_text and len((self.delimiter or "").encode()) <= 4, "at most 4 characters"
        )
        marks = (None, "", ",", ".", " ", "'", "_", "\u00a0", "\u202f", "\u2019")
        self._require("thousands", self.thousands in marks, "a comma, a point, a space, ' or _")
        self._require("thousands", self.thousands != self.decimal, "another mark than data.decimal")
        is_count = self.skip_rows is None or (isinstance(self.skip_rows, int) and self.skip_rows >= 0)
        self._require("skip_rows", is_count, "at least 0")

    def _require(self, key: str, holds: bool, rule: str) -> None:
        if not holds:
            raise InputError(f"data.{key} is {rule}, not {getattr(self, key)!r}")

    @property
    def changes_values(self) -> bool:
        """Whether these options rewrite or drop values, so that Parquet cannot be read in place."""
        return bool(self.decimal != "." or self.thousands or self.units or self.missing or self.skip_bad_rows)

    def advice(self, text: str) -> str:
        """Format `text` for the end of an error message, or drop it if the user cannot set options."""
        return "" if self.is_fixed else f"; {text}"


def _is_mark(value: object) -> bool:
    return value is None or (isinstance(value, str) and len(value.encode()) <= 1)
