"""Identifies the rows of a batch that have the same query."""

from collections.abc import Iterable

import numpy as np

from monolith_torch.data.sampling import scramble
from monolith_torch.features import Features
from monolith_torch.features.batch import Batch
from monolith_torch.features.ragged import Ragged, offsets_of


def query_keys(features: Features, batch: Batch) -> np.ndarray:
    """For retrieval: a hash of all the features of each row's query."""
    side = features.query_side
    keys = hashes_of(features, batch, side.id_names + side.number_names)
    if batch.past is None:
        return keys
    for name, buckets in batch.past.buckets.items():
        keys = keys if name in features.item_statistics else scramble(keys + _hashes(buckets), 3)
    for events in batch.past.histories.values():
        keys = scramble(scramble(keys + events.spans[:, 1], 3) + events.times.view(np.int64), 3)
    return keys


def hashes_of(features: Features, batch: Batch, names: Iterable[str]) -> np.ndarray:
    """An int64 for each row, which is the same where these features are."""
    keys = np.zeros(len(batch), np.int64)
    for name in names:
        if name in features.number_places:
            numbers = batch.numbers[:, features.number_places[name]].numpy(force=True).view(np.int32)
            places = np.arange(numbers.shape[1]) << 32
            own = scramble((numbers + places).ravel(), 1).reshape(numbers.shape).sum(axis=1)
        else:
            own = _hashes(batch.ragged(name))
        keys = scramble(keys + own, 3)
    return keys


def _hashes(bags: Ragged) -> np.ndarray:
    terms = scramble(bags.ids, 1)
    terms = terms if bags.positions is None else scramble(terms + bags.positions, 2)
    return np.diff(offsets_of(terms)[bags.offsets])
