"""The ids of a batch as tensors, with any number of ids for each example."""

from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from monolith_torch.features.ragged import Ragged, offsets_of


@dataclass(frozen=True)
class Bags:
    """The ids of one feature for a batch. Example `i` has `ids[offsets[i] : offsets[i + 1]]`.

    A missing value is an empty bag. Three examples with the id 7, no id, and the ids 3 and 4 have
    `ids=[7, 3, 4]` and `offsets=[0, 1, 1, 3]`. `len(bags)` is the number of examples.

    Args:
        ids: The ids of all the examples, concatenated. It is an int64 tensor of shape `[total]`.
        offsets: Where each example starts in `ids`, followed by `total`. It is an int64 tensor of shape
            `[batch + 1]`.
        weights: Optional factors that scale the embeddings before they are summed, of shape `[total]`.
        positions: For a sequence, the distance of each id from the end, as int64 of shape `[total]`. Empty
            items count, so `3||4` has the positions `[2, 0]`.
    """

    ids: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None = None
    positions: torch.Tensor | None = None

    def __len__(self) -> int:
        return len(self.offsets) - 1


class PackedBags(MutableMapping[str, Bags]):
    """The `Bags` of several features in shared arrays, which is the form that a table lookup takes.

    Feature `f` has `ids[starts[f] : starts[f + 1]]`, and the `f`-th run of `size` bags in `offsets`. Once an
    item has been accessed, the caller may have changed it, so from then on this behaves as a plain dict.
    """

    def __init__(
        self,
        names: tuple[str, ...],
        lists: tuple[np.ndarray, np.ndarray, np.ndarray, bool],
        positions: Mapping[str, np.ndarray],
    ) -> None:
        self.names, self.positions = names, positions
        self.ids, self.offsets, self.starts, self.has_one_each = lists
        self.size = (len(self.offsets) - 1) // max(len(names), 1)
        self.prepared: dict[Any, Any] = {}  # each module's cache of work done before its lookup
        self._bags: dict[str, Bags] | None = None

    @classmethod
    def of(cls, features: Mapping[str, Ragged]) -> "PackedBags":
        """Pack features that all have the same number of rows."""
        parts = features.values()
        starts = offsets_of(np.array([len(part.ids) for part in parts]))
        ends = (part.offsets[1:] + start for part, start in zip(parts, starts, strict=False))
        lists = np.concatenate([part.ids for part in parts]), np.concatenate([[0], *ends]), starts, False
        return cls(
            tuple(features), lists, {n: p.positions for n, p in features.items() if p.positions is not None}
        )

    @property
    def is_packed(self) -> bool:
        return self._bags is None

    def ragged(self, name: str) -> Ragged:
        place = self.names.index(name)
        start, stop = self.starts[place : place + 2]
        offsets = self.offsets[place * self.size : (place + 1) * self.size + 1] - start
        return Ragged(self.ids[start:stop], offsets, self.positions.get(name))

    def __len__(self) -> int:
        return len(self.names if self._bags is None else self._bags)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names if self._bags is None else self._bags)

    def __contains__(self, name: object) -> bool:
        return name in (self.names if self._bags is None else self._bags)

    def __getitem__(self, name: str) -> Bags:
        return self._unpacked()[name]

    def __setitem__(self, name: str, bags: Bags) -> None:
        self._unpacked()[name] = bags

    def __delitem__(self, name: str) -> None:
        del self._unpacked()[name]

    def __or__(self, other: Mapping[str, Bags]) -> dict[str, Bags]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Bags]) -> dict[str, Bags]:
        return {**other, **self}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self._unpacked())

    def copy(self) -> dict[str, Bags]:
        return dict(self._unpacked())

    def _unpacked(self) -> dict[str, Bags]:
        if self._bags is None:
            self._bags = {name: as_bags(self.ragged(name)) for name in self.names}
        return self._bags


def as_bags(ragged: Ragged) -> Bags:
    positions = None if ragged.positions is None else torch.from_numpy(ragged.positions)
    return Bags(torch.from_numpy(ragged.ids), torch.from_numpy(ragged.offsets), None, positions)


def as_ragged(bags: Bags) -> Ragged:
    positions = None if bags.positions is None else bags.positions.numpy()
    return Ragged(bags.ids.numpy(), bags.offsets.numpy(), positions)
