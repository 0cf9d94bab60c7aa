"""The items that each user has interacted with, to exclude from a top-k search."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from monolith_torch.data.dataset import Dataset
from monolith_torch.errors import InputError
from monolith_torch.features import Features, Ragged
from monolith_torch.features.batch import Batch
from monolith_torch.features.pipeline import NO_GROUP
from monolith_torch.retrieval.excluded import Excluded
from monolith_torch.tasks import Tasks

_ROWS_AT_ONCE = 65_536


@dataclass(frozen=True)
class SeenItems:
    """`items` has a row for each of the sorted `users`, and then an empty one."""

    users: np.ndarray
    items: Ragged

    @classmethod
    def positives_in(cls, data: Dataset) -> "SeenItems":
        """The positives of a data set that is read with a retrieval model's features."""
        tasks = Tasks(data.features)
        return cls._of(
            data.features, ((each, tasks.are_positive(each)) for each in data.batches(_ROWS_AT_ONCE))
        )

    @classmethod
    def rows_in(cls, data: Dataset, features: Features) -> "SeenItems":
        """Every row of a log that has the model's user and item."""
        batches = data.with_features(pair_features(features)).batches(_ROWS_AT_ONCE)
        return cls._of(features, ((each, True) for each in batches))

    @classmethod
    def _of(cls, features: Features, batches: Iterable[tuple[Batch, np.ndarray | bool]]) -> "SeenItems":
        pairs = [np.empty((2, 0), np.int64)]
        for batch, count in batches:
            own = np.stack([batch.ragged(name).firsts(NO_GROUP) for name in _names(features)])
            pairs.append(own[:, count & (own != NO_GROUP).all(axis=0)])
        users, items = np.concatenate(pairs, axis=1)
        del pairs
        order = np.lexsort((items, users))
        users, items = users[order], items[order]
        is_distinct = _changes(users) | _changes(items)
        users, items = users[is_distinct], items[is_distinct]
        starts = np.flatnonzero(_changes(users))
        return cls(users[starts], Ragged(items, np.append(starts, [len(items)] * 2)))

    def of(self, users: np.ndarray) -> Ragged:
        places = self.users.searchsorted(users)
        if len(self.users):
            places[self.users.take(places, mode="clip") != users] = len(self.users)
        return self.items.take(places)


def seen_by(users: np.ndarray, parts: Sequence[SeenItems]) -> Excluded:
    users, places = np.unique(users, return_inverse=True)
    found, none = [part.of(users) for part in parts], np.empty(0, np.int64)
    rows, ids = (np.concatenate([none, *(getattr(each, name) for each in found)]) for name in ("rows", "ids"))
    return Excluded.of(rows, ids, len(users)).take(places)


def pair_features(features: Features) -> Features:
    """The model's user and item alone."""
    return Features(
        [spec for spec in features.ids if spec.name in _names(features)], id_rules=features.id_rules
    )


def _changes(values: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones(len(values[:1]), bool), values[1:] != values[:-1]])


def _names(features: Features) -> tuple[str, str]:
    assert features.sides is not None
    if features.sides.user is None:
        raise InputError("the model's queries have no user, so seen items cannot be looked up in a log")
    return features.sides.user, features.sides.item
