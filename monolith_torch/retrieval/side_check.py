"""Checking a run's first examples for features that would silently break a retrieval model."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.features.batch import Batch
from monolith_torch.features.columns.kept import restored
from monolith_torch.features.derived import DerivedSpec
from monolith_torch.features.specs import is_built_in
from monolith_torch.tasks.queries import hashes_of

_EXAMPLES = 65_536
_LEAST_EVIDENCE, _RARELY = 30, 0.05


class SideCheck:
    """Detects an item feature on the query side, which leaks the answer and inflates the metrics.

    Such a feature has one value in an item's rows, whoever the user is, and many values in a user's rows.
    `trusted` are the features that the user has declared to be the query's.
    """

    def __init__(self, features: Features, trusted: Collection[str]) -> None:
        assert features.sides is not None
        self._features, self._sides, side = features, features.sides, features.query_side
        # A feature that is derived from id features is checked through those.
        derived = [spec for spec in (*side.ids, *side.numbers) if isinstance(spec, DerivedSpec)]
        passed = {self._sides.user, *trusted}
        passed |= {spec.name for spec in derived if set(spec.inputs) <= set(features.id_names)}
        self._names = [name for name in side.id_names + side.number_names if name not in passed]
        self._hashes: list[np.ndarray] = []
        self._examples = 0

    def add(self, batch: Batch) -> None:
        if self._examples >= _EXAMPLES:
            return
        if not self._examples:
            self._check_kept(batch)
        self._examples += len(batch)
        if self._names:
            named = [[self._sides.item], [self._sides.user] if self._sides.user else [], *zip(self._names)]
            hashes = np.stack([hashes_of(self._features, batch, names) for names in named])
            self._hashes.append(hashes[:, batch.ragged(self._sides.item).lengths > 0])
        if self._examples >= _EXAMPLES:
            self.check()
            self._hashes.clear()

    def check(self) -> None:
        if not self._hashes:
            return
        items, users, *columns = np.concatenate(self._hashes, axis=1)
        users = users if self._sides.user else np.arange(len(items))
        for name, values in zip(self._names, columns, strict=True):
            if _follows(values, items, users) and not _follows(values, users, items):
                raise InputError(
                    f"{name!r} is on the query's side, but each {self._sides.item} has one value of it, "
                    "which leaks the answer. List it in the model's item_features or, if it is known before "
                    "the item is chosen, in query_features"
                )

    def _check_kept(self, batch: Batch) -> None:
        """Check that a custom item feature encodes the catalogue's stored text as it encodes the data."""
        features, side = self._features, self._features.item_side
        if own := [spec.name for spec in (*side.ids, *side.numbers) if not is_built_in(type(spec))]:
            raw = {
                name: restored(kept, name in side.vector_columns) for name, kept in batch.item_columns.items()
            }
            again = Batch.from_arrow(side, side.encode(pa.table(raw), labelled=False))
            for name in own:
                if (hashes_of(side, again, [name]) != hashes_of(features, batch, [name])).any():
                    raise InputError(
                        f"the item's feature {name!r} gives other values from text, which is how a catalogue "
                        "keeps its columns: have it read text too"
                    )


def _follows(values: np.ndarray, keys: np.ndarray, others: np.ndarray) -> bool:
    """Whether `keys` determine `values`: rows with one key and different `others` agree far above chance."""
    order = keys.argsort(kind="stable")
    first, second = order[:-1], order[1:]
    is_pair = (keys[first] == keys[second]) & (others[first] != others[second])
    first, second = first[is_pair], second[is_pair]
    by_chance = np.count_nonzero(values[first] != values[(second + 1) % max(len(values), 1)])
    differing = np.count_nonzero(values[first] != values[second])
    return bool(by_chance >= _LEAST_EVIDENCE and differing <= _RARELY * by_chance)
