"""Telling which rows of a batch ask the same."""

from collections.abc import Iterable

import numpy as np

from monolith_torch.data.sampling import scramble
from monolith_torch.features import Features
from monolith_torch.features.batch import Batch
from monolith_torch.features.ragged import offsets_of


def query_keys(features: Features, batch: Batch) -> np.ndarray:
    """For retrieval: a hash of all the features of each row's query."""
    side = features.query_side
    return hashes_of(features, batch, side.id_names + side.number_names)


def hashes_of(features: Features, batch: Batch, names: Iterable[str]) -> np.ndarray:
    """An int64 for each row, which is the same where these features are."""
    keys = np.zeros(len(batch), np.int64)
    for name in names:
        if name in features.number_places:
            numbers = batch.numbers[:, features.number_places[name]].numpy(force=True).view(np.int32)
            places = np.arange(numbers.shape[1]) << 32
            own = scramble((numbers + places).ravel(), 1).reshape(numbers.shape).sum(axis=1)
        else:
            bags = batch.ragged(name)
            terms = scramble(bags.ids, 1)
            terms = terms if bags.positions is None else scramble(terms + bags.positions, 2)
            own = np.diff(offsets_of(terms)[bags.offsets])
        keys = scramble(keys + own, 3)
    return keys
