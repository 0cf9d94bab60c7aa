"""The fields of many JSON records, found in place and not parsed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.data.kafka.json_columns import gather, scan
from monolith_torch.features.columns.values import to_mask
from monolith_torch.kernels.records.json_fields import INTEGER, NULL, TEXT
from monolith_torch.streaming.joiner.files.json_text import packed

_LEAST, _GREATEST = str(-(2**63)), str(2**64 - 1)


@dataclass(frozen=True)
class JsonField:
    """For each record, the kind of a field's value and its span in `data`."""

    data: np.ndarray
    kinds: np.ndarray
    spans: np.ndarray

    def where(self, mask: np.ndarray) -> Self:
        """With no value outside the mask."""
        return type(self)(self.data, self.kinds * mask, self.spans)

    @property
    def has_value(self) -> np.ndarray:
        return self.kinds > NULL

    @property
    def lengths(self) -> np.ndarray:
        return self.spans[:, 1] - self.spans[:, 0]

    def opens_with(self, character: str) -> np.ndarray:
        return self.has_value & (self.data[self.spans[:, 0]] == ord(character))

    def json(self) -> pa.Array:
        """The values as they are written. Null where there is none."""
        return gather(self.data, self.spans, ~self.has_value)

    def text(self) -> pa.Array:
        """The same, but with no quotes around text that has no escapes."""
        is_text = self.kinds == TEXT
        spans = self.spans + is_text[:, None] * [1, -1] if is_text.any() else self.spans
        return gather(self.data, spans, ~self.has_value)

    def is_integer(self) -> np.ndarray:
        """Whether it is an integer that Python would spell the same. Past 64 bits, one parses as a float."""
        is_integer, lengths = self.kinds == INTEGER, self.lengths
        if not is_integer.any():
            return is_integer
        is_negative = self.opens_with("-")
        is_integer &= ~(is_negative & (self.data[self.spans[:, 0] + is_negative] == ord("0")))
        if (is_long := is_integer & (lengths == len(_GREATEST))).any():
            limits = pc.if_else(is_negative, _LEAST, _GREATEST)
            is_integer &= ~to_mask(pc.greater(self.where(is_long).json(), limits))
        return is_integer & (lengths <= len(_GREATEST))

    def is_plain(self) -> np.ndarray:
        """Whether `text` has what `str` gives for the parsed value."""
        return (self.kinds == TEXT) | self.is_integer()


class JsonFields(dict[str, JsonField]):
    """The fields `names` of at least one record.

    A record that is not `is_sure` has none here, and needs a parser. `has_others` tells of further fields.
    """

    def __init__(self, records: pa.Array, names: Iterable[str]) -> None:
        data, bounds = packed(records)
        pairs = np.column_stack([bounds[:-1], bounds[1:]])
        names, kinds, spans, self.is_sure = scan(data, pairs, names, others=True)
        kinds *= self.is_sure
        self.has_others = kinds[-1] > 0
        super().__init__({name: JsonField(data, kinds[n], spans[n]) for n, name in enumerate(names)})
