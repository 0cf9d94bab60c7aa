"""Kinds of features such as users write, with public names alone."""

from dataclasses import dataclass
from urllib.parse import urlsplit

import numpy as np

from monolith_torch.features import Id, IdSpec, Number, NumberSpec, Ragged, read_numbers, to_ids


@dataclass(frozen=True)
class Host(Id):
    kind = "host"

    def encode(self, columns):
        return to_ids([url and urlsplit(url).hostname for url in columns.column(self.column).to_pylist()])


@dataclass(frozen=True)
class Square(IdSpec):
    kind = "square"

    x: str
    y: str
    side: float = 1.0

    def reads(self):
        return Number(self.x), Number(self.y)

    def encode(self, columns):
        x, y = (read_numbers(columns, name) // self.side for name in (self.x, self.y))
        return Ragged.where(~np.isnan(x + y), 1000 * x + y)


@dataclass(frozen=True)
class Cycle(NumberSpec):
    kind = "cycle"
    size = 2

    period: float = 24

    def encode(self, columns):
        angles = 2 * np.pi * read_numbers(columns, self.name) / self.period
        return np.column_stack([np.sin(angles), np.cos(angles)])
