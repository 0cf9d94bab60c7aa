"""How a user's file is written, and the rows that it has cost to read it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from monolith_torch.errors import InputError

logger = logging.getLogger(__name__)

AUTO = "auto"
SKIP_ADVICE = "data.skip_bad_rows=true passes over such rows"


@dataclass(frozen=True)
class Dialect:
    """The options of `mt.data.files`. A `delimiter` or `skip_rows` of None is left to DuckDB to find."""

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
    # Whether the user has no settings for it, so that errors must not advise any.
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
        """Whether even Parquet must be gone through."""
        return bool(self.decimal != "." or self.thousands or self.units or self.missing or self.skip_bad_rows)

    def advice(self, text: str) -> str:
        """For the end of a message."""
        return "" if self.is_fixed else f"; {text}"


def _is_mark(value: object) -> bool:
    return value is None or (isinstance(value, str) and len(value.encode()) <= 1)


def are_few(bad: int, rows: int) -> bool:
    """Past this, the fault more likely lies in how the file is read, and skipping would lose good data."""
    return bad < rows and bad <= max(2, rows // 100)


class SkippedRows:
    """What `skip_bad_rows` passed over, for one line in the log however many files there are."""

    def __init__(self) -> None:
        self.count, self.first = 0, ""

    def add(self, count: int, reason: str) -> None:
        self.count, self.first = self.count + count, self.first or reason

    def __str__(self) -> str:
        return f"Passed over {self.count:,} bad row{'s' * (self.count > 1)}. The first: {self.first}"

    def report(self) -> None:
        if self.count:
            logger.warning("%s", self)
