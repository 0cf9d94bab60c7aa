"""Counting unknown ids, and finding out whether another spelling would make them known."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.features.columns.ids import hash_text
from monolith_torch.features.columns.raw import show
from monolith_torch.features.ragged import Ragged

_EXAMPLES = 500
_MOST_DIGITS = 24


class Matches:
    """Counts the unknown ids of one feature. `has` returns a mask of which int64 ids are known."""

    def __init__(self, has: Callable[[np.ndarray], np.ndarray]) -> None:
        self._has, self._examples = has, dict[str, None]()
        self.count, self.unknown, self.is_one_a_row = 0, 0, True

    def add(self, ids: Ragged, spelled: Callable[[], pa.Array | None]) -> None:
        """`spelled` gives the ids' text, in any order."""
        unknown = ids.ids[~self._has(ids.ids)]
        self.count, self.unknown = self.count + len(ids.ids), self.unknown + len(unknown)
        self.is_one_a_row &= ids.lengths.max(initial=0) <= 1
        if len(unknown) and len(self._examples) < _EXAMPLES and (texts := spelled()) is not None:
            hashed = hash_text(texts := pc.unique(texts))
            found = texts.take(hashed.rows[np.isin(hashed.ids, unknown)][: _EXAMPLES - len(self._examples)])
            self._examples |= dict.fromkeys(found.to_pylist())

    @property
    def fraction_unknown(self) -> float:
        return self.unknown / max(1, self.count)

    @property
    def example(self) -> str:
        """A clause with one unknown id, for the end of a message."""
        return f", such as {show(next(iter(self._examples)))}" if self._examples else ""

    def likely_spelling(self) -> str | None:
        """How most of the unknown ids would have to be written to be known, if there is such a way."""
        if not self._examples:
            return None
        texts, found = pa.array(list(self._examples), pa.string()), dict[str, np.ndarray]()
        for way, respelled in _respellings(texts):
            ids = hash_text(respelled)
            found.setdefault(way, np.zeros(len(texts), bool))[ids.rows[self._has(ids.ids)]] = True
        best = max(found, key=lambda way: found[way].sum())
        return best if found[best].mean() >= 0.5 else None


def _respellings(texts: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    if (is_digits := pc.ascii_is_decimal(texts)).true_count:
        digits = pc.if_else(is_digits, texts, None)
        for width in range(pc.min(pc.binary_length(digits)).as_py() + 1, _MOST_DIGITS):
            way = "with leading zeros, which pandas and spreadsheets drop unless a column is read as text"
            yield way, pc.ascii_lpad(digits, width, "0")
        yield "without their leading zeros", pc.replace_substring_regex(digits, r"^0+(\d)", r"\1")
    yield "in lower case", pc.utf8_lower(texts)
    yield "in upper case", pc.utf8_upper(texts)
    yield "without the quotes around them", pc.utf8_trim(texts, "'\"")
