"""The candidates of a step's sampled softmax, and their logQ correction.

The log of each negative's probability of being included is subtracted from its logit. The softmax's sum is
then an unbiased estimate of that over the whole catalogue, however the items were sampled.
"""

from typing import NamedTuple

import numpy as np
import torch

from monolith_torch.features import Ragged
from monolith_torch.nn.retrieval.catalogue import Catalogue

_SEVERAL = -1


class Candidates(NamedTuple):
    """The batch's distinct items, as one of the `item_rows` for each, and then the other `sampled` ids.

    `offsets`, [positives, candidates], are added to the towers' products. `targets` are their own columns.
    """

    item_rows: np.ndarray
    sampled: np.ndarray
    offsets: torch.Tensor
    targets: torch.Tensor


def draw_candidates(
    catalogue: Catalogue, items: Ragged, users: Ragged | None, positives: np.ndarray, count: int
) -> Candidates:
    """`items` and `users` are those of each row, and `positives` some of those rows."""
    ids, firsts, places = np.unique(items.ids, return_index=True, return_inverse=True)
    drawn, chance = catalogue.pool.sample(count)
    candidates = np.concatenate([ids, np.setdiff1d(drawn, ids, assume_unique=True)])
    seen, found = catalogue.frequencies(candidates)
    is_kept = found | (np.arange(len(found)) < len(ids))
    catalogue.pool.drop(candidates[~is_kept])
    # An item that is seen for the first time has no frequency, and is treated as certain to be included.
    shares = np.where(found, seen.shares(catalogue.examples + len(items)), 1)[is_kept].clip(max=1)
    candidates, popularity = candidates[is_kept], catalogue.popularity(seen)[is_kept]

    # A user's own rows are not a random sample. Each other row, and the pool, may contribute an item.
    owners = _owners(users, len(items))
    others, kinds = np.unique(len(items) - np.bincount(owners)[owners[positives]], return_inverse=True)
    absent = (1 - shares) ** others[:, None] * (1 - chance * catalogue.pool.holds(candidates))
    by_kind = popularity - np.log(np.maximum(1 - absent, 1e-12))
    offsets = torch.from_numpy(by_kind.astype(np.float32)[kinds])

    item_rows = items.rows[firsts]
    bringers = owners[item_rows]
    bringers[places[owners[items.rows] != bringers[places]]] = _SEVERAL
    bringers[np.isin(ids, drawn, assume_unique=True)] = _SEVERAL
    is_own = torch.from_numpy(owners[positives, None].astype(np.int16) == bringers.astype(np.int16))
    offsets[:, : len(ids)].masked_fill_(is_own, -torch.inf)
    targets = places[items.offsets[positives]]
    offsets.numpy()[np.arange(len(targets)), targets] = popularity[targets]
    return Candidates(item_rows, candidates[len(ids) :], offsets, torch.from_numpy(targets))


def _owners(users: Ragged | None, rows: int) -> np.ndarray:
    """For each row, the first row of its user. A row that has none is its own."""
    owners = np.arange(rows)
    if users is not None:
        _, firsts, places = np.unique(users.ids, return_index=True, return_inverse=True)
        owners[users.rows] = users.rows[firsts][places]
    return owners
