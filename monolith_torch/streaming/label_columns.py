"""The columns that labels read, each of which the actions of the same name fill.

An example holds the column and not the target, so the same labels read it in training.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from monolith_torch.features import Label
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.values import plain, read_choices, read_flags, read_numbers
from monolith_torch.features.labels import BINARY


@dataclass(frozen=True)
class LabelColumn:
    """A flag is 1 if its action happened. Any other column holds a number, or one of `choices`."""

    name: str
    labels: tuple[Label, ...]

    @cached_property
    def is_flag(self) -> bool:
        return any(label.kind == BINARY and not label.is_derived for label in self.labels)

    @cached_property
    def choices(self) -> tuple[Any, ...]:
        listed = (value for label in self.labels for value in label.classes or label.one_of or ())
        return () if self.is_flag else tuple(dict.fromkeys(listed))

    @property
    def is_number(self) -> bool:
        return not self.is_flag and not self.choices

    @property
    def nothing(self) -> float | None:
        """The value of a request with no such action. It is None for a multi-class label."""
        if self.is_flag:
            return 0
        return None if any(label.classes for label in self.labels) else 0 if self.choices else 0.0

    def read(self, columns: RawColumns) -> list[Any]:
        """Each row's value, or None. `columns` is told of the values that a label could not read."""
        if not self.choices:
            name = self.name
            found = read_flags(columns, name, optional=True) if self.is_flag else read_numbers(columns, name)
            return [None if math.isnan(number) else number for number in found.tolist()]
        is_missing = np.any([np.isnan(label.encode(columns)) for label in self.labels], axis=0)
        values = plain(columns.column(self.name)).to_pylist()
        return [None if missing else value for value, missing in zip(values, is_missing, strict=True)]

    def are_listed(self, columns: RawColumns) -> np.ndarray:
        return read_choices(columns, self.name, self.choices) >= 0


def label_columns(labels: Iterable[Label]) -> Sequence[LabelColumn]:
    readers: dict[str, tuple[Label, ...]] = {}
    for label in labels:
        readers[label.column] = (*readers.get(label.column, ()), label)
    return [LabelColumn(*pair) for pair in readers.items()]
